package accesslog

import (
	"net/url"
	"path"
	"strings"

	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/clientkey"
)

const (
	redacted            = "REDACTED" // what Caddy and Traefik log in place of a secret
	errRedacted problem = "the server logged REDACTED in place of the key; have it log the value, as Caddy's log_credentials does, or choose another --key"
	errAddress  problem = "the client's address is empty"
)

// key returns that of the current line. Parts are joined by '|', which is escaped
// in all but the last, so that different parts never give one key.
func (r *Reader) key() (key string, err error) {
	for i := slotKey; i < len(r.wants); i++ {
		w, v := &r.wants[i], r.values[i]
		switch {
		case v.text == redacted:
			return "", errRedacted
		case w.role == roleHeader && v.text == "":
			continue
		case w.role == roleHeader:
			if i++; clientkey.IsCredentials(w.given) {
				v.text = clientkey.Credentials(v.text)
			}
			v.text = w.given + "=" + v.text
		case v.field == "" && w.role != roleAgent:
			return "", w.missing()
		case w.role == roleIP && v.text == "":
			return "", errAddress
		case w.role == roleIP && (r.IP.TrustedProxies != nil || strings.ContainsAny(v.text, ":,\t")): // else it is its own key
			v.text = r.client(v.text)
		case w.role == rolePath:
			v.text = cleanPath(v.text)
		}
		if i+1 < len(r.wants) {
			v.text = partEscaper.Replace(v.text) + "|"
		}
		key += v.text
	}
	return key, nil
}

var partEscaper = strings.NewReplacer(`|`, `\|`, `\`, `\\`)

// client returns the key that the middleware gives an address, or the text itself if it is
// none. The last entry of a list stands for the peer, being the only one that the client
// cannot have made up. The others, and X-Forwarded-For, come before it.
func (r *Reader) client(list string) string {
	i := strings.LastIndexByte(list, ',')
	r.hops = [2]string{r.values[slotForwarded].text, list[:max(i, 0)]}
	if key := r.resolver.Key(strings.TrimSpace(list[i+1:]), r.hops[:]); key != "unknown" && key != "unix" {
		return key
	}
	return list
}

// isAddress reports whether s is an IP address, perhaps with a port, or a list that ends in one.
func isAddress(s string) bool {
	s = strings.TrimSpace(s[strings.LastIndexByte(s, ',')+1:])
	return len(s) > 1 && s[0] != '@' && s[0] != '/' && new(httplimit.IPResolver).Key(s, nil) != "unknown"
}

// cleanPath returns the path of a request line, URL or target as the middleware
// keys it: decoded, cleaned and without the query.
func cleanPath(s string) string {
	if _, target, ok := strings.Cut(s, " "); ok && s[0] != '/' {
		s, _, _ = strings.Cut(target, " HTTP/")
	}
	s, _, _ = strings.Cut(s, "?")
	if _, rest, ok := strings.Cut(s, "://"); ok && s[0] != '/' {
		_, s, _ = strings.Cut(rest, "/")
	}
	if decoded, err := url.PathUnescape(s); err == nil {
		s = decoded
	}
	return path.Clean("/" + strings.TrimPrefix(s, "/"))
}
