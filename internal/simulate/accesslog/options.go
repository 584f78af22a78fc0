package accesslog

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/weir/weir/httplimit"
)

// Options say which fields of a log to read, and how. The zero value keys by
// address, finds the format and its fields, and takes times without a zone as UTC.
type Options struct {
	Format, LogFormat             string // a name, or else a template as nginx's log_format has it
	Key                           string // parts joined by commas: ip, path, user-agent, header:NAME, field:NAME
	TimeField, IPField, CostField string
	TimeZone                      string // of times that carry none: a name, "Local" or an offset
	DateOrder                     string // "dmy" or "mdy", for dates such as 01/02/2026
	IP                            httplimit.IPConfig
	Several                       bool // these options serve other files too, perhaps in other formats
}

// Validate returns an error that names the flag at fault.
func (o *Options) Validate() error {
	_, err := o.plan()
	return err
}

// Every plan wants a time, a cost, X-Forwarded-For, and then the parts of the key.
const (
	slotTime = iota
	slotCost
	slotForwarded
	slotKey

	maxKeyParts = 8
)

// A plan is Options, checked and made ready for the parsers.
type plan struct {
	*Options
	wants      []want
	zone       *time.Location
	resolver   *httplimit.IPResolver
	candidates []*format
}

func (o *Options) plan() (p *plan, err error) {
	p = &plan{Options: o, wants: []want{newWant(roleTime, o.TimeField), newWant(roleCost, o.CostField), {role: roleForwarded}}}
	if o.CostField == "none" {
		p.wants[slotCost] = want{role: roleCost}
	}
	if len(o.IP.TrustedProxies) > 0 {
		p.wants[slotForwarded] = newWant(roleForwarded, "")
	}
	if order := strings.ToLower(o.DateOrder); order != "" && order != "dmy" && order != "mdy" {
		return nil, fmt.Errorf("--date-order is %q; use dmy or mdy", o.DateOrder)
	}
	if offset, ok := parseOffset(o.TimeZone); ok {
		p.zone = time.FixedZone(o.TimeZone, offset)
	} else if p.zone, err = time.LoadLocation(o.TimeZone); err != nil {
		return nil, fmt.Errorf("--time-zone is %q; write a name such as Europe/Paris, or an offset such as +02:00", o.TimeZone)
	}
	if p.resolver, err = httplimit.NewIPResolver(o.IP); err != nil {
		return nil, fmt.Errorf("--trusted-proxy: %w", err)
	}
	parts := strings.Split(cmp.Or(o.Key, "ip"), ",")
	if len(parts) > maxKeyParts {
		return nil, fmt.Errorf("--key has %d parts; use at most %d", len(parts), maxKeyParts)
	}
	for _, part := range parts {
		kind, name, _ := strings.Cut(strings.TrimSpace(part), ":")
		role := map[string]role{"ip": roleIP, "path": rolePath, "user-agent": roleAgent, "field": roleField, "header": roleHeader}[strings.ToLower(kind)]
		if role == "" || (name != "") != (role == roleField || role == roleHeader) {
			return nil, fmt.Errorf("--key has the part %q; use ip, path, user-agent, header:NAME or field:NAME", part)
		}
		if role != roleIP {
			p.wants = append(p.wants, newWant(role, name))
		}
		if role == roleIP || role == roleHeader {
			p.wants = append(p.wants, newWant(roleIP, o.IPField))
		}
	}
	p.candidates, err = candidates(o.Format, o.LogFormat)
	return p, err
}

// A want is one value that is looked for in each line.
type want struct {
	role  role
	names []string // folded, best first
	given string   // the name as the user wrote it, if they did
}

// A role is what a field is read for.
type role string

const (
	roleTime      role = "time"
	roleCost      role = "cost"
	roleForwarded role = "X-Forwarded-For"
	roleIP        role = "address or key"
	rolePath      role = "path"
	roleAgent     role = "User-Agent"
	roleField     role = "named"
	roleHeader    role = "header" // followed by a roleIP, which stands in where the header is empty
)

var addressNames = strings.Fields(`clientip clienthost requestclientip requestremoteip remoteip remoteaddr requestremoteaddr
	clientaddr ip ipaddress remoteaddress clientaddress remotehost sourceip srcip cip httprequestremoteip downstreamremoteaddress`)

// usualNames are those under which servers and exports write each field: folded,
// best first. When a request began precedes when its line was written, and Caddy's
// client_ip its remote_ip. Traefik's own fields precede what it could call a header.
var usualNames = map[role][]string{
	roleTime: strings.Fields(`startutc startlocal requestcreationtime msec ts timestamp timeiso8601 time timelocal datetime
		timestamputc timeutc timestampms timems unixtime epoch eventtime starttime edgestarttimestamp createdat date t`),
	roleCost:      strings.Fields(`cost weight tokens`),
	roleForwarded: headerNames("xforwardedfor"),
	roleIP:        slices.Concat(addressNames, strings.Fields(`key client address addr clientid apikey userid user`)),
	rolePath:      strings.Fields(`requestpath requesturi path uri url requesturl clientrequesturi httprequestrequesturl csuristem uriisargsargs request`),
	roleAgent:     append(headerNames("useragent"), "clientrequestuseragent", "httprequestuseragent", "agent", "ua"),
}

// headerNames returns what Caddy, Traefik, nginx and W3C logs call a request header.
func headerNames(name string) []string {
	return []string{"requestheaders" + name, "request" + name, "http" + name, "cs" + name, name}
}

func newWant(r role, given string) want {
	names := map[role][]string{roleHeader: headerNames(fold(given)), roleIP: append([]string{fold(given)}, headerNames(fold(given))...)}[r]
	if given != "" {
		return want{r, append(names, fold(given)), given} // a header has other names besides
	}
	return want{r, usualNames[r], ""}
}

// fold returns name in lower case and without punctuation or spaces, so that
// "Client IP", client_ip and client.ip are one name.
func fold(name string) string {
	return strings.Join(strings.FieldsFunc(strings.ToLower(name), func(c rune) bool { return !unicode.In(c, unicode.L, unicode.N) }), "")
}

func (w *want) needed() bool { return w.given != "" || w.role != roleCost && w.role != roleForwarded }

// rank returns how good a name is for w: the more the better, and 0 if it is not one of w's.
func (w *want) rank(name string) int {
	if i := slices.Index(w.names, fold(name)); i >= 0 && name != "" {
		return len(w.names) - i
	}
	return 0
}

// find returns the index of the best name for w, or -1.
func (w *want) find(names []string) int {
	found, best := -1, 0
	for i, name := range names {
		if rank := max(w.rank(name), w.rank(name[:strings.IndexAny(name+"(", "([")])); rank > best { // or without a unit, as in "time (UTC)"
			found, best = i, rank
		}
	}
	return found
}

// missing says that a line lacks w, and what to do about it.
func (w *want) missing() problem {
	if w.given != "" {
		return problem(fmt.Sprintf("no field named %q", w.given))
	} else if w.role == roleTime {
		return "no time field; name it with --time-field"
	}
	return problem("no " + w.role + " field; name it with --key field:NAME")
}

// lackedBy says that a whole log lacks w, and what it has.
func (w *want) lackedBy(format string, fields []string) error {
	return fmt.Errorf("this log (%s) has %s. Its fields are %.2000s", format, string(w.missing()), strings.Join(fields, ", "))
}
