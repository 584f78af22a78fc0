// Package redislimit keeps weir's limits in Redis or Valkey, so that they hold
// across processes and outlive them.
//
// A [Limiter] is a [weir.Backend] that decides as a [weir.Limiter] does, to the
// microsecond. Each decision is atomic, takes one round trip, and never runs
// twice. [Dial] makes its own connection; [NewValkey] and [NewGoRedis] use yours.
//
// # Differences from a local limiter
//
//   - Time is in whole microseconds, and waits are rounded up to them.
//   - A window's period must be whole microseconds, and a burst at most 10^15. A bucket's
//     rate, as a fraction of units per microsecond in lowest terms, must have terms of at
//     most 2^52. That holds for any limit up to 10^12 in a whole number of microseconds.
//     Other rules are refused, and those that are accepted are exact.
//   - A bucket's debt stops at 71 years of refill, and a reservation's delay at nine years.
//   - A calendar rule's edges come from each node's time zones. A call fails if the node's
//     clock and the server's are more than a whole window apart.
package redislimit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/callctx"
	"github.com/weir/weir/internal/replay"
)

var (
	// ErrClosed is the error of a call made after [Limiter.Close].
	ErrClosed = errors.New("redislimit: the limiter is closed")
	// ErrLayout is wrapped by the error of a call on a key that holds data of a
	// later release, or of another program. The data is left as it is.
	ErrLayout = errors.New("redislimit: unknown stored layout")

	errNoClient = errors.New("redislimit: the client is nil; give one, or use Dial")
)

// A Limiter applies rules to keys whose state is on a server. It is safe for
// concurrent use.
//
// A take that returns an error was charged once or not at all, and under a concurrency rule it
// is undone. A Settle, Block, Reset or cancellation that fails is kept and sent again, and takes
// effect once; its error says so. Do not repeat it yourself.
//
// A connection keeps 65,536 such corrections, for a day, and sends each before any other
// call on its key.
//
// A call returns when its context ends, and a take that was still queued then is never
// sent. A server that is out of memory fails only the calls that must write.
type Limiter struct {
	*family // shared with its plans
	cached  atomic.Pointer[ruleSet]
	// local is nil until there are plans. It is a local limiter, or a plan of one, with
	// the same rules and no keys, which works out what the rules of a plan are.
	local  *weir.Limiter
	isPlan bool
}

// A family is what a Limiter shares with its plans.
type family struct {
	*hub
	prefix  string
	old     oldKeys
	ownsHub bool
	closed  atomic.Bool

	setting sync.Mutex    // one change of rules at a time; guards stored and each local
	stored  []storedRule  // for the rules of the Limiter that is no plan
	version atomic.Uint64 // counts the changes

	sleepers sync.Map // from the chan struct{} that wakes a waiter with a turn, to its *Limiter
}

// A hub is a connection, and the queue of calls for it.
type hub struct {
	conn      conn
	clock     weir.Clock // nil means the server's clock is used
	singly    bool       // Config.DisableBatching
	queue     queue
	lines     lines
	lanes     lanes
	outbox    outbox
	time      serverTime
	dropped   atomic.Bool // its owner has been closed
	closeOnce sync.Once
}

var (
	_ weir.Store  = (*Limiter)(nil)
	_ weir.Peeker = (*Limiter)(nil)
	_ weir.Waiter = (*Limiter)(nil)
)

// newLimiter returns a Limiter that uses conn. c must be valid.
func newLimiter(conn conn, c Config) *Limiter {
	h := &hub{conn: conn, clock: c.Clock, singly: c.DisableBatching}
	h.queue.send, h.queue.unwanted, h.queue.conns = h.send, h.takeBack, conn.pool
	h.lanes.init()
	h.time.start = time.Now()
	h.queue.unbatched.Store(c.DisableBatching || conn.sharded)
	l := h.newLimiter(c)
	l.ownsHub = true
	return l
}

func (h *hub) newLimiter(c Config) *Limiter {
	l := &Limiter{family: &family{hub: h, prefix: c.Prefix}}
	l.old.init(c, h.singly || h.conn.ring)
	l.stored = l.storeAs(c.Rules)
	l.cached.Store(newRuleSet(c.Rules, l.stored, 0))
	return l
}

