package weir

import (
	"errors"
	"math"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
)

// A Limiter applies its rules to each key separately. Make one with [New].
// All its methods are safe for concurrent use, and none keeps the key string.
//
// Allow, Take, Peek and Settle are lock-free. With one rule, calls on a key are
// linearizable. With several nothing is over-admitted, but a call may be
// refused while one that overlaps it undoes a partial charge.
type Limiter struct {
	// A limiter and its plans have the same table and family.
	*table
	*family
	// plan is this limiter's numbers.
	plan planHolder
	// plain is the table until plan is set, and then nil, so that one load gives Allow the
	// table and tells it that there are no plans.
	plain atomic.Pointer[table]
}

// A family is what a limiter shares with its plans, besides the table.
type family struct {
	queues   queues
	setting  sync.Mutex  // one change of rules at a time
	hasPlans atomic.Bool // every shard is under a planned ruleSet
	batches  sync.Pool   // of *batch
	// pace is the rate of the slowest leaky bucket that New was given. It only orders limiters, and never changes.
	pace float64
	// renewers is nil until the first ticket with units of a concurrency rule.
	renewers atomic.Pointer[[renewersPerLimiter]renewer]
}

// New returns a Limiter, or an error that names what is wrong with c.
// Close it when done; one that is merely dropped leaks nothing either.
func New(c Config) (*Limiter, error) {
	if err := c.Validate(); err != nil {
		return nil, err
	}
	_, steady := c.Clock.(hook.SteadyClock)
	l := newLimiter(c, c.Clock == nil || steady)
	l.sweeper.start(l.table, c.SweepInterval)
	return l, nil
}

// newLimiter returns a Limiter with no sweeper. It uses the kernel if fast is
// set, which needs a clock that never steps back.
func newLimiter(c Config, fast bool) *Limiter {
	l := &Limiter{table: newTable(c, fast), family: &family{pace: math.Inf(1)}}
	for _, r := range c.Rules {
		if r.Algorithm == AlgorithmLeakyBucket {
			l.pace = min(l.pace, float64(r.Limit)/r.Period.Seconds())
		}
	}
	l.waiters, l.queues.tb = &l.queues, l.table
	l.plain.Store(l.table)
	return l
}

// txn returns a transaction on key under l's numbers, not yet open.
func (l *Limiter) txn(key string) keyTxn { return keyTxn{tb: l.table, tag: l.tag(key), plan: &l.plan} }

// Allow reports whether key may spend one unit now, and charges it if so.
func (l *Limiter) Allow(key string) bool {
	tb := l.plain.Load()
	if tb == nil {
		return l.decide(l.plan.Load(), lookup(l.table, key), 1, take, nil)
	}
	e := lookup(tb, key)
	// This is the kernel written out for the commonest rule set, a single bucket.
	if e.rules != nil && e.rules.loneBucket {
		fc := &e.rules.lone
		mark := fc.ticks(e.t)
		if level := fc.level(e.old, mark, 1); level <= fc.depth {
			hook.At(hook.Commit)
			if e.slot.Word(slots.First).CompareAndSwap(e.old, mark+level|e.old&slots.Refused) {
				return true
			}
		} else if fc.refusesAgain(e.old, level) {
			return false
		}
	}
	return l.decide(l.plan.Load(), e, 1, take, nil)
}

// Take charges n units to key if every rule lets them pass, and otherwise
// nothing. A cost of 0 passes unless the key is blocked or a limit is 0. One that
// is negative, or more than a rule can hold, is denied with a RetryAfter of [Never].
func (l *Limiter) Take(key string, n int64) (d Decision) {
	l.decideKey(key, n, take, &d)
	return d
}

// decideKey implements Take and Peek. It fills in d, which must be zero.
func (l *Limiter) decideKey(key string, n int64, want intent, d *Decision) bool {
	return l.decide(l.plan.Load(), lookup(l.table, key), n, want, d)
}

// AllowID is Allow for a key that is a number, such as a user's or one from [AddrID].
// It equals Allow(IDKey(id)), but builds no string.
func (l *Limiter) AllowID(id uint64) bool { return l.takeID(id, 1, nil) }

// TakeID is Take for a key that is a number. It equals Take(IDKey(id), n).
func (l *Limiter) TakeID(id uint64, n int64) (d Decision) {
	l.takeID(id, n, &d)
	return d
}

// takeID implements AllowID, for which d is nil, and TakeID.
func (l *Limiter) takeID(id uint64, n int64, d *Decision) bool {
	p := l.plan.Load()
	_, e := lookupID(l.table, id)
	return l.decide(p, e, n, take, d)
}

// Peek returns the verdict and RetryAfter that Take would, with Remaining and
// ResetAfter as they stand. It charges nothing.
func (l *Limiter) Peek(key string, n int64) (d Decision) {
	l.decideKey(key, n, peek, &d)
	return d
}

// Usage returns, for each rule in order, what Peek of one unit would if that
// rule were the only one. It also sets Debt, so the units in use are
// Limit − Remaining + Debt.
func (l *Limiter) Usage(key string) []Decision {
	tx := l.txn(key)
	tx.open()
	usage := make([]Decision, len(tx.meters))
	for i := range usage {
		usage[i] = tx.evaluate(1, 1<<i)
		m, s := &tx.meters[i], tx.cells[i].state()
		usage[i].Debt = max(m.used(s, tx.t)-m.reserved(s, tx.t, tx.lastTurn())-m.capacity, 0)
	}
	return usage
}

