// Package redislimit keeps weir's limits in Redis or Valkey, so that they hold
// across processes and outlive them.
//
// A [Limiter] is a [weir.Backend] that decides as a [weir.Limiter] does, to the
// microsecond. Each decision is atomic, takes one round trip, and never runs
// twice. [Dial] makes its own connection; [NewValkey] and [NewGoRedis] use yours.
package redislimit

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

const (
	defaultPrefix = "weir"
	maxPrefixLen  = 256
	maxPlainKey   = 128 // a longer key is stored under its SHA-256
)

var (
	// ErrClosed is the error of a call made after [Limiter.Close].
	ErrClosed = errors.New("redislimit: the limiter is closed")
	// ErrLayout is wrapped by the error of a call on a key that holds data of a
	// later release, or of another program. The data is left as it is.
	ErrLayout = errors.New("redislimit: unknown stored layout")
)

// Config describes a [Limiter]. Only Rules is required.
type Config struct {
	// Rules must all let a call pass. Beyond the range that [weir.Rule] states,
	// a window's period must be whole microseconds and a burst at most 10^15.
	Rules []weir.Rule
	// Prefix starts the name of every stored key: at most 256 bytes, and "weir"
	// if empty. Give each limiter its own: those with one prefix share a key's block,
	// and its usage of each rule that has one name or, if unnamed, the same numbers.
	Prefix string
	// Clock supplies the time in place of the server, for tests and for servers
	// that refuse TIME in scripts. Nodes' clocks must then agree.
	Clock weir.Clock
	// DisableBatching sends each call as a script call of its own. Set it behind
	// a sharding proxy that routes a script by its first key alone.
	DisableBatching bool
	// LazyConnect makes [Dial] succeed without a server. Calls fail until there is
	// one. The other constructors ignore it.
	LazyConnect bool
}

// Validate reports the first setting that is out of range.
func (c Config) Validate() error {
	if len(c.Prefix) > maxPrefixLen {
		return fmt.Errorf("redislimit: Prefix is %d bytes long; use at most %d", len(c.Prefix), maxPrefixLen)
	}
	if err := (weir.Config{Rules: c.Rules, Clock: c.Clock}).Validate(); err != nil {
		return err
	}
	for i, r := range c.Rules {
		if _, err := newMeter(r); err != nil {
			return fmt.Errorf("redislimit: rule %d (%q): %w", i+1, r.String(), err)
		}
	}
	return nil
}

// A Limiter applies rules to keys whose state is on a server. It is safe for
// concurrent use. A call that returns an error was charged once or not at all.
type Limiter struct {
	*family // shared with its plans
	rules   atomic.Pointer[ruleSet]
	// pairing is nil until there are plans. It is a local limiter, or a plan of one, with
	// the same rules and no keys. It checks that new rules pair with them.
	pairing *weir.Limiter
	isPlan  bool
}

// A family is what a Limiter shares with its plans.
type family struct {
	*hub
	prefix  string
	ownsHub bool
	closed  atomic.Bool
	setting sync.Mutex // one change of rules at a time; guards each pairing
}

// A hub is a connection, and the queue of calls for it.
type hub struct {
	conn      conn
	clock     weir.Clock // nil means the server's clock is used
	singly    bool       // Config.DisableBatching
	queue     queue
	lines     lines
	dropped   atomic.Bool // its owner has been closed
	closeOnce sync.Once
}

var (
	_ weir.Backend = (*Limiter)(nil)
	_ weir.Peeker  = (*Limiter)(nil)
	_ weir.Waiter  = (*Limiter)(nil)
)

// newLimiter returns a Limiter that uses conn. c must be valid.
func newLimiter(conn conn, c Config) *Limiter {
	h := &hub{conn: conn, clock: c.Clock, singly: c.DisableBatching}
	h.queue.send, h.queue.unwanted, h.queue.conns = h.send, h.takeBack, conn.pool
	h.queue.unbatched.Store(c.DisableBatching || conn.sharded)
	l := h.newLimiter(c.Prefix, c.Rules)
	l.ownsHub = true
	return l
}

func (h *hub) newLimiter(prefix string, rules []weir.Rule) *Limiter {
	l := &Limiter{family: &family{hub: h, prefix: cmp.Or(prefix, defaultPrefix)}}
	l.rules.Store(new(ruleSet).next(rules, h.now()))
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
	if err := (Config{Prefix: prefix, Rules: rules}).Validate(); err != nil {
		return nil, err
	}
	if cmp.Or(prefix, defaultPrefix) == l.prefix {
		return nil, fmt.Errorf("redislimit: the prefix %q is this limiter's own; give the sibling another, or use WithRules", l.prefix)
	}
	return l.newLimiter(prefix, rules), nil
}

// WithRules is [weir.Limiter.WithRules]. The plan shares l's connection and batches,
// and is a *Limiter. It does not talk to the server.
func (l *Limiter) WithRules(rules ...weir.Rule) (weir.Backend, error) {
	l.setting.Lock()
	defer l.setting.Unlock()
	pairing, err := l.pairing, error(nil)
	if pairing == nil {
		if pairing, err = weir.New(weir.Config{Rules: l.Rules(), MaxKeys: 1, SweepInterval: -1, Clock: stoppedClock{}}); err != nil {
			return nil, err
		}
	}
	plan := &Limiter{family: l.family, isPlan: true}
	if plan.pairing, err = pairing.WithRules(rules...); err != nil {
		return nil, err
	}
	if err := (Config{Rules: rules}).Validate(); err != nil {
		return nil, err
	}
	l.pairing = pairing
	plan.rules.Store(l.rules.Load().withNumbers(plan.pairing.Rules()))
	return plan, nil
}

