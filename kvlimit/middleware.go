package kvlimit

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

// MiddlewareConfig describes a [Limiter.Middleware]. Every field is optional.
// Its functions are called concurrently.
type MiddlewareConfig struct {
	// IP finds the client's address. If it is nil, that is [httplimit.RemoteIP],
	// which trusts no header: behind a proxy, use [httplimit.ClientIP]. Both
	// count IPv6 clients by network, so to share their budgets with a Worker
	// that counts by address, set IPv6Prefix to 128.
	IP httplimit.KeyFunc
	// Ceiling limits each address, whatever its User-Agent. It is charged first,
	// for every request, so one that it denies costs no call to the Store.
	Ceiling weir.Backend
	// Denied answers a denied request in place of [httplimit.Deny]. Retry-After
	// and Cache-Control are already set; it writes the status and the body.
	Denied func(http.ResponseWriter, *http.Request, weir.Decision)
	// FailOpen serves requests while the Store fails, limited by Ceiling alone,
	// and skips a Ceiling that fails. The default is to answer 503 Service
	// Unavailable. A client can make KV fail by sending quickly, so use FailOpen
	// only with a Ceiling.
	FailOpen bool
	// OnError is told why a request got 400 or 503, or was served by FailOpen,
	// unless the cause is that the client has gone.
	OnError func(*http.Request, error)
}

// Middleware returns a wrapper that lets a request through to its handler only
// if [Limiter.Check] allows it. It counts every method, so wrap the handler that
// receives the form and not the one that shows it. Other requests are answered
// as [httplimit.Middleware] answers them, with
//
//   - 429 Too Many Requests and Retry-After, if they are denied;
//   - 400 Bad Request, if IP fails or Check refuses the address or User-Agent;
//   - 503 Service Unavailable, if the Store fails and FailOpen is not set.
func (l *Limiter) Middleware(c MiddlewareConfig) (func(http.Handler) http.Handler, error) {
	if l == nil || *l == (Limiter{}) {
		return nil, errNotMade
	}
	if c.IP == nil {
		c.IP = httplimit.RemoteIP
	}
	limit, err := c.wrapper(clientBackend{l}, c.client)
	if err != nil || c.Ceiling == nil {
		return limit, err
	}
	ceiling, err := c.wrapper(c.Ceiling, c.IP)
	if err != nil {
		return nil, err
	}
	return func(next http.Handler) http.Handler { return ceiling(limit(next)) }, nil
}

func (c MiddlewareConfig) wrapper(backend weir.Backend, key httplimit.KeyFunc) (func(http.Handler) http.Handler, error) {
	return httplimit.Middleware(httplimit.Config{
		Backend:  backend,
		Key:      key,
		Headers:  httplimit.HeadersNone,
		Denied:   c.Denied,
		FailOpen: c.FailOpen,
		OnError:  c.OnError,
	})
}

func (c MiddlewareConfig) client(r *http.Request) (string, error) {
	ip, err := c.IP(r)
	if err != nil {
		return "", err
	}
	// A Worker sees repeated header lines joined.
	return clientID(ip, strings.Join(r.Header.Values("User-Agent"), ", "))
}

// clientBackend adapts a Limiter to the weir.Backend that httplimit needs.
// httplimit only ever takes one unit from it. Its keys are those of clientID.
type clientBackend struct{ limiter *Limiter }

func (b clientBackend) TakeContext(ctx context.Context, client string, _ int64) (weir.Decision, error) {
	r, err := b.limiter.check(ctx, client)
	if err != nil || r.Allowed {
		return weir.Decision{Allowed: r.Allowed}, err
	}
	return weir.Decision{Reason: weir.ReasonLimited, RetryAfter: time.Duration(r.RetryAfterSeconds) * time.Second}, nil
}

func (clientBackend) SettleContext(context.Context, string, weir.Decision, int64) error {
	return errors.ErrUnsupported
}

func (clientBackend) BlockContext(context.Context, string, time.Duration) error {
	return errors.ErrUnsupported
}

func (clientBackend) ResetContext(context.Context, string) error { return errors.ErrUnsupported }

func (clientBackend) Rules() []weir.Rule { return nil }
