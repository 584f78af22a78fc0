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
	Key KeyFunc
	// Cost returns the units that a request spends; nil means 1.
	Cost func(*http.Request) int64
	// MaxPause caps the pause that one response can ask for; 0 means 5 minutes.
	// A negative value ignores Retry-After.
	MaxPause time.Duration
	// OnPauseError, if set, is told when Backend could not store a pause, or
	// release a request's units. The response goes to its caller all the same.
	OnPauseError func(*http.Request, error)
}

// A Transport is an [http.RoundTripper] that paces requests per host. After a
// 403, 429 or 503 with Retry-After it holds back all of that host's callers, those
// already waiting included. It never resends a request. It is safe for
// concurrent use. Make one with [NewTransport].
type Transport struct{ config TransportConfig }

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
	return &Transport{config: c}, nil
}

// RoundTrip waits for the request's turn, and sends it. If the turn cannot come
// before the request's deadline it fails at once. The error then wraps a
// [*weir.WaitError], as it does when a wait is cancelled. If the backend fails,
// the request is not sent and the error wraps the backend's.
//
// Under a [weir.Concurrency] rule the request holds its units, however long it runs, until
// the response's body is closed, ends or fails, or the request's context ends, or RoundTrip
// fails. The connection of a 101 Switching Protocols outlives the context, and so do its units.
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	claim, ticket, err := t.await(r)
	if err != nil {
		if r.Body != nil {
			_ = r.Body.Close()
		}
		return nil, unsentError{err}
	}
	defer func() { t.release(r, ticket) }()
	resp, err := t.base().RoundTrip(r)
	if err != nil || resp == nil {
		return resp, err
	}
	t.pause(r, claim, resp) // first, or the release would let a waiter through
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

// await waits until r's cost has been charged, and returns that claim and its ticket.
func (t *Transport) await(r *http.Request) (weir.Claim, *weir.Ticket, error) {
	if t.config.Backend == nil {
		return weir.Claim{}, nil, errors.New("the Transport has no backend; make it with NewTransport")
	}
	key, err := t.config.Key(r)
	if err != nil {
		return weir.Claim{}, nil, err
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
	ticket, err := weir.Await(r.Context(), claim)
	return claim, ticket, err
}

func isNilPointer(b weir.Backend) bool {
	v := reflect.ValueOf(b)
	return v.Kind() == reflect.Pointer && v.IsNil()
}

// pause blocks c's key for the time in resp's Retry-After, if resp is a 429 or 503,
// or a 403, which some servers send in place of a 429.
func (t *Transport) pause(r *http.Request, c weir.Claim, resp *http.Response) {
	if s := resp.StatusCode; s != http.StatusTooManyRequests && s != http.StatusServiceUnavailable && s != http.StatusForbidden {
		return
	}
	d := min(requestedPause(resp.Header, time.Now()), t.config.MaxPause)
	if d <= 0 {
		return // Block would lift an earlier pause
	}
	// The pause matters to the host's other callers, even if this one has gone.
	if err := admit.Block(r.Context(), c, d); err != nil && t.config.OnPauseError != nil {
		t.config.OnPauseError(r, fmt.Errorf("httplimit: pausing for %v: %w", d, err))
	}
}

// An unsentError says why a request never reached the base transport.
type unsentError struct{ err error }

func (e unsentError) Error() string { return "httplimit: request not sent: " + e.err.Error() }
func (e unsentError) Unwrap() error { return e.err }

// Timeout is needed because url.Error calls it on the error that it wraps
// directly, and does not unwrap further.
func (e unsentError) Timeout() bool { return errors.Is(e.err, context.DeadlineExceeded) }