func (h *hub) now() time.Time {
	if h.clock == nil {
		return time.Now()
	}
	return h.clock.Now()
}

// Sibling returns another limiter on l's connection, with its own prefix and rules. The
// two share their batches and clock, and [weir.TakeAll] charges them in one atomic call.
// Closing the limiter that made the connection ends both.
func (l *Limiter) Sibling(prefix string, rules ...weir.Rule) (*Limiter, error) {
	c := Config{Prefix: prefix, Rules: rules, DisableMigration: l.old.isIgnored}
	if err := c.Validate(); err != nil {
		return nil, err
	}
	if prefix == l.prefix {
		return nil, fmt.Errorf("redislimit: the prefix %q is this limiter's own; give the sibling another, or use WithRules", l.prefix)
	}
	return l.newLimiter(c), nil
}

// TakeContext is [weir.Limiter.Take]. Waits are rounded up to microseconds.
func (l *Limiter) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	if callctx.IsPaced(ctx) {
		c := weir.Call{Op: weir.OpTake, Claim: weir.Claim{Backend: l, Key: key, N: n}, Paced: true}
		err := l.Do(ctx, []*weir.Call{&c})
		return c.Decision, err
	}
	r := l.request(key, opTake, n)
	err := l.do(ctx, &r)
	return r.decision, err
}

// PeekContext is [weir.Limiter.Peek].
func (l *Limiter) PeekContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	r := l.request(key, opPeek, n)
	err := l.do(ctx, &r)
	return r.decision, err
}

// UsageContext is [weir.Limiter.Usage].
func (l *Limiter) UsageContext(ctx context.Context, key string) ([]weir.Decision, error) {
	r := l.request(key, opUsage, 1)
	r.usage = make([]weir.Decision, len(r.rules.meters))
	if err := l.do(ctx, &r); err != nil {
		return nil, err
	}
	return r.usage, nil
}

// SettleContext is [weir.Limiter.Settle].
func (l *Limiter) SettleContext(ctx context.Context, key string, taken weir.Decision, delta int64) error {
	if !taken.Allowed || delta == 0 {
		return nil
	}
	r := l.request(key, opCharge, delta).settling(taken).madeAt(replay.From(ctx))
	return l.do(ctx, &r)
}

// settling returns the request that corrects a charge by r.n units.
func (r request) settling(taken weir.Decision) request {
	if r.n > 0 {
		next := r.then(opCharge, min(r.n, maxOperand))
		switch {
		case taken.Limit <= 0:
			next.maxCharge = next.n
		case taken.Limit != weir.Unlimited:
			next.maxCharge = min(2*taken.Limit, next.n)
		}
		return next
	}
	return r.about(opRefund, -max(r.n, -maxOperand), taken)
}

// about returns a request on n units of the charge that taken describes.
func (r request) about(op byte, n int64, taken weir.Decision) request {
	next := r.then(op, n)
	next.chargedAt = micros(taken.UnixNano)
	next.details = next.rules.describeCharge(taken, n)
	return next
}

// madeAt returns the correction r as one that is late, unless late is nil.
func (r request) madeAt(late *replay.Late) request {
	if late == nil {
		return r
	}
	switch r.at = max(micros(late.At), 1); {
	case r.op == opCharge:
		r.details = r.rules.describeLate(late, r.n)
	case r.op == opBlock && r.n > 0 && late.Until != 0:
		r.n = max(late.Until/1000-r.at, 1)
	}
	return r
}

// BlockContext is [weir.Limiter.Block].
func (l *Limiter) BlockContext(ctx context.Context, key string, d time.Duration) error {
	r := l.request(key, opBlock, 0)
	if d > 0 {
		r.n = int64((d-1)/time.Microsecond) + 1
	}
	r = r.madeAt(replay.From(ctx))
	return l.do(ctx, &r)
}

