package httplimit

import (
	"net"
	"net/http"
)

// A KeyFunc returns the key that a request is counted under. It is called
// concurrently. A request for which it fails is refused.
type KeyFunc func(*http.Request) (string, error)

// connectionKey returns the peer's address without its port. An address that
// has none, such as a Unix socket's, is used whole.
func connectionKey(r *http.Request) (string, error) {
	if host, _, err := net.SplitHostPort(r.RemoteAddr); err == nil {
		return host, nil
	}
	return r.RemoteAddr, nil
}
