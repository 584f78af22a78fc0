package accesslog

import (
	"slices"
	"strings"
	"unicode"
)

// addressNames are those of fields that hold the client's address and nothing else.
var addressNames = strings.Fields(`clientip clienthost requestclientip requestremoteip remoteip remoteaddr requestremoteaddr
	clientaddr ip ipaddress remoteaddress clientaddress remotehost sourceip srcip cip httprequestremoteip downstreamremoteaddress`)

// usualNames are those under which servers and exports write each field: folded,
// best first. When a request began precedes when its line was written, and Caddy's
// client_ip its remote_ip. Traefik's own fields precede what it could call a header.
var usualNames = map[role][]string{
	roleTime: strings.Fields(`startutc startlocal requestcreationtime msec ts timestamp timeiso8601 time timelocal datetime
		timestamputc timeutc timestampms timems unixtime epoch eventtime starttime edgestarttimestamp createdat date t
		startedat requesttimeepoch`),
	roleForwarded: append(headerNames("xforwardedfor"), "proxyaddxforwardedfor", "forwardedfor", "xff"),
	roleIP:        slices.Concat(addressNames, strings.Fields(`key client address addr clientid apikey userid user propertiesclientip`)),
	rolePath: strings.Fields(`requestpath requesturi path uri url requesturl clientrequesturi httprequestrequesturl csuristem
		uriisargsargs request propertiesrequesturi`),
	roleMethod: strings.Fields(`requestmethod method httpmethod csmethod clientrequestmethod httprequestrequestmethod propertieshttpmethod request`),
	roleHost: strings.Fields(`requesthost requestheadershost xhostheader httphost authority host vhost cshost clientrequesthost domainname
		propertieshostname requesturl httprequestrequesturl propertiesrequesturi servername`),
	roleAgent: append(headerNames("useragent"), "clientrequestuseragent", "httprequestuseragent", "agent", "ua", "propertiesuseragent"),
}

var (
	// dateWant is for the date, where the time's own field has only the time of day.
	dateWant = want{names: []string{"date"}}
	// likelyCost is for a field that the report suggests as the cost. It is not read unasked,
	// since it may as well be a price, a duration or a backend's share.
	likelyCost = want{names: []string{"cost", "weight", "tokens"}}
)

// synonyms are names by which a user may ask for the same field of a template.
var synonyms = [][]string{
	{"ip", "remoteaddr", "remotehost"},
	{"host", "vhost"},
	{"user", "remoteuser"},
	{"bytes", "size", "bodybytessent"},
	{"time", "timelocal", "datetime"},
	{"referer", "referrer", "httpreferer"},
	{"useragent", "httpuseragent"},
	{"xforwardedfor", "httpxforwardedfor"},
}

// synonymsOf returns the group that a folded name is in, or nil.
func synonymsOf(name string) []string {
	for _, group := range synonyms {
		if slices.Contains(group, name) {
			return group
		}
	}
	return nil
}

// headerNames returns what Caddy, Traefik, nginx and W3C logs call a request header.
func headerNames(name string) []string {
	return []string{"requestheaders" + name, "request" + name, "http" + name, "cs" + name, name}
}

// fold returns name in lower case and without punctuation or spaces, so that
// "Client IP", client_ip and client.ip are one name.
func fold(name string) string {
	return strings.Map(func(c rune) rune {
		if !unicode.In(c, unicode.L, unicode.N) {
			return -1
		}
		return c
	}, strings.ToLower(name))
}