// Rules returns a copy of the rules in force.
func (l *Limiter) Rules() []Rule { return rulesOf(l.meters()) }

func (l *Limiter) meters() []meter { return *l.ruleSet.Load().metersFor(&l.plan) }

// SetRules replaces the rules, under live traffic. Calls begun after it returns
// see the new ones. Invalid rules are an error and change nothing, and passing the
// current rules does nothing. It rebuilds one shard at a time.
//
// A new rule keeps the usage of the old one that it pairs with. Rules pair by name, then
// as identical rules, then by period, and buckets then by the nearest period. Limits do not
// matter, and position only breaks ties. A concurrency rule pairs only with another.
//
// The whole usage is kept, with two exceptions. A window whose period shrinks starts unused.
// A bucket that is made smaller or slower keeps twice its new capacity, unless there are
// plans. If the algorithm, zone or period changes, the units in use count as just charged.
// Blocks are kept, and so are the turns of reservations.
//
// Once there are plans, they follow what is added, dropped or reordered here, and a rule that
// stays may change only as a plan may, except by [Limiter.Reshape]. On a plan, SetRules takes
// what [Limiter.WithRules] does.
func (l *Limiter) SetRules(rules ...Rule) error { return l.setRules(rules, checkShapes) }

// Reshape is [Limiter.SetRules], except that a rule may change its algorithm, zone, hold or
// window even if there are plans. They then lose their own numbers for that rule, for good,
// and have l's. On a plan it is an error.
func (l *Limiter) Reshape(rules ...Rule) error {
	if l.isPlan() {
		return errors.New("weir: a plan has its parent's shapes; call Reshape on the limiter that New or Restore returned")
	}
	return l.setRules(rules, nil)
}

// setRules implements SetRules and Reshape. If there are plans, a check that is not nil may
// refuse the change.
func (l *Limiter) setRules(rules []Rule, check func(old, rules []Rule) error) error {
	if err := validateRules(rules); err != nil {
		return err
	}
	l.setting.Lock()
	defer l.setting.Unlock()
	if l.isPlan() {
		return l.setNumbers(rules)
	}
	own := l.Rules()
	if slices.Equal(rules, own) {
		return nil
	}
	if check != nil && l.hasPlans.Load() {
		if err := check(own, rules); err != nil {
			return err
		}
	}
	l.install(l.nextRuleSet(rules, l.hasPlans.Load()))
	l.sweeper.watchWall(l.table)
	return nil
}

// nextRuleSet returns the rule set that is to replace the table's. The caller holds l.setting.
func (l *Limiter) nextRuleSet(rules []Rule, planned bool) *ruleSet {
	return newRuleSet(rules, l.ruleSet.Load().latest(), l.clock.precise().now, planned)
}

// install makes rs the table's rule set, and rebuilds every shard under it. The caller
// holds l.setting.
func (l *Limiter) install(rs *ruleSet) {
	l.allowFor(rs.rules())
	l.ruleSet.Store(rs)
	var unused *array
	for i := range l.shards {
		unused = l.changeRules(&l.shards[i], rs, unused)
	}
	l.queues.reviewAll()
	l.followHold()
}

// Len returns how many keys are held, counting idle ones not yet swept.
// It is never above MaxKeys.
func (l *Limiter) Len() int { return l.Stats().Keys }

// Stats describes a limiter's table.
type Stats struct {
	Keys  int   // keys held
	Bytes int64 // memory of the limiter, without plans, waiters and the entries of sliding logs

	// Totals since New.
	Swept       int64 // idle keys dropped
	Evicted     int64 // keys in use dropped to make room
	RefusedFull int64 // calls denied with ReasonFull
	// EvictedThrottled is the part of Evicted that had been refused or was
	// blocked. If it rises, MaxKeys is too low.
	EvictedThrottled int64

	// TSC says that the built-in clock reads the processor's time-stamp counter, which
	// about halves the time of a call. See [Config.DisableTSC].
	TSC bool
}

// Stats returns the table's figures. It stops no other call, so under traffic
// they are not all from one instant.
func (l *Limiter) Stats() Stats {
	st := Stats{EvictedThrottled: l.evictedThrottled.Load(), TSC: l.clock.maxLag != 0}
	st.Swept, st.Evicted, st.RefusedFull = l.swept.Load(), l.evicted.Load(), l.refusedFull.Load()
	st.Keys, st.Bytes = l.size()
	st.Bytes += int64(reflect.TypeFor[Limiter]().Size()+reflect.TypeFor[family]().Size()) + int64(len(l.queues.existing()))*int64(reflect.TypeFor[queueSet]().Size())
	return st
}

// Sweep drops every key whose state equals a new key's, and shrinks the table
// to fit the rest. It changes no decision and stops no other call. The
// background sweeper makes it unnecessary, except to follow a fake clock.
func (l *Limiter) Sweep() { l.sweep(0) }

// Close stops the background sweeper and returns nil. It may be called twice,
// and calls made after it still decide correctly. On a plan it does nothing.
func (l *Limiter) Close() error {
	if !l.isPlan() {
		l.sweeper.stop()
	}
	return nil
}
