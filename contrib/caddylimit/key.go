package caddylimit

import (
	"cmp"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/clientkey"
)

// A keyMaker finds the key that a zone counts a request under.
type keyMaker struct {
	template
	v4, v6 int  // how many leading bits of an address make a client
	shares bool // the template is a Share, which no address joins

	logger *zap.Logger
	logged []atomic.Bool // for each placeholder: the log has said that it is unknown
}

func newKeyMaker(z *Zone, logger *zap.Logger) *keyMaker {
	t := parseTemplate(cmp.Or(z.Share, z.Key))
	return &keyMaker{
		template: t, v4: cmp.Or(z.IPv4Prefix, 32), v6: cmp.Or(z.IPv6Prefix, clientkey.IPv6Bits),
		shares: z.Share != "", logger: logger, logged: make([]atomic.Bool, len(t.placeholders)),
	}
}

// A requestKey is the key of one request.
type requestKey struct {
	text      string
	byAddress bool // the client's address is part of it
	pooled    bool // nothing in it tells the client from others
}

// of returns r's key. If a placeholder is unknown, or all are empty, the client's address is
// joined to it, or it is the empty key if it is a share.
func (k *keyMaker) of(r *http.Request) (requestKey, error) {
	var someUnknown, someEmpty, someFilled, byAddress, byClient bool
	key := k.texts[0]
	for i, p := range k.placeholders {
		value, known, err := p.value(r)
		if err != nil {
			return requestKey{}, err
		}
		switch {
		case !known:
			someUnknown = true
			k.logUnknown(i)
		case p.source == fromGlobal:
		case value == "":
			someEmpty = true
		default:
			someFilled = true
			byAddress = byAddress || p.isAddress()
			byClient = byClient || p.tellsClientsApart()
		}
		key += k.spell(p, value) + k.texts[i+1]
	}
	switch lacking := someUnknown || someEmpty && !someFilled; {
	case lacking && k.shares:
		return requestKey{pooled: true}, nil
	case lacking && !byAddress:
		return requestKey{text: k.withClient(key, clientIP(r)), byAddress: true}, nil
	}
	return requestKey{withoutClient(key), byAddress, !byClient}, nil
}

// value returns what p stands for in r. Where a client has sent several values, that is the one
// that an upstream reads, since the others would only be a way to get a new budget.
func (p placeholder) value(r *http.Request) (value string, known bool, err error) {
	switch p.source {
	case fromClient:
		return clientIP(r), true, nil
	case fromPeer:
		return peerIP(r), true, nil
	case fromHeader:
		// Proxies add lines to a list of hops, whose first line is then the client's to choose.
		if clientkey.SyntaxOf(http.CanonicalHeaderKey(p.field)) == clientkey.OneAddress {
			return r.Header.Get(p.field), true, nil
		}
	case fromQuery:
		value, err = queryValue(r.URL, p.field)
		return value, true, err
	case fromCookie:
		// Caddy would take an earlier one whose name is in another case.
		if cookie, err := r.Cookie(p.field); err == nil {
			return cookie.Value, true, nil
		}
	}
	found, known := replacerOf(r).Get(p.name)
	return caddy.ToString(found), known, nil
}

// queryValue fails if upstreams would disagree. Some read the first of several values and some
// the last, and some take a semicolon for an ampersand.
func queryValue(u *url.URL, name string) (string, error) {
	query, _ := url.ParseQuery(strings.ReplaceAll(u.RawQuery, ";", "&")) // it leaves out what it cannot read
	if len(slices.Compact(query[name])) > 1 {
		return "", fmt.Errorf("the query parameter %q has several values; send one", name)
	}
	return query.Get(name), nil
}

// spell returns a value of p as it stands in a key.
func (k *keyMaker) spell(p placeholder, value string) string {
	if value = p.spell(value); p.source == fromHost {
		return value
	}
	return k.mask(value)
}

// mask returns the client's network if text is an address, and otherwise text.
func (k *keyMaker) mask(text string) string {
	if k.v4 == 32 && !strings.Contains(text, ":") {
		return text
	}
	addr, err := netip.ParseAddr(text)
	if err != nil {
		return text
	}
	return clientkey.AddrKey(addr, k.v4, k.v6)
}

// clientMark begins a key to which the client's address has been joined.
const clientMark = "~ip:"

func (k *keyMaker) withClient(key, address string) string {
	return clientMark + k.mask(address) + " " + key
}

// withoutClient returns key in a form that withClient never gives, so that no client can send a
// value that spends the budget of another's address.
func withoutClient(key string) string {
	if strings.HasPrefix(key, "~") && strings.HasPrefix("~"+strings.TrimLeft(key, "~"), clientMark) {
		return "~" + key
	}
	return key
}

// typed returns the key for one that someone has typed. If they give a client, that is the key
// to which its address was joined, and by default the one whose placeholders were all empty.
func (k *keyMaker) typed(key, client string) string {
	switch {
	case client != "" && key == "":
		return k.withClient(k.bare(), client)
	case len(k.placeholders) == 1 && k.bare() == "":
		key = k.spell(k.placeholders[0], key)
	}
	if client != "" {
		return k.withClient(key, client)
	}
	return withoutClient(key)
}

// bare returns the key with nothing in it from a request.
func (k *keyMaker) bare() string {
	key, globals := k.texts[0], caddy.NewReplacer()
	for i, p := range k.placeholders {
		value, _ := globals.GetString(p.name)
		key += k.spell(p, value) + k.texts[i+1]
	}
	return key
}

func (k *keyMaker) logUnknown(i int) {
	if k.logged[i].Load() || k.logged[i].Swap(true) {
		return
	}
	problem := "a placeholder in the key is unknown, so clients are told apart by their addresses; "
	if k.shares {
		problem = "a placeholder in the share is unknown, so such requests have one share between them; "
	}
	k.logger.Warn(problem+unknownRemedy, zap.String("placeholder", "{"+k.placeholders[i].name+"}"))
}

const unknownRemedy = "correct its name, or use a route block to put weir after the directive that sets it"
