package httplimit

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/admit"
)

// Config describes a [Middleware]. It needs either Backend or Claims. Its
// functions are called concurrently.
type Config struct {
	// Backend is charged for each request.
	Backend weir.Backend
	// Key says whose budget a request comes out of. If it is nil, the key is
	// [RemoteIP]. That trusts no header, so use [ClientIP] behind a proxy. Denials
	// under a local proxy's address are logged once, by [log/slog.Warn].
	Key KeyFunc
	// Cost returns the units to charge for a request; 1 if it is nil. A cost of
	// 0 is free, and a negative one is denied.
	Cost func(*http.Request) int64

	// Claims replaces Backend, Key and Cost, for plans and ceilings. A request
	// is charged all its claims, at most 64, or none. One without claims is
	// exempt. Remember to set N: a claim of 0 is free. Every tenant may have a
	// plan of its own, from [weir.WithRules]. Claims on a policy's backends are asked
	// for again if a reload has overtaken them.
	Claims func(*http.Request) ([]weir.Claim, error)
	// Hidden reports whether a claim should be hidden from the client, as a
	// ceiling shared by all clients should be. A hidden claim appears in no
	// header, and a denial by it says only when to retry.
	Hidden func(weir.Claim) bool

	// Exempt reports whether a request goes to the handler without a charge or
	// headers. [Exempt] makes such a function for paths, addresses and preflights.
	Exempt func(*http.Request) bool
	// Ban returns how long to block the key of a claim that has exceeded a rule, or 0
	// not to. Requests during a ban do not lengthen it. It is not called for a hidden
	// claim, a denial by a fallback, or a key that clients evidently share: the empty key,
	// "unix", "unknown", and one made from the address of a local proxy.
	//
	// Nor is there a ban for a cost that can never fit, for a client that gives up waiting, or
	// for a claim that could have passed within MaxWait but for another claim or the request's
	// deadline.
	Ban func(weir.Claim) time.Duration

	// Receipts lets the handler call [Decisions] and [Settle]. The handler then gets a
	// copy of the request, with another context.
	Receipts bool
	// Refund reports whether a request that was answered with a status gets its
	// charge back. To count only failures, return status < 400. A hijacked
	// connection counts as 101. A handler that writes nothing keeps the charge, since
	// a framework may still answer with an error. The units of a concurrency rule are
	// not refunded: they stay out until the request ends.
	//
	// The charge is given back as soon as the status is written, and the headers show the quota
	// before that. A handler that panics keeps the charge.
	Refund func(status int) bool
	// MaxWait is how long a request may be held until it can pass. One that
	// would need longer is denied at once, but one that waits for the units of a
	// concurrency rule waits for all of MaxWait. The default is not to wait.
	// A held request's body is read ahead, to notice a hang-up, if its
	// Content-Length is at most 64 KiB.
	//
	// What has been read ahead is in the request's Body, and not in the buffer that Hijack
	// returns. Over HTTP/1, a request with a longer or chunked body keeps its place when its
	// client hangs up.
	//
	// A single claim on a bucket or a concurrency rule is served in order of arrival, and a
	// leaky bucket paces its claim even beside others. A backend that is not a [weir.Waiter] is
	// asked for a concurrency rule's units again each second.
	MaxWait time.Duration
	// Wait replaces MaxWait with a time for each claim. A request is denied at once if any
	// claim would need longer than its own. A leaky bucket paces only a claim that may wait.
	Wait func(weir.Claim) time.Duration

	// Headers is the style of the headers that tell a client its quota.
	Headers HeaderStyle
	// ReverseProxy says that the handler relays an upstream's responses, as
	// [net/http/httputil.ReverseProxy] does. The quota's headers are then set with the
	// final status, so that they outlast a 100 Continue and are merged with the upstream's.
	//
	// The upstream's own headers count as those of one more claim. On a 101,
	// httputil.ReverseProxy adds them too late for that, unless its ModifyResponse moves them
	// to the ResponseWriter.
	ReverseProxy bool
	// Denied answers a denied request in place of [Deny]. The quota's headers,
	// Retry-After and Cache-Control are already set; it writes the status and
	// the body. For a hidden claim the Decision does not describe the rule.
	Denied func(http.ResponseWriter, *http.Request, weir.Decision)

	// FailOpen serves requests, unlimited, while the backend fails. The default
	// is to answer 503 Service Unavailable.
	FailOpen bool
	// OnError is told of each error from Key, Claims or a backend, bans, refunds
	// and releases included, unless the cause is that the client has gone.
	OnError func(*http.Request, error)
}

func (c *Config) validate() error {
	switch {
	case c.Claims == nil && admit.IsMissing(c.Backend):
		return errors.New("httplimit: Backend is nil; give a limiter, such as one from weir.New, or set Claims")
	case c.Claims != nil && (c.Backend != nil || c.Key != nil || c.Cost != nil):
		return errors.New("httplimit: Claims is set together with Backend, Key or Cost; leave those nil, since each claim has its own")
	case c.MaxWait < 0:
		return fmt.Errorf("httplimit: MaxWait is %v; use a positive time, or 0 not to wait", c.MaxWait)
	case c.MaxWait > 0 && c.Wait != nil:
		return errors.New("httplimit: both MaxWait and Wait are set; keep one")
	case c.Headers > HeadersNone:
		return unknownStyle(c.Headers.String())
	}
	return nil
}
