package accesslog

import (
	"net/url"
	"path"
	"strings"
)

const (
	redacted      = "REDACTED" // what Caddy and Traefik log in place of a secret
	partSeparator = "|"

	errRedacted  problem = "the server logged REDACTED in place of the key; have it log the value, as Caddy's log_credentials does, or choose another field"
	errAddress   problem = "the client's address is empty"
	errForwarded problem = "X-Forwarded-For does not end in an address"
)

// A keyPart is one of the things that make a key.
type keyPart struct {
	role  role
	slot  int
	spell func(string) string // gives one spelling to a header's values
}

// partEscaper is for all parts but the last, so that different parts never give one key.
var partEscaper = strings.NewReplacer(`|`, `\|`, `\`, `\\`)

// key returns that of the current line.
func (r *Reader) key() (key string, err error) {
	for i := range r.parts {
		text, err := r.keyPart(&r.parts[i])
		if err != nil {
			return "", err
		}
		if i < len(r.parts)-1 {
			text = partEscaper.Replace(text) + partSeparator
		}
		key += text
	}
	return key, nil
}

// splitKey returns the n parts of a key, with their escapes.
func splitKey(key string, n int) (parts []string) {
	start := 0
	for i := range indexes(key, partSeparator) {
		if len(parts) < n-1 && !isEscaped(key, i) {
			parts, start = append(parts, key[start:i]), i+1
		}
	}
	return append(parts, key[start:])
}

func (r *Reader) keyPart(part *keyPart) (string, error) {
	w, v := &r.wants[part.slot], r.values[part.slot]
	switch {
	case part.role == roleIP:
		return r.addressKey(part.slot, &r.proxies)
	case v.text == redacted:
		return "", errRedacted
	case part.role == roleHeader && v.text == "":
		return r.addressKey(part.slot+1, &r.proxies)
	case part.role == roleHeader:
		return w.given + "=" + part.spell(v.text), nil
	case v.field == "" && part.role != roleAgent:
		return "", w.missing()
	case part.role == rolePath:
		return cleanPath(v.text), nil
	}
	return v.text, nil
}

// addressKey returns the key of the client in a slot. Text that is no address is its own key,
// except in a forwarded list, where the client chose it.
func (r *Reader) addressKey(slot int, behind *proxies) (string, error) {
	v := r.values[slot]
	switch {
	case v.text == redacted:
		return "", errRedacted
	case v.field == "":
		return "", r.wants[slot].missing()
	case v.text == "":
		return "", errAddress
	}
	forwarded := isForwardedName(v.field)
	if !forwarded && !behind.trusted && !strings.ContainsAny(v.text, ":, \t") {
		return v.text, nil // an IPv4 address or a name, which has no other spelling
	}
	if key, ok := r.client(v.text, behind); ok {
		return key, nil
	}
	// A log whose addresses were all replaced by pseudonyms can still be read.
	if forwarded && (strings.Contains(v.text, ",") || isAddress(r.first[slot].text)) {
		return "", errForwarded
	}
	return v.text, nil
}

// cleanPath returns the path of a request line, URL or target as the middleware
// keys it: decoded, cleaned and without the query.
func cleanPath(s string) string {
	_, decoded := splitTarget(s)
	return path.Clean(decoded)
}

// splitTarget returns the host of a request line, URL or target if it has one, and its path,
// decoded and without the query.
func splitTarget(s string) (host, decodedPath string) {
	if _, target, ok := strings.Cut(s, " "); ok && s[0] != '/' {
		s, _, _ = strings.Cut(target, " HTTP/")
	}
	s, _, _ = strings.Cut(s, "?")
	if _, rest, ok := strings.Cut(s, "://"); ok && s[0] != '/' {
		host, s, _ = strings.Cut(rest, "/")
	}
	if decoded, err := url.PathUnescape(s); err == nil {
		s = decoded
	}
	if !strings.HasPrefix(s, "/") {
		s = "/" + s
	}
	return host, s
}
