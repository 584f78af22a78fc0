package httplimit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/upstream"
)

const defaultMaxPause = 5 * time.Minute

// TransportConfig describes a [Transport]. Only Backend is required.
type TransportConfig struct {
	// Backend holds each host's budget, and its pause.
	Backend weir.Backend
	// Plan, if set, returns the backend that paces a request in place of Backend,
	// such as a plan from [weir.WithRules] with one host's own limits. If it
	// returns nil or a nil pointer, Backend does.
	Plan func(*http.Request) weir.Backend
	// Base sends the requests; nil means [http.DefaultTransport].
	Base http.RoundTripper
	// Key names the budget of a request, which it must not change. nil means
	// the URL's host in lower case, without a final dot, and with its port
	// unless that is the scheme's default: "example.com", "example.com:8443".
	// An upstream's quotas are kept apart by Key and by the usual credentials. If Base
	// adds different ones to different requests, name the account in Key.
	// The Unicode and Punycode spellings of a name are different keys.
	Key KeyFunc
	// Cost returns the units that a request spends; nil means 1. It also counts
	// against an upstream's budgets of tokens, except those of output tokens.
	Cost func(*http.Request) int64
	// MaxPause caps the pause that one response can ask for, and a request's wait
	// for the upstream's quota; 0 means 5 minutes. A negative value ignores both
	// Retry-After and the quota.
	MaxPause time.Duration
	// OnPauseError, if set, is told when Backend could not store a pause, or
	// release a request's units. The response goes to its caller all the same.
	OnPauseError func(*http.Request, error)
}

// A Transport is an [http.RoundTripper] that paces requests per host. After a
// 403, 429 or 503 with Retry-After it holds back all of that host's callers, those
// already waiting included. It also slows down to stay within the quota that a host
// reports in its response headers, but never goes faster than its own rules. It never
// resends a request. It is safe for concurrent use. Make one with [NewTransport].
//
// # Pauses
//
// Retry-After may be seconds, whole or with a fraction, or a date, which counts from the
// response's Date if it has one. The header retry-after-ms takes precedence. A value that
// is 0, past, malformed or over 128 bytes asks for no pause. A later response can extend a
// pause but never shortens it, and blocking the key for 0 lifts one. Callers then resume at
// the rule's pace.
//
// # The upstream's quota
//
// For OpenAI, Azure, Anthropic, Shopify's REST API and an IETF token bucket, the Transport
// keeps to the refill rate, and leaves 15% of the limit for other clients. For GitHub,
// Discord, Envoy, other IETF policies and the X-RateLimit headers, it spends what remains,
// and then makes one call after the reset to learn more. If it sees another client
// spending, it spreads out the last half. It allows for calls in flight, and its waiters go
// in order. A request is sent regardless once it has waited for MaxPause, or once the host
// has not been heard from for that long.
//
// Budgets of tokens are charged Cost, and those of requests and of output tokens are
// charged 1. Anthropic's priority budgets are followed too, so that calls do not overflow
// into its standard tier. Until the first reply only the Transport's own rules apply.
// Headers that state only whole seconds, with no refill rate, allow about one burst a
// second.
//
// Quotas are kept in memory, by Key and by the usual credentials: Authorization, cookies,
// and headers or parameters such as X-Api-Key and access_token. Replies show which budgets
// a method and path spend, so a spent GitHub search budget holds up no other call.
//
// A report is ignored if it is malformed, cached, over 1,024 bytes, above its own limit, or
// resets over 400 days away. The Transport reads 8 budgets from a response, and remembers
// 1,024 idle quotas, each with 64 budgets and 256 paths.
type Transport struct {
	config TransportConfig
	gate   *upstream.Gate // nil if quotas are ignored
}

// NewTransport returns a Transport, or an error that names what is wrong with c.
func NewTransport(c TransportConfig) (*Transport, error) {
	if admit.IsMissing(c.Backend) {
		return nil, errors.New("httplimit: TransportConfig.Backend is nil; give it a limiter from weir.New")
	}
	if c.Key == nil {
		c.Key = outboundKey
	}
	if c.MaxPause == 0 {
		c.MaxPause = defaultMaxPause
	}
	t := &Transport{config: c}
	if c.MaxPause > 0 {
		t.gate = upstream.NewGate(c.MaxPause)
	}
	return t, nil
}

