// Package httplimit limits net/http requests with a [weir.Backend].
package httplimit

import (
	"errors"
	"net/http"
	"reflect"

	"github.com/weir/weir"
)

// Config describes a [Middleware]. Only Backend is required.
type Config struct {
	// Backend is charged one unit for each request.
	Backend weir.Backend
	// Key says whose budget a request comes out of. If it is nil, the key is
	// the connection's address without its port. No header is trusted, so
	// behind a proxy all clients then share the proxy's budget.
	Key KeyFunc
}

// Middleware returns a wrapper that lets a request through to its handler only
// if the backend allows it. The handler gets the original ResponseWriter, so
// flushing and hijacking work as before. Other requests are answered with
//
//   - 429 Too Many Requests, if the backend denies them. Retry-After gives the
//     wait in seconds, rounded up and at least 1, unless no wait would help;
//   - 400 Bad Request, if Key fails;
//   - 503 Service Unavailable, if the backend fails.
//
// The text of an error is never sent to the client.
func Middleware(c Config) (func(http.Handler) http.Handler, error) {
	if v := reflect.ValueOf(c.Backend); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, errors.New("httplimit: Backend is nil; give a limiter, such as one from weir.New")
	}
	if c.Key == nil {
		c.Key = connectionKey
	}
	return func(next http.Handler) http.Handler { return &handler{c, next} }, nil
}

type handler struct {
	config Config
	next   http.Handler
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	key, err := h.config.Key(r)
	if err != nil {
		refuse(w, http.StatusBadRequest)
		return
	}
	switch d, err := h.config.Backend.TakeContext(r.Context(), key, 1); {
	case err != nil:
		refuse(w, http.StatusServiceUnavailable)
	case !d.Allowed:
		deny(w, d)
	default:
		h.next.ServeHTTP(w, r)
	}
}
