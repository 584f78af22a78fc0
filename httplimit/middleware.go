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
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/admit"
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
// A request keeps its units of a [weir.Concurrency] rule, however long it runs, until the
// handler has returned or panicked and any connection that it hijacked has been closed.
//
// A hijacked connection that holds such units is a wrapper, with CloseWrite, ReadFrom,
// WriteTo and SyscallConn. Its NetConn method returns the *net.TCPConn or *tls.Conn, but
// close the wrapper and not that. If it is dropped unclosed, its units lapse once it has
// been garbage-collected. A request that shadow mode or FailOpen lets through holds none.
//
// Refunds and releases go on after the client has left, for up to a second for each store.
// If a release fails, the units lapse. Where middlewares are stacked, a request that the
// inner one denies has spent the outer one's rate, so prefer one with Claims.
func Middleware(c Config) (func(http.Handler) http.Handler, error) {
	if err := c.validate(); err != nil {
		return nil, err
	}
	if c.Key == nil {
		c.Key = RemoteIP
	}
	reporter := &Reporter{Style: c.Headers, policies: policyCache{single: c.Claims == nil}, relays: c.ReverseProxy}
	gate := admit.Gate{MaxWait: c.MaxWait, Wait: c.Wait, FailOpen: c.FailOpen, Ban: c.Ban, Peers: new(admit.Peers)}
	if c.Ban != nil && c.Hidden != nil {
		gate.Ban = func(claim weir.Claim) time.Duration {
			if c.Hidden(claim) {
				return 0
			}
			return c.Ban(claim)
		}
	}
	return func(next http.Handler) http.Handler { return &handler{c, gate, reporter, next} }, nil
}

// fewClaims is how many claims a request can have without an allocation.
const fewClaims = 4

type handler struct {
	Config
	gate     admit.Gate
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
		h.fail(w, r, http.StatusBadRequest, fmt.Errorf("finding the key: %w", err))
		return
	}
	claims, each := [1]weir.Claim{{Backend: h.Backend, Key: key, N: 1}}, [1]weir.Decision{}
	if h.Cost != nil {
		claims[0].N = h.Cost(r)
	}
	h.serve(w, r, claims[:], each[:])
}

// maxAttempts ends the work for a Claims that keeps returning outdated ones.
const maxAttempts = 100

func (h *handler) serveClaims(w http.ResponseWriter, r *http.Request) {
	for range maxAttempts {
		if h.tryClaims(w, r) {
			return
		}
	}
	h.fail(w, r, http.StatusInternalServerError, errors.New("the claims are from before a reload; make them afresh in each call of Claims"))
}

// tryClaims reports whether it has answered, as serve does.
func (h *handler) tryClaims(w http.ResponseWriter, r *http.Request) bool {
	claims, err := h.Claims(r)
	if err != nil {
		status := http.StatusBadRequest
		if errors.Is(err, weir.ErrInvalidClaims) {
			status = http.StatusInternalServerError
		}
		h.fail(w, r, status, fmt.Errorf("finding the claims: %w", err))
		return true
	}
	each := make([]weir.Decision, fewClaims)
	if len(claims) > fewClaims {
		each = make([]weir.Decision, len(claims))
	}
	return h.serve(w, r, claims, each[:len(claims)])
}

// serve charges the claims and answers. each has room for their decisions. It reports false,
// with nothing charged or answered, if the claims are outdated.
func (h *handler) serve(w http.ResponseWriter, r *http.Request, claims []weir.Claim, each []weir.Decision) bool {
	var denial weir.Decision
	switch verdict, err := h.decide(r, claims, each, &denial); verdict {
	case admit.Allowed:
		if h.Claims != nil && admit.IsOutdated(claims) {
			h.report(r, admit.Hold(r.Context(), claims, each).Cancel())
			return false
		}
		h.pass(w, r, claims, each)
	case admit.Denied:
		h.report(r, err)
		h.deny(w, r, claims, denial)
	case admit.FailedOpen:
		h.report(r, err)
		h.pass(w, r, nil, nil)
	case admit.Invalid:
		h.fail(w, r, http.StatusInternalServerError, err)
	case admit.Unavailable, admit.Ended:
		if errors.Is(r.Context().Err(), context.Canceled) {
			err = nil // the client has gone, which is no fault of the backend's
		}
		h.fail(w, r, http.StatusServiceUnavailable, err)
	}
	return true
}

// decide asks the gate, and meanwhile watches for the hang-up of a client that may be held.
func (h *handler) decide(r *http.Request, claims []weir.Claim, each []weir.Decision, denial *weir.Decision) (admit.Verdict, error) {
	if h.gate.LongestWait(claims) > 0 {
		defer readAhead(r)()
	}
	return h.gate.Admit(r.Context(), (*caller)(r), claims, each, denial)
}

// pass hands on a request that has been charged its claims, if it has any.
func (h *handler) pass(w http.ResponseWriter, r *http.Request, claims []weir.Claim, each []weir.Decision) {
	if h.Receipts || h.needsStatus(claims) || admit.HasPlace(each) {
		h.passWithReceipt(w, r, claims, each)
		return
	}
	h.announce(r.Context(), w.Header(), claims, each)
	h.next.ServeHTTP(w, r)
}

// needsStatus reports whether something has to wait for the response to begin.
func (h *handler) needsStatus(claims []weir.Claim) bool {
	return len(claims) > 0 && (h.Refund != nil || h.ReverseProxy)
}

// passWithReceipt is pass for a request whose charge is needed once its handler has begun.
func (h *handler) passWithReceipt(w http.ResponseWriter, r *http.Request, claims []weir.Claim, each []weir.Decision) {
	watched := &statusWriter{ResponseWriter: w, decided: !h.needsStatus(claims)}
	rc := &watched.receipt
	rc.open(h, r, claims, each)
	defer rc.leave()
	if !h.ReverseProxy {
		h.announce(r.Context(), w.Header(), claims, each)
	}
	if h.Receipts {
		r = r.WithContext(context.WithValue(r.Context(), receiptKey{}, rc))
		// The server removes the original's uploaded files, and outer middleware reads its pattern.
		defer func(own *http.Request) { rc.request.MultipartForm, rc.request.Pattern = own.MultipartForm, own.Pattern }(r)
	}
	if mayHijack := r.ProtoMajor == 1; h.needsStatus(claims) || mayHijack && admit.HasPlace(each) {
		w = watched
	}
	h.next.ServeHTTP(w, r)
	// If nothing was written, the status is not known and nothing is refunded: a framework
	// may yet answer with an error that the handler returned.
	watched.announce()
}

// announce writes the quota's headers for the claims of an allowed request.
func (h *handler) announce(ctx context.Context, header http.Header, claims []weir.Claim, each []weir.Decision) {
	h.reporter.Announce(ctx, header, claims, each, h.Hidden)
}

func (h *handler) fail(w http.ResponseWriter, r *http.Request, status int, err error) {
	h.report(r, err)
	refuse(w, status)
}

// report tells OnError of err, unless that is nil.
func (h *handler) report(r *http.Request, err error) {
	if err != nil && h.OnError != nil {
		h.OnError(r, fmt.Errorf("httplimit: %w", err))
	}
}