// RoundTrip waits for the request's turn, and sends it. If the turn cannot come
// before the request's deadline it fails at once. The error then wraps a
// [*weir.WaitError], as it does when a wait is cancelled. If the backend fails,
// the request is not sent and the error wraps the backend's.
//
// Under a [weir.Concurrency] rule the request holds its units, however long it runs, until
// the response's body is closed, ends or fails, or the request's context ends, or RoundTrip
// fails. The connection of a 101 Switching Protocols outlives the context, and so do its units.
//
// If a body is dropped unclosed, its units lapse once it has been garbage-collected.
//
// Each hop of a redirect is charged to its own host. A request stays charged if the base
// transport fails, since the server may have seen it. One that is not sent has its body
// closed.
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	claim, err := t.claim(r)
	if err != nil {
		return nil, unsent(r, err)
	}
	var call *upstream.Call
	if t.gate != nil {
		call = t.gate.Begin(claim.Key, r, claim.N)
		defer call.End(nil, 0)
	}
	ticket, err := t.await(r, claim, call)
	if err != nil {
		return nil, unsent(r, err)
	}
	defer func() { t.release(r, ticket) }()
	resp, err := t.base().RoundTrip(r)
	if err != nil || resp == nil {
		return resp, err
	}
	// These come first, or the release would let a waiter through.
	pause := t.pause(r, claim, resp)
	if call != nil {
		call.End(resp, pause)
	}
	if ticket.Concurrent && resp.Body != nil && resp.Body != http.NoBody {
		resp, ticket = t.holdUntilDone(r, resp, ticket), nil
	}
	return resp, nil
}

func (t *Transport) release(r *http.Request, ticket *weir.Ticket) {
	if err := admit.Release(ticket); err != nil && t.config.OnPauseError != nil {
		t.config.OnPauseError(r, fmt.Errorf("httplimit: %w", err))
	}
}

// CloseIdleConnections calls that method of the base transport, if it has one,
// so that [http.Client.CloseIdleConnections] works.
func (t *Transport) CloseIdleConnections() {
	if base, ok := t.base().(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

func (t *Transport) base() http.RoundTripper {
	if t.config.Base == nil {
		return http.DefaultTransport
	}
	return t.config.Base
}

// claim returns what r is to be charged.
func (t *Transport) claim(r *http.Request) (weir.Claim, error) {
	if t.config.Backend == nil {
		return weir.Claim{}, errors.New("the Transport has no backend; make it with NewTransport")
	}
	key, err := t.config.Key(r)
	if err != nil {
		return weir.Claim{}, err
	}
	claim := weir.Claim{Backend: t.config.Backend, Key: key, N: 1}
	if t.config.Plan != nil {
		if plan := t.config.Plan(r); plan != nil && !isNilPointer(plan) {
			claim.Backend = plan
		}
	}
	if t.config.Cost != nil {
		claim.N = t.config.Cost(r)
	}
	return claim, nil
}

// await waits until the claim has been charged and the upstream has room for the call, which is
// nil if quotas are ignored. The Transport's own rules come last, so that the calls which the
// upstream lets go together are still paced.
func (t *Transport) await(r *http.Request, claim weir.Claim, call *upstream.Call) (*weir.Ticket, error) {
	if call == nil {
		return weir.Await(r.Context(), claim)
	}
	for {
		if err := call.Wait(r.Context()); err != nil {
			return nil, err
		}
		ticket, err := weir.Await(r.Context(), claim)
		if err != nil || call.Send() {
			return ticket, err
		}
		// The quota ran out meanwhile.
		if err := ticket.Cancel(); err != nil && t.config.OnPauseError != nil {
			t.config.OnPauseError(r, fmt.Errorf("httplimit: giving back an unsent request's units: %w", err))
		}
	}
}

func isNilPointer(b weir.Backend) bool {
	v := reflect.ValueOf(b)
	return v.Kind() == reflect.Pointer && v.IsNil()
}

// pause blocks c's key for the time in resp's Retry-After, if resp is a 429 or 503,
// or a 403, which some servers send in place of a 429. It returns that time.
func (t *Transport) pause(r *http.Request, c weir.Claim, resp *http.Response) time.Duration {
	if s := resp.StatusCode; s != http.StatusTooManyRequests && s != http.StatusServiceUnavailable && s != http.StatusForbidden {
		return 0
	}
	d := min(requestedPause(resp.Header, time.Now()), t.config.MaxPause)
	if d <= 0 {
		return 0 // Block would lift an earlier pause
	}
	// The pause matters to the host's other callers, even if this one has gone.
	if err := admit.Block(r.Context(), c, d); err != nil && t.config.OnPauseError != nil {
		t.config.OnPauseError(r, fmt.Errorf("httplimit: pausing for %v: %w", d, err))
	}
	return d
}

// unsent closes the body of a request that will not be sent, and returns the error for it.
func unsent(r *http.Request, err error) error {
	if r.Body != nil {
		_ = r.Body.Close()
	}
	return unsentError{err}
}

// An unsentError says why a request never reached the base transport.
type unsentError struct{ err error }

func (e unsentError) Error() string { return "httplimit: request not sent: " + e.err.Error() }
func (e unsentError) Unwrap() error { return e.err }

// Timeout is needed because url.Error calls it on the error that it wraps
// directly, and does not unwrap further.
func (e unsentError) Timeout() bool { return errors.Is(e.err, context.DeadlineExceeded) }