// ResetContext is [weir.Limiter.Reset].
func (l *Limiter) ResetContext(ctx context.Context, key string) error {
	r := l.request(key, opReset, 0).madeAt(replay.From(ctx))
	return l.do(ctx, &r)
}

// Close makes later calls fail with [ErrClosed], its plans' too, and closes the
// connection if [Dial] made it. First it spends up to a second on the corrections that it has
// kept. It returns nil, and may be called twice. On a plan it does nothing.
func (l *Limiter) Close() error {
	if l.isPlan {
		return nil
	}
	if l.closed.Store(true); l.ownsHub {
		l.closeOnce.Do(func() {
			ctx, cancel := context.WithTimeout(context.Background(), callctx.Timeout)
			defer cancel()
			l.sendAllKept(ctx)
			l.dropped.Store(true)
			l.conn.close()
		})
	}
	return nil
}

func (l *Limiter) request(key string, op byte, n int64) (r request) {
	r.init(l, key, op, n)
	return r
}

func (r *request) init(from *Limiter, key string, op byte, n int64) {
	r.from, r.rules, r.op, r.n = from, from.ruleSet(), op, n
	r.key, r.old = from.names(key)
}

// do sends one request. Its decision is zero if there is an error.
func (l *Limiter) do(ctx context.Context, r *request) error {
	one := [...]request{*r}
	err := l.doAll(ctx, one[:])
	if err == nil {
		*r = one[0]
		return nil
	}
	return one[0].pending(err)
}

// doAll sends requests in one script call, and returns the first error.
func (l *Limiter) doAll(ctx context.Context, requests []request) error {
	if l.closed.Load() {
		return ErrClosed
	}
	err := l.deliver(ctx, requests)
	for i := range requests {
		err = cmp.Or(err, requests[i].err)
	}
	return err
}

// send runs a batch as one script call, and gives each request its answer.
func (h *hub) send(ctx context.Context, batch []*call) error {
	if h.dropped.Load() {
		return ErrClosed
	}
	now := h.now()
	if us := now.UnixMicro(); h.clock != nil && (us <= 0 || us >= maxOperand) {
		return fmt.Errorf("redislimit: Clock reads %v; it must be from 1970 to 2111", now)
	}
	sent, asked := h.time.local(), now.UnixMicro()
	if h.clock == nil {
		asked = sent + h.time.lead.Load()
	}
	keys, sets, requests := encode(batch, now, asked, h.clock != nil)
	reply, err := h.conn.run(ctx, keys, sets, requests)
	if err != nil {
		return fmt.Errorf("redislimit: %w", unquoted{err})
	}
	answered, err := decode(reply, batch)
	if err != nil {
		return err
	}
	h.time.note(answered, sent)
	for _, c := range batch {
		for i := range c.requests {
			r := &c.requests[i]
			if r.asked = asked; r.from.hub != h {
				r.from.time.note(answered, r.from.time.local()-(h.time.local()-sent))
			}
			if r.op != opCharge && r.isCorrection() && r.rules.isConcurrency() {
				r.from.lines.wake(r.key)
			}
		}
	}
	return nil
}

// takeBack undoes the answered requests of a caller that has left, if they hold a turn or
// are revocable. Those under a concurrency rule are undone by their ids.
func (h *hub) takeBack(requests []request) {
	unwanted := slices.DeleteFunc(requests, func(r request) bool {
		return !r.charged || r.id.number != 0 || r.op != opReserve && !r.isRevocable
	})
	if len(unwanted) > 0 {
		go h.undo(context.Background(), unwanted)
	}
}

// undo gives back what requests have charged.
func (h *hub) undo(ctx context.Context, requests []request) {
	var undone []request
	for _, r := range requests {
		switch {
		case !r.charged || r.n == 0:
		case r.delay > 0:
			undone = append(undone, r.givingUp())
		default:
			r.n = -r.n
			undone = append(undone, r.settling(r.decision).madeAt(&replay.Late{At: r.asked * 1000}))
		}
	}
	if len(undone) == 0 {
		return
	}
	ctx, cancel := callctx.Detach(ctx, callctx.Timeout)
	defer cancel()
	_ = h.apart(ctx, undone) // what fails is kept
}
