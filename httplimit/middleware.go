// Package httplimit limits the HTTP requests that a program serves or sends,
// with any [weir.Backend].
//
// [Middleware] guards a handler, with keys such as [ClientIP] and [Header].
// Servers that are not built on net/http can use its parts: [IPResolver],
// [Reporter] and [Problem].
//
// [Transport] paces a client's requests to each host, and pauses them when the
// host answers with Retry-After.
package httplimit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/inflight"
)

// Middleware returns a wrapper that lets a request through to its handler only
// if the backend allows it. Other requests are answered with
//
//   - 429 Too Many Requests, as by [Deny], if the backend denies them;
//   - 400 Bad Request, if Key or Claims fails;
//   - 500 Internal Server Error, if the claims are not valid;
//   - 503 Service Unavailable, if the backend fails and FailOpen is not set, or
//     the request's context ends before there is a decision.
//
// The text of an error is never sent to the client. Flushing, hijacking and
// [http.ResponseController] work in the handler as before. Where middlewares
// are stacked, the headers describe the one that denies, or else the one with
// the least remaining.
//
// The units of a [weir.Concurrency] rule are released when the handler returns or
// panics, whether or not the client is still there.
func Middleware(c Config) (func(http.Handler) http.Handler, error) {
	if err := c.validate(); err != nil {
		return nil, err
	}
	if c.Key == nil {
		c.Key = RemoteIP
	}
	reporter := &Reporter{Style: c.Headers, policies: policyCache{single: c.Claims == nil}}
	return func(next http.Handler) http.Handler { return &handler{c, reporter, next} }, nil
}

// fewClaims is how many claims a request can have without an allocation.
const fewClaims = 4

type handler struct {
	Config
	reporter *Reporter
	next     http.Handler
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if h.Claims != nil {
		h.serveClaims(w, r)
		return
	}
	key, err := h.Key(r)
	if err != nil {
		h.fail(w, r, http.StatusBadRequest, fmt.Errorf("httplimit: finding the key: %w", err))
		return
	}
	claims, each := [1]weir.Claim{{Backend: h.Backend, Key: key, N: 1}}, [1]weir.Decision{}
	if h.Cost != nil {
		claims[0].N = h.Cost(r)
	}
	h.serve(w, r, claims[:], each[:])
}

func (h *handler) serveClaims(w http.ResponseWriter, r *http.Request) {
	claims, err := h.Claims(r)
	if err != nil {
		h.fail(w, r, http.StatusBadRequest, fmt.Errorf("httplimit: finding the claims: %w", err))
		return
	}
	if err := validateClaims(claims); err != nil {
		h.fail(w, r, http.StatusInternalServerError, err)
		return
	}
	var few [fewClaims]weir.Decision
	switch n := len(claims); {
	case n == 0:
		h.next.ServeHTTP(w, r)
	case n <= len(few):
		h.serve(w, r, claims, few[:n])
	default:
		h.serve(w, r, claims, make([]weir.Decision, n))
	}
}

// serve charges the claims and answers. each has room for their decisions.
func (h *handler) serve(w http.ResponseWriter, r *http.Request, claims []weir.Claim, each []weir.Decision) {
	var joint weir.Decision
	var err error
	d := &joint
	switch c := &claims[0]; {
	case h.MaxWait > 0:
		joint, err = h.wait(r.Context(), claims, each)
	case len(claims) == 1: // as TakeEach would, with fewer copies of the Decision
		d = &each[0]
		if local, ok := c.Backend.(*weir.Limiter); ok {
			local.TakeInto(d, c.Key, c.N)
		} else {
			*d, err = c.Backend.TakeContext(r.Context(), c.Key, c.N)
		}
	default:
		joint, err = weir.TakeEach(r.Context(), each, claims...)
	}
	switch {
	case err != nil:
		h.undecided(w, r, err)
		return
	case !d.Allowed:
		h.deny(w, r, claims, *d)
		return
	}
	var concurrent claimSet
	for i := range claims {
		if each[i].Concurrent {
			concurrent |= 1 << i
		}
	}
	if concurrent != 0 {
		defer h.release(r, charged(claims, each, concurrent))
	}
	for _, set := range [...]claimSet{^concurrent, concurrent} {
		if i := h.tightest(claims, each, set); i >= 0 {
			h.reporter.write(w.Header(), claims[i].Backend, &each[i])
		}
	}
	if h.Refund == nil {
		h.next.ServeHTTP(w, r)
		return
	}
	watched := &statusWriter{ResponseWriter: w, refund: refund{h, r, charged(claims, each, ^concurrent)}}
	h.next.ServeHTTP(watched, r)
	watched.answered(http.StatusOK)
}