// stoppedClock spares a pairing the timer that would follow the wall clock.
type stoppedClock struct{}

func (stoppedClock) Now() time.Time { return time.Unix(0, 0) }

// TakeContext is [weir.Limiter.Take]. Waits are rounded up to microseconds.
func (l *Limiter) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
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
	r := l.request(key, opReserve, 1)
	r.y, r.usage = lookOnly, make([]weir.Decision, len(r.rules.meters))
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
	r := l.request(key, opCharge, delta).settling(taken)
	return l.do(ctx, &r)
}

// settling returns the request that corrects a charge by r.n units.
func (r request) settling(taken weir.Decision) request {
	if r.n < 0 {
		return request{key: r.key, rules: r.rules, op: opRefund, n: -max(r.n, -maxOperand), x: max(taken.UnixNano/1000, 0)}
	}
	return request{key: r.key, rules: r.rules, op: opCharge, n: min(r.n, maxOperand)}
}

// BlockContext is [weir.Limiter.Block]. The block holds for every limiter with
// the same prefix.
func (l *Limiter) BlockContext(ctx context.Context, key string, d time.Duration) error {
	r := l.request(key, opBlock, 0)
	if d > 0 {
		r.n = int64((d-1)/time.Microsecond) + 1
	}
	return l.do(ctx, &r)
}

// ResetContext is [weir.Limiter.Reset]. It forgets the key's block and its usage
// of this limiter's rules, and leaves that of unrelated rules.
func (l *Limiter) ResetContext(ctx context.Context, key string) error {
	r := l.request(key, opReset, 0)
	return l.do(ctx, &r)
}

// Rules returns a copy of the rules in force.
func (l *Limiter) Rules() []weir.Rule { return l.rules.Load().rules() }

// SetRules is [weir.Limiter.SetRules], for this Limiter alone. It does not talk
// to the server: a key's usage is converted when the key is next used. So a key
// that has expired under the old rules starts unused, and a rule that is dropped
// and later restored still has its earlier usage.
func (l *Limiter) SetRules(rules ...weir.Rule) error {
	if err := (Config{Rules: rules}).Validate(); err != nil {
		return err
	}
	l.setting.Lock()
	defer l.setting.Unlock()
	if l.pairing == nil {
		l.rules.Store(l.rules.Load().next(rules, l.now()))
		return nil
	}
	if err := l.pairing.SetRules(rules...); err != nil {
		return err
	}
	l.rules.Store(l.rules.Load().withNumbers(l.pairing.Rules()))
	return nil
}

// Close makes later calls fail with [ErrClosed], its plans' too, and closes the
// connection if [Dial] made it. It may be called twice. On a plan it does nothing.
func (l *Limiter) Close() error {
	if l.isPlan {
		return nil
	}
	if l.closed.Store(true); l.ownsHub {
		l.dropped.Store(true)
		l.closeOnce.Do(l.conn.close)
	}
	return nil
}

func (l *Limiter) request(key string, op byte, n int64) request {
	return request{key: l.storedKey(key), rules: l.rules.Load(), op: op, n: n}
}

// do sends one request. Its decision is zero if there is an error.
func (l *Limiter) do(ctx context.Context, r *request) error {
	one := [...]request{*r}
	err := l.doAll(ctx, one[:])
	if err == nil {
		*r = one[0]
	}
	return err
}

// doAll sends requests in one script call, and returns the first error.
func (l *Limiter) doAll(ctx context.Context, requests []request) error {
	if l.closed.Load() {
		return ErrClosed
	}
	err := l.queue.do(ctx, requests)
	for i := range requests {
		err = cmp.Or(err, requests[i].err)
	}
	return err
}

// storedKey returns the name under which the server stores key. The result never
// shares memory with key, so it can outlive the call. It ends with the key's
// length so that different pairs of prefix and key cannot give the same name.
func (l *Limiter) storedKey(key string) string {
	if len(key) > maxPlainKey {
		sum := sha256.Sum256([]byte(key))
		return l.prefix + ":" + hex.EncodeToString(sum[:]) + ":##"
	}
	const digits = "0123456789abcdef"
	high, low := len(key)>>4, len(key)&15
	return l.prefix + ":" + key + ":" + digits[high:high+1] + digits[low:low+1]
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
	keys, sets, requests := encode(batch, now, h.clock != nil)
	reply, err := h.conn.run(ctx, keys, sets, requests)
	if err != nil {
		return fmt.Errorf("redislimit: %w", err)
	}
	for _, c := range batch {
		for i := range c.requests {
			if r := &c.requests[i]; r.op >= opRefund && r.rules.isConcurrency() {
				h.lines.wake(r.key)
			}
		}
	}
	return decode(reply, batch)
}

// undoTimeout bounds giving back, which goes on after its caller's context has ended.
const undoTimeout = time.Second

// takeBack undoes the answered requests of a caller that has left, if they hold a turn or
// the units of a concurrency rule, which nobody else would give back.
func (h *hub) takeBack(requests []request) {
	if slices.ContainsFunc(requests, func(r request) bool { return r.charged && (r.op == opReserve || r.rules.isConcurrency()) }) {
		go h.undo(context.Background(), requests)
	}
}

// undo gives back what requests have charged. If it fails they stay charged, which
// admits nobody.
func (h *hub) undo(ctx context.Context, requests []request) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
	defer cancel()
	var undone []request
	for _, r := range requests {
		if r.charged && r.delay > 0 {
			undone = append(undone, r.cancelling())
		} else if r.charged {
			r.n = -r.n
			undone = append(undone, r.settling(r.decision))
		}
	}
	_ = h.apart(ctx, undone)
}
