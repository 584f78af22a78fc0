package kvlimit

import (
	"context"
	"errors"
	"fmt"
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
	// ClientsPerAddress is how many clients' budgets one address may spend, so that
	// varying the User-Agent gains little. It is at most 10,000. 0 means 4, or no such
	// ceiling if Ceiling is set, and a negative value means none. It is counted in this
	// process, with IPv6 addresses by /64, and not for requests that the client's own
	// budget denies.
	// A request that the Store fails does count. All of a Limiter's middlewares share the
	// counts, for up to 1<<20 addresses.
	ClientsPerAddress int
	// Ceiling limits each address or IPv6 /64 by rules of your own. It is charged first,
	// for every request.
	Ceiling weir.Backend
	// Denied answers a denied request in place of [httplimit.Deny]. Retry-After
	// and Cache-Control are already set; it writes the status and the body.
	Denied func(http.ResponseWriter, *http.Request, weir.Decision)
	// FailOpen serves requests while the Store fails, limited by the counts in this
	// process, and skips a Ceiling that fails. The default is to answer 503 Service
	// Unavailable.
	FailOpen bool
	// OnError is told why a request got 400 or 503, or was served by FailOpen,
	// unless the cause is that the client has gone.
	OnError func(*http.Request, error)
}

// Middleware returns a wrapper that lets a request through to its handler only
// if [Limiter.Check] allows it and its address is under the ceiling. It counts every
// method, so wrap the handler that receives the form and not the one that shows it.
// Other requests are answered as [httplimit.Middleware] answers them, with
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
	p, err := c.policy(l)
	if err != nil {
		return nil, err
	}
	limit, err := c.wrapper(clientBackend{l, p}, c.client)
	if err != nil || c.Ceiling == nil {
		return limit, err
	}
	ceiling, err := c.wrapper(c.Ceiling, c.address)
	if err != nil {
		return nil, err
	}
	return func(next http.Handler) http.Handler { return ceiling(limit(next)) }, nil
}

func (c MiddlewareConfig) policy(l *Limiter) (p policy, err error) {
	p.failOpen = c.FailOpen
	switch clients := c.ClientsPerAddress; {
	case clients > maxClientsPerAddress:
		err = fmt.Errorf("kvlimit: ClientsPerAddress is %d; use at most %d, or a negative value for no ceiling", clients, maxClientsPerAddress)
	case clients > 0:
		p.ceiling, err = l.addresses.newCeiling(clients)
	case clients == 0 && c.Ceiling == nil:
		p.ceiling, err = l.addresses.newCeiling(defaultClientsPerAddress)
	}
	return p, err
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

func (c MiddlewareConfig) address(r *http.Request) (string, error) {
	ip, err := c.IP(r)
	return ceilingKey(ip), err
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
type clientBackend struct {
	limiter *Limiter
	policy  policy
}

func (b clientBackend) TakeContext(ctx context.Context, client string, _ int64) (weir.Decision, error) {
	r, err := b.limiter.check(ctx, client, b.policy)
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
