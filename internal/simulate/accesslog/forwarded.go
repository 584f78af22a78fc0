package accesslog

import (
	"strings"

	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/clientkey"
)

// forwardedField is what the built-in templates call X-Forwarded-For.
const forwardedField = "x_forwarded_for"

// listEscapes undoes what servers write for the spaces and commas of a list. IIS has a plus
// for a space. CloudFront has \x20, %20, or that encoded again.
var listEscapes = strings.NewReplacer(
	"+", " ", `\x20`, " ", "%20", " ", "%2520", " ",
	`\t`, " ", `\x09`, " ", "%09", " ",
	"%2C", ",", "%2c", ",",
)

// readList returns a forwarded list as the header had it, however the log spells it.
// Every list in every format is read by this function.
func readList(text string) string {
	if mayBeList(text) && strings.ContainsAny(text, `+%\`) {
		return listEscapes.Replace(text)
	}
	return text
}

// mayBeList reports whether text has a comma, as it is or escaped.
func mayBeList(text string) bool {
	for i := range len(text) {
		if text[i] == ',' || text[i] == '%' && strings.EqualFold(text[i:min(i+3, len(text))], "%2C") {
			return true
		}
	}
	return false
}

// cutLast returns the last entry of a list, and the entries before it.
func cutLast(list string) (earlier, last string) {
	i := strings.LastIndexByte(list, ',')
	return list[:max(i, 0)], strings.TrimSpace(list[i+1:])
}

// proxies say how to find the client behind those that are trusted.
type proxies struct {
	resolver *httplimit.IPResolver
	trusted  bool // there are some
	slot     int  // of the header in which they name the client
}

func newProxies(c httplimit.IPConfig, slot int) (proxies, error) {
	resolver, err := httplimit.NewIPResolver(c)
	return proxies{resolver, len(c.TrustedProxies) > 0, slot}, err
}

// forwardedWant returns the want for the header in which proxies name the client.
func forwardedWant(c httplimit.IPConfig) want {
	if c.Header == "" || fold(c.Header) == "xforwardedfor" {
		return newWant(roleForwarded, "")
	}
	w := newWant(roleHeader, c.Header)
	w.role, w.optional = roleForwarded, true
	return w
}

// client returns the key that the middleware gives the client of a line, by [clientkey.Walk].
// It returns false if address is not one. If it is a list, its last entry stands for the peer,
// being the only one that the client cannot have made up.
func (r *Reader) client(address string, behind *proxies) (key string, ok bool) {
	earlier, peer := cutLast(readList(trimQuotes(address)))
	r.hops = [2]string{readList(trimQuotes(r.values[behind.slot].text)), earlier}
	hops := r.hops[:]
	if earlier == "" {
		hops = hops[:1] // or the empty line would be the last of a header such as X-Real-IP
	}
	r.clues.forwarded = r.clues.forwarded || earlier != ""
	key = behind.resolver.Key(peer, hops)
	return key, key != clientkey.Unknown && key != clientkey.Unix
}

func trimQuotes(s string) string { return strings.TrimSuffix(strings.TrimPrefix(s, `"`), `"`) }

// lastHop returns the address that s is or, if it is a list, ends in. It may have a port.
func lastHop(s string) (hop clientkey.Hop, ok bool) {
	if mayBeList(s) {
		_, s = cutLast(readList(s))
	}
	hop = clientkey.Peer(strings.TrimSpace(s))
	return hop, hop.Addr.IsValid()
}

// isAddress reports whether s is an IP address, perhaps with a port, or a list that ends in one.
func isAddress(s string) bool {
	_, ok := lastHop(s)
	return ok
}

// isPeer reports whether s is an address, or nginx's word for a Unix socket.
func isPeer(s string) bool { return isAddress(s) || s == "unix:" || s == "unix" }

// isForwardedName reports whether a field of this name holds X-Forwarded-For.
func isForwardedName(name string) bool {
	if len(name) < len("forwardedfor") {
		return strings.EqualFold(name, "xff")
	}
	mayBe := strings.Contains(name, "orwarded") || strings.Contains(name, "ORWARDED") // quicker than fold
	return mayBe && strings.HasSuffix(fold(name), "forwardedfor")
}
