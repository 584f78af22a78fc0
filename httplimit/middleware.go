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
// are stacked, the headers describe the one that denies, or else all of them, as
// they do several claims.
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
	reporter := &Reporter{Style: c.Headers, policies: policyCache{single: c.Claims == nil}, relays: c.ReverseProxy}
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
	if h.Exempt != nil && h.Exempt(r) {
		h.pass(w, r, nil, nil)
		return
	}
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
		h.pass(w, r, nil, nil)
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
		joint, err = h.wait(r, claims, each)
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
	case !d.Allowed:
		h.deny(w, r, claims, each, *d)
	default:
		h.pass(w, r, claims, each)
	}
}

// pass hands on a request that has been charged its claims, if it has any.
func (h *handler) pass(w http.ResponseWriter, r *http.Request, claims []weir.Claim, each []weir.Decision) {
	if held := inflight.Held(claims, each); held != nil {
		defer h.release(r, held)
	}
	if !h.ReverseProxy {
		h.announce(r.Context(), w.Header(), claims, each)
	}
	watch := len(claims) > 0 && (h.Refund != nil || h.ReverseProxy)
	if !watch && !h.Receipts {
		h.next.ServeHTTP(w, r)
		return
	}
	watched := &statusWriter{ResponseWriter: w, receipt: receipt{handler: h, request: r}}
	rc := &watched.receipt
	rc.claims, rc.each = append(rc.oneClaim[:0], claims...), append(rc.oneDecision[:0], each...)
	if h.Receipts {
		r = r.WithContext(context.WithValue(r.Context(), receiptKey{}, rc))
		// The server removes the original's uploaded files, and outer middleware reads its pattern.
		defer func(own *http.Request) { rc.request.MultipartForm, rc.request.Pattern = own.MultipartForm, own.Pattern }(r)
	}
	if !watch {
		h.next.ServeHTTP(w, r)
		return
	}
	h.next.ServeHTTP(watched, r)
	watched.answered(http.StatusOK)
}

func (h *handler) release(r *http.Request, held inflight.Charges) {
	if err := held.Release(r.Context()); err != nil {
		h.report(r, fmt.Errorf("httplimit: releasing: %w", err))
	}
}

// announce writes the quota's headers for the claims of an allowed request.
func (h *handler) announce(ctx context.Context, header http.Header, claims []weir.Claim, each []weir.Decision) {
	for i := range claims {
		switch c, d := &claims[i], &each[i]; {
		case h.hides(*c), d.Concurrent && !h.showsConcurrency(claims):
		case d.Remaining < max(c.N, 1) && h.reporter.reports(d):
			last := h.reporter.withNextUnit(ctx, *c, *d)
			h.reporter.write(header, c.Backend, &last)
		default:
			h.reporter.write(header, c.Backend, d)
		}
	}
}

func (h *handler) hides(c weir.Claim) bool { return h.Hidden != nil && h.Hidden(c) }

// showsConcurrency reports whether the headers may describe a concurrency rule. A client
// that is told of a rate in the legacy headers would take them for that.
func (h *handler) showsConcurrency(claims []weir.Claim) bool {
	return h.Headers != HeadersLegacy || !slices.ContainsFunc(claims, func(c weir.Claim) bool {
		return !h.hides(c) && !inflight.IsConcurrency(c.Backend.Rules())
	})
}

// undecided answers a request for which the backend gave no decision. A request
// whose context has ended never fails open; otherwise a client could bypass the
// limit by disconnecting.
func (h *handler) undecided(w http.ResponseWriter, r *http.Request, err error) {
	if !errors.Is(r.Context().Err(), context.Canceled) {
		h.report(r, fmt.Errorf("httplimit: deciding: %w", err))
	}
	if h.FailOpen && r.Context().Err() == nil {
		h.pass(w, r, nil, nil)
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
