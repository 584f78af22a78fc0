package accesslog

import (
	"fmt"
	"slices"
	"strings"
)

// The names under which servers and exports write each field: folded, best
// first. Traefik's StartUTC precedes its "time", which is when it wrote the
// line, and Caddy's client_ip, which heeds trusted proxies, its remote_ip.
var (
	timeNames = strings.Fields(`startutc startlocal msec ts timestamp timeiso8601 time timelocal datetime
		timestamputc timeutc timestampms timems unixtime epoch eventtime starttime edgestarttimestamp createdat date t`)
	costNames = strings.Fields(`cost weight tokens`)
	ipNames   = strings.Fields(`requestclientip clientip clienthost requestremoteip remoteip remoteaddr requestremoteaddr
		clientaddr ip ipaddress remoteaddress clientaddress remotehost sourceip srcip cip httprequestremoteip
		key client address addr clientid apikey userid user`)
	pathNames = strings.Fields(`requesturi requestpath path uri url requesturl clientrequesturi httprequestrequesturl
		csuristem request`)
	agentNames = append(headerNames("User-Agent"), "clientrequestuseragent", "httprequestuseragent", "agent", "ua")
)

// headerNames returns what Caddy, Traefik and nginx call a request header.
func headerNames(name string) []string {
	name = fold(name)
	return []string{"requestheaders" + name, "request" + name, "http" + name, name}
}

// appendFolded appends name in lower case and without punctuation or spaces,
// so that "Client IP", client_ip and client.ip are one name.
func appendFolded(dst, name []byte) []byte {
	for _, c := range name {
		switch {
		case isLetter(c):
			dst = append(dst, c|0x20)
		case isDigit(c) || c >= 0x80:
			dst = append(dst, c)
		}
	}
	return dst
}

func fold(name string) string {
	return string(appendFolded(nil, []byte(strings.ReplaceAll(name, "\u00a0", ""))))
}

// rank returns how good a folded name is for w: the more the better, and 0 if
// it is not one of w's.
func (w *want) rank(folded string) int {
	if i := slices.Index(w.names, folded); i >= 0 {
		return len(w.names) - i
	}
	return 0
}

// missing says that a log lacks w, and what to do about it.
func (w *want) missing() problem {
	if w.given != "" {
		return problem(fmt.Sprintf("no field named %q", w.given))
	}
	return [...]problem{
		roleTime:  "no time field; name it with --time-field",
		roleCost:  "no cost field; name it with --cost-field",
		roleIP:    "no address or key field; name it with --ip-field or --key field:NAME",
		rolePath:  "no path field; name it with --key field:NAME",
		roleAgent: "no User-Agent field; name it with --key field:NAME",
	}[w.role]
}
