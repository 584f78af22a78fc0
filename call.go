package weir

import (
	"context"
	"fmt"
	"time"
)

// An Op says what a [Call] does.
type Op uint8

// The operations. Each is that of the [Limiter] method of the same name, apart from OpRenew.
const (
	OpTake Op = iota
	OpPeek
	OpUsage
	// OpWait joins the store's queue. A wait begins with an OpTake, and needs this only if
	// that is denied.
	OpWait
	OpReserve
	OpSettle
	// OpRenew makes N units of a concurrency rule, which Decision describes, count as just
	// taken. It sets the Decision's time to match.
	OpRenew
	OpBlock
	OpReset
)

// String returns one lower-case word, fit for a log field or a metric label.
func (op Op) String() string {
	if op > OpReset {
		return fmt.Sprintf("Op(%d)", uint8(op))
	}
	return [...]string{"take", "peek", "usage", "wait", "reserve", "settle", "renew", "block", "reset"}[op]
}

// A Call is one operation on one key, on its way to a store and back. Everything that can be
// done with a [Wrapper] reaches its [Interceptor] as a Call, which must not be kept afterwards.
type Call struct {
	Op Op
	// Claim has the key, and the cost or the correction. Its Backend is the one that Next
	// goes to. Backends further in may change all of these.
	Claim
	// Duration is the length of an OpBlock, and the longest delay of an OpReserve.
	Duration time.Duration
	// Paced is set on an OpTake whose caller is waiting. It passes only if a waiter would not
	// have to sleep: every leaky bucket has drained, and nobody is waiting for a concurrency rule.
	Paced bool

	// An interceptor may set these five before it calls Next.

	// Shadow keeps the call from waiting, and its denial or failure from holding back the
	// other claims of its request. The interceptor must then turn either into a pass.
	Shadow bool
	// Deadline, if set, fails a request that waits as soon as this call is denied beyond it,
	// however long the request would wait for its other claims.
	Deadline time.Time
	// Timeout, if positive, bounds the time that a remote store may take, unless the call waits.
	Timeout time.Duration
	// Fallback, if set, answers an OpTake, OpPeek, OpUsage or OpReserve that the store fails.
	// Err is then still the store's error, and the interceptor accepts the answer by clearing it.
	// A take that the store turns out to have charged all the same is given back. A fallback that
	// has only a share of the store's rules scales Leave by the method ShareOf(units int64) int64.
	Fallback Backend
	// WantUsage asks a [Store] to set Usage too: each rule as the call leaves it, as a Peek of
	// no units would describe it. Of two such answers, the later has the greater UnixNano.
	WantUsage bool

	// Decision is the answer. For OpSettle and OpRenew it is given, and is that of the charge.
	Decision    Decision
	Usage       []Decision   // the answer to OpUsage and WantUsage
	Reservation *Reservation // the answer to OpReserve
	Err         error
	// Passed says that an OpTake or OpWait has been charged. An allowed one has not if
	// another claim of its request was denied or failed.
	Passed bool
	// Retry says that the request has not passed, and that its caller will wait and try again.
	Retry bool
	// Skipped says that the store was not asked, since the request had failed already.
	Skipped bool
	// Queues may be set by an interceptor on a denied OpTake. A caller that waits then comes back
	// with an OpWait, even if its request has other claims.
	Queues bool

	progress
}

// Next hands c on to c.Backend, and returns once it has its answer. If the request has other
// claims, those pass through their own wrappers meanwhile, so that all can be decided
// together. So hold no lock across Next. Only the first call of Next does anything.
func (c *Call) Next(ctx context.Context) {
	if r := c.request; r != nil && !r.arrived {
		c.ctx = ctx
		r.descend(c.index)
	}
}

// A Store is a [Backend] that can do the calls on several keys at once, as Redis can.
type Store interface {
	Backend
	// Shares reports whether calls on b can go in one Do with the store's own. It is false
	// for a type that only embeds a Store, whose own methods must not be passed over.
	Shares(b Backend) bool
	// Do answers calls on backends that it shares with. They all have one Op: OpTake,
	// OpPeek, OpSettle or OpRenew. It charges every OpTake or none, and heeds Leave and
	// Paced. It sets each call's Decision, or returns an error. If only some corrections have
	// failed, it also sets the Err of those.
	Do(ctx context.Context, calls []*Call) error
}
