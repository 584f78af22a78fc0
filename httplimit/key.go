package httplimit

import (
	"errors"
	"net/http"
	"path"
	"slices"
	"strings"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/clientkey"
)

// A KeyFunc returns the key that a request is counted under. It is called
// concurrently. A request for which it fails is refused.
type KeyFunc func(*http.Request) (string, error)

// RemoteIP is the default [KeyFunc]: the connection's address, such as
// "203.0.113.7", or for IPv6 its network, such as "2001:db8::/64". It trusts no
// header; behind a proxy, use [ClientIP].
func RemoteIP(r *http.Request) (string, error) {
	if key, ok := clientkey.IPv4Key(r.RemoteAddr); ok {
		return key, nil
	}
	var direct IPResolver
	return direct.Key(r.RemoteAddr, nil), nil
}

// Header keys a request by the first value of a header, as in
// "X-Api-Key=secret". A request that lacks it, or leaves it empty, is keyed by
// fallback, or by [RemoteIP] if that is nil. No value of the header gives the
// same key as the fallback does. In Authorization, "bearer abc" and "Bearer abc"
// are one value, as in Host are "Example.com" and "example.com".
//
// A client gets a new budget with each value it invents, so check the value
// first, or limit by address as well.
func Header(name string, fallback KeyFunc) KeyFunc {
	name = http.CanonicalHeaderKey(name)
	if fallback == nil {
		fallback = RemoteIP
	}
	spell := clientkey.Speller(name)
	return func(r *http.Request) (string, error) {
		value := first(r.Header[name])
		if name == "Host" { // which the server takes out of the map
			value = r.Host
		}
		if value = spell(value); value != "" {
			return name + "=" + value, nil
		}
		key, err := fallback(r)
		if strings.HasPrefix(key, name) {
			key = name + "!" + key
		}
		return key, err
	}
}

// UserAgent is a [KeyFunc] for the User-Agent header, to [Join] with an address.
// A client that varies it gets a new budget.
func UserAgent(r *http.Request) (string, error) { return r.UserAgent(), nil }

// Path is a [KeyFunc] for the URL's path, decoded and cleaned, so that "/a",
// "/a/" and "/b/../%61" share the key "/a".
func Path(r *http.Request) (string, error) {
	if strings.HasPrefix(r.URL.Path, "/") {
		return path.Clean(r.URL.Path), nil
	}
	return path.Clean("/" + r.URL.Path), nil
}

// Route keys a request by the pattern that it matches in mux, such as
// "GET /users/{id}". Those that match none share the empty key. If mux is nil
// it uses [http.Request.Pattern], which is set only once a mux has routed the
// request.
func Route(mux *http.ServeMux) KeyFunc {
	return func(r *http.Request) (string, error) {
		if mux == nil {
			return r.Pattern, nil
		}
		_, pattern := mux.Handler(r)
		return pattern, nil
	}
}

// Join combines keys with [weir.JoinKey]: Join(RemoteIP, Path) gives each
// client a budget for each path. It fails if any of them does, or is nil.
func Join(keys ...KeyFunc) KeyFunc {
	keys = slices.Clone(keys)
	return func(r *http.Request) (string, error) {
		parts := make([]string, 0, 4)
		for _, key := range keys {
			if key == nil {
				return "", errors.New("httplimit: Join was given a nil KeyFunc; use RemoteIP for the default")
			}
			part, err := key(r)
			if err != nil {
				return "", err
			}
			parts = append(parts, part)
		}
		return weir.JoinKey(parts...), nil
	}
}

func first(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[0]
}