// A claimSet has a bit for each of a request's claims.
type claimSet uint64

func (s claimSet) has(i int) bool { return s>>i&1 != 0 }

// charged returns what the claims in set were charged.
func charged(claims []weir.Claim, each []weir.Decision, set claimSet) inflight.Charges {
	charges := make(inflight.Charges, 0, len(claims))
	for i, c := range claims {
		if set.has(i) {
			charges = charges.With(c, &each[i])
		}
	}
	return charges
}

func (h *handler) release(r *http.Request, held inflight.Charges) {
	if err := held.Release(r.Context()); err != nil {
		h.report(r, fmt.Errorf("httplimit: releasing: %w", err))
	}
}

// wait calls weir.WaitEach for at most MaxWait. If the wait fails because the
// claims are denied, it returns that denial and no error.
func (h *handler) wait(ctx context.Context, claims []weir.Claim, each []weir.Decision) (weir.Decision, error) {
	bounded, cancel := context.WithTimeout(ctx, h.MaxWait)
	defer cancel()
	d, err := weir.WaitEach(bounded, each, claims...)
	if err == nil {
		return d, nil
	}
	var failed *weir.WaitError
	if errors.As(err, &failed) && failed.Decision.Reason != weir.ReasonNone {
		return failed.Decision, nil
	}
	if deadline, _ := bounded.Deadline(); ctx.Err() == nil && (failed != nil || !time.Now().Before(deadline)) {
		// MaxWait ran out before the backend answered. That is not a backend
		// failure, so ask once more without waiting.
		return weir.TakeEach(ctx, each, claims...)
	}
	return d, err
}

// tightest returns the index of the claim in set with the fewest units remaining,
// ignoring hidden claims, or -1 if there is none.
func (h *handler) tightest(claims []weir.Claim, each []weir.Decision, set claimSet) int {
	best := -1
	for i := range claims {
		if set.has(i) && each[i].Limit > 0 && !h.hides(claims[i]) && (best < 0 || remaining(&each[i]) < remaining(&each[best])) {
			best = i
		}
	}
	return best
}

func (h *handler) hides(c weir.Claim) bool { return h.Hidden != nil && h.Hidden(c) }

func (h *handler) showsRate(c weir.Claim) bool {
	return !h.hides(c) && !inflight.IsConcurrency(c.Backend.Rules())
}

func (h *handler) deny(w http.ResponseWriter, r *http.Request, claims []weir.Claim, d weir.Decision) {
	if c := claims[min(int(d.Claim), len(claims)-1)]; h.hides(c) {
		d = weir.Decision{Reason: d.Reason, Claim: d.Claim, RetryAfter: d.RetryAfter, UnixNano: d.UnixNano}
	} else if h.Headers != HeadersLegacy || !d.Concurrent || !slices.ContainsFunc(claims, h.showsRate) {
		// A client that is told of a rate in the legacy headers would take these for it.
		h.reporter.write(w.Header(), c.Backend, &d)
	}
	if h.Denied == nil {
		Deny(w, d)
		return
	}
	new(refusalHeaders).setDenialHeaders(w.Header(), &d)
	h.Denied(w, r, d)
}

// undecided answers a request for which the backend gave no decision. A request
// whose context has ended never fails open; otherwise a client could bypass the
// limit by disconnecting.
func (h *handler) undecided(w http.ResponseWriter, r *http.Request, err error) {
	if !errors.Is(r.Context().Err(), context.Canceled) {
		h.report(r, fmt.Errorf("httplimit: deciding: %w", err))
	}
	if h.FailOpen && r.Context().Err() == nil {
		h.next.ServeHTTP(w, r)
		return
	}
	refuse(w, http.StatusServiceUnavailable)
}

func (h *handler) fail(w http.ResponseWriter, r *http.Request, status int, err error) {
	h.report(r, err)
	refuse(w, status)
}

func (h *handler) report(r *http.Request, err error) {
	if h.OnError != nil {
		h.OnError(r, err)
	}
}
