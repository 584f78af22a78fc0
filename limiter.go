package weir

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/typednil"
)

// A Limiter applies its rules to each key separately. Make one with [New].
// All its methods are safe for concurrent use, and none keeps the key string.
//
// Allow, Take, Peek, Reserve and Settle are lock-free. With one rule, calls on a key are
// linearizable. With several nothing is over-admitted, but a call may be
// refused while one that overlaps it undoes a partial charge.
type Limiter struct {
	// A limiter and its plans have the same table and family.
	*table
	*family
	// plan is this limiter's numbers. It is nil while the family has no plans.
	plan atomic.Pointer[plan]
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

// newLimiter returns a Limiter with no sweeper. It uses the fast path if fast is
// set, which needs a clock that never steps back.
func newLimiter(c Config, fast bool) *Limiter {
	l := &Limiter{table: newTable(c, fast), family: new(family)}
	l.rootPlan, l.waiters, l.queues.tb = &l.plan, &l.queues, l.table
	l.plain.Store(l.table)
	return l
}

// txn returns a transaction on key under l's numbers, not yet open.
func (l *Limiter) txn(key string) keyTxn { return keyTxn{tb: l.table, tag: l.tag(key), plan: &l.plan} }

// Allow reports whether key may spend one unit now, and charges it if so.
func (l *Limiter) Allow(key string) bool {
	tb := l.plain.Load()
	if tb == nil {
		// This is takePlanned written out for a single bucket that passes.
		const column = slots.First + 1 // see ruleSet.place
		p := l.plan.Load()
		generation := p.bucketGeneration // loaded early, so that a cache miss overlaps the lookup
		e := lookup(l.table, key)
		if e.rules != nil && e.rules.generation == generation && e.old&^slots.Refused == slots.Touched {
			hook.At(hook.Load)
			old, now := e.slot.Word(column).Load(), uint64(p.bucket.ticks(e.t))
			next := max(old&^rateBit, now) + uint64(p.bucket.unit)
			if next-now <= uint64(p.bucket.depth) && e.rateID(column, old) == p.rateID {
				if hook.At(hook.Commit); e.slot.Word(column).CompareAndSwap(old, next|old&rateBit) {
					return true
				}
			}
		}
		return l.takePlanned(&l.plan, p, e, 1, nil)
	}
	e := lookup(tb, key)
	// This is takeFast written out for the commonest rule set, a single bucket. It
	// saves an eighth of the time.
	if e.rules != nil && e.rules.loneBucket {
		fc := &e.rules.checks[0]
		mark := fc.ticks(e.t)
		if level := fc.level(e.old, mark, 1); level <= fc.depth {
			hook.At(hook.Commit)
			if e.slot.Word(slots.First).CompareAndSwap(e.old, mark+level|e.old&slots.Refused) {
				return true
			}
			return tb.takeSlow(e.tag(), 1, nil)
		} else if fc.refusesAgain(e.old, level) {
			return false
		}
	}
	return tb.takeFast(e, 1, nil)
}

// Take charges n units to key if every rule lets them pass, and otherwise
// nothing. A cost of 0 passes unless the key is blocked. One that is negative,
// or more than a rule can hold, is denied with a RetryAfter of [Never].
func (l *Limiter) Take(key string, n int64) (d Decision) {
	l.take(key, n, &d)
	return d
}

// TakeInto is like [Limiter.Take], but stores the Decision in *d, unless d is nil,
// and reports whether the call passed. It is for wrappers that hand the Decision on:
// copying one that has only just been written costs as much as half a call.
func (l *Limiter) TakeInto(d *Decision, key string, n int64) bool {
	if d != nil {
		*d = Decision{}
	}
	return l.take(key, n, d)
}

// take implements Take. It fills in d, which must be zero, unless d is nil.
func (l *Limiter) take(key string, n int64, d *Decision) bool {
	if p := l.plan.Load(); p != nil {
		return l.takePlanned(&l.plan, p, lookup(l.table, key), n, d)
	}
	e := lookup(l.table, key)
	if rs := e.rules; rs != nil && rs.loneBucket && rs.isFast(n) && d != nil { // as in Allow
		fc := &rs.checks[0]
		mark := fc.ticks(e.t)
		if level := fc.level(e.old, mark, n); level <= fc.depth {
			fc.describePass(d, &rs.meters[0], level, e.t)
			hook.At(hook.Commit)
			return e.slot.Word(slots.First).CompareAndSwap(e.old, mark+level|e.old&slots.Refused) || l.takeSlow(e.tag(), n, d)
		} else if fc.refusesAgain(e.old, level) {
			return fc.describeRefusal(d, &rs.meters[0], level, e.t, n)
		}
	}
	return l.takeFast(e, n, d)
}

// AllowID is Allow for a key that is a number, such as a user's or one from [AddrID].
// It equals Allow(IDKey(id)), but builds no string.
func (l *Limiter) AllowID(id uint64) bool {
	if l.plan.Load() != nil {
		return l.takeID(id, 1, nil)
	}
	_, e := lookupID(l.table, id)
	if e.rules != nil && e.rules.loneBucket { // as in Allow; a shared function would cost a sixth more
		fc := &e.rules.checks[0]
		mark := fc.ticks(e.t)
		if level := fc.level(e.old, mark, 1); level <= fc.depth {
			hook.At(hook.Commit)
			return e.slot.Word(slots.First).CompareAndSwap(e.old, mark+level|e.old&slots.Refused) || l.takeSlow(e.tag(), 1, nil)
		} else if fc.refusesAgain(e.old, level) {
			return false
		}
	}
	return l.takeFast(e, 1, nil)
}

// TakeID is Take for a key that is a number. It equals Take(IDKey(id), n).
func (l *Limiter) TakeID(id uint64, n int64) (d Decision) {
	l.takeID(id, n, &d)
	return d
}

// takeID is take for a key that is a number.
func (l *Limiter) takeID(id uint64, n int64, d *Decision) bool {
	p := l.plan.Load()
	_, e := lookupID(l.table, id)
	if p != nil {
		return l.takePlanned(&l.plan, p, e, n, d)
	}
	return l.takeFast(e, n, d)
}

// Peek returns the verdict and RetryAfter that Take would, with Remaining and
// ResetAfter as they stand. It charges nothing.
func (l *Limiter) Peek(key string, n int64) Decision {
	tx := l.txn(key)
	return tx.decide(n, peek)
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
		usage[i].Debt = max(m.used(s, tx.t)-l.held(&tx, m, s)-m.capacity, 0)
	}
	return usage
}

// held returns how many units of s are charged in advance, for waiters and reservations.
func (l *Limiter) held(tx *keyTxn, m *meter, s state) int64 {
	if m.kind != kindBucket {
		return 0
	}
	return l.queues.heldUnits(tx.tag) + m.reserved(s, tx.now, tx.bookedUntil())
}

// Rules returns a copy of the rules in force.
func (l *Limiter) Rules() []Rule {
	rs := l.ruleSet.Load()
	if rs.planned {
		return rulesOf(l.plan.Load().meters)
	}
	return rs.rules()
}

// SetRules replaces the rules, under live traffic. Calls begun after it returns
// see the new ones. Invalid rules are an error and change nothing, and passing the
// current rules does nothing. It rebuilds one shard at a time, and holds up a Wait
// for no longer than that.
//
// Each key keeps its units in use, up to twice the new capacity, for each new
// rule that matches an old one: by name, else as an identical rule, else by
// position. The algorithm must be the same and, for a window, the period too.
// Other rules start unused. Blocks are kept.
//
// Once there are plans, SetRules changes only the numbers of the limiter or plan that
// it is called on, and refuses rules that [Limiter.WithRules] would. Keys then keep
// their usage as they do when they change plan.
func (l *Limiter) SetRules(rules ...Rule) error {
	if err := validateRules(rules); err != nil {
		return err
	}
	l.setting.Lock()
	defer l.setting.Unlock()
	switch {
	case slices.Equal(rules, l.Rules()):
	case l.hasPlans.Load():
		return l.setNumbers(rules)
	default:
		l.install(newRuleSet(rules, l.ruleSet.Load(), l.fast, false))
		l.sweeper.watchWall(l.table)
	}
	return nil
}

// install makes rs the table's rule set, and rebuilds every shard under it. The caller
// holds l.setting.
func (l *Limiter) install(rs *ruleSet) {
	l.ruleSet.Store(rs)
	var unused *array
	for i := range l.shards {
		l.queues.interruptShard(i, func() { unused = l.changeRules(&l.shards[i], rs, unused) })
	}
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

// JoinKey makes one key of several parts. Different parts never give the same
// key, whatever bytes they hold: each is written as its length, a colon, itself
// and a comma, so JoinKey("acme", "/login") is "4:acme,6:/login,".
func JoinKey(parts ...string) string {
	var digits [20]byte
	size := 0
	for _, part := range parts {
		size += len(strconv.AppendInt(digits[:0], int64(len(part)), 10)) + len(part) + 2
	}
	var key strings.Builder
	key.Grow(size)
	for _, part := range parts {
		key.Write(strconv.AppendInt(digits[:0], int64(len(part)), 10))
		key.WriteByte(':')
		key.WriteString(part)
		key.WriteByte(',')
	}
	return key.String()
}

// IDKey returns the key that [Limiter.AllowID] and [Limiter.TakeID] use for id, to give
// to other methods and backends. It is 16 bytes that are not valid UTF-8, so it equals
// no key that is text. It is the same on every platform and in every release.
func IDKey(id uint64) string { return keyhash.IDKey(id) }

// AddrID returns the ID of a client's address: that of an IPv4 address, also if it is
// mapped or under NAT64's prefix 64:ff9b::/96, or of an IPv6 address's /64, since one
// client can use all of that. It ignores a zone.
//
// The IDs of IPv4 addresses and of the zero Addr lie in IPv6's multicast range, from
// which no packet comes. Keep addresses and other numbers in separate limiters, since
// ::1, for one, has the ID 0.
func AddrID(a netip.Addr) uint64 {
	b := a.As16()
	switch {
	case a.Is4() || a.Is4In6() || [12]byte(b[:12]) == [12]byte{1: 0x64, 2: 0xff, 3: 0x9b}:
		return 0xffff_ffff<<32 | uint64(binary.BigEndian.Uint32(b[12:]))
	case a.IsValid():
		return binary.BigEndian.Uint64(b[:8])
	}
	return 0xffff_fffe << 32
}

// WithRules returns a plan: the same limiter with other numbers. It shares l's keys,
// blocks, MaxKeys and sweeper, takes a few hundred bytes, and needs no Close.
//
// Its rules pair with l's by position. Each must have the same algorithm and, unless
// it is a bucket, the same period and zone. An unnamed rule takes the name of l's.
//
// Usage belongs to the key, not to the plan. A key that is called under two plans has
// one usage, which each call measures against its own numbers, so a change of plan
// forgives nothing. A window, log or calendar rule keeps its whole count. A bucket
// keeps its units in use, up to twice the capacity of a plan that charges it, and
// refills at the rate of the plan that charged it last.
//
// The first plan rebuilds the table with wider slots, as SetRules would. After that, a
// key changes between two bucket rates freely, but a third costs a rebuild of its
// shard. So give a key that all tenants share a limiter of its own.
func (l *Limiter) WithRules(rules ...Rule) (*Limiter, error) {
	if !l.hasPlans.Load() {
		l.setting.Lock()
		defer l.setting.Unlock()
	}
	own := l.Rules()
	rules = withNamesOf(own, rules)
	if err := checkPairing(own, rules); err != nil {
		return nil, err
	}
	if !l.hasPlans.Load() {
		rs := newRuleSet(own, l.ruleSet.Load(), l.fast, true)
		l.plan.Store(rs.newPlan(own))
		l.plain.Store(nil)
		l.install(rs)
		l.hasPlans.Store(true)
	}
	p := &Limiter{table: l.table, family: l.family}
	p.plan.Store(l.ruleSet.Load().newPlan(rules))
	return p, nil
}

// WithRules is [Limiter.WithRules] for any backend that has plans. A backend other
// than a Limiter has them if it has the method
//
//	WithRules(rules ...Rule) (Backend, error)
func WithRules(b Backend, rules ...Rule) (Backend, error) {
	if what := typednil.Describe(reflect.ValueOf(b)); what != "" {
		return nil, fmt.Errorf("weir: the backend is %s; give the limiter to make a plan of", what)
	}
	switch b := b.(type) {
	case *Limiter:
		p, err := b.WithRules(rules...)
		if err != nil {
			return nil, err // and not a nil *Limiter
		}
		return p, nil
	case interface {
		WithRules(...Rule) (Backend, error)
	}:
		return b.WithRules(rules...)
	}
	return nil, fmt.Errorf("weir: a %T has no plans (%w); make a backend for each set of rules", b, errors.ErrUnsupported)
}

func (l *Limiter) isPlan() bool { return &l.plan != l.rootPlan }

// setNumbers is SetRules once there are plans. The caller holds l.setting.
func (l *Limiter) setNumbers(rules []Rule) error {
	own := l.Rules()
	if l.isPlan() {
		rules = withNamesOf(own, rules)
	}
	if err := checkPairing(own, rules); err != nil {
		return err
	}
	for j, i := range matchRules(own, rules) {
		if i != j && !l.isPlan() {
			return fmt.Errorf("weir: rule %d (%.200q) would take over the usage of another position; a limiter that has plans must keep its rules in order", j+1, rules[j].String())
		}
	}
	l.plan.Store(l.ruleSet.Load().newPlan(rules))
	l.queues.notifyAll()
	return nil
}

// withNamesOf returns a copy of rules in which the unnamed have the names of parent's.
func withNamesOf(parent, rules []Rule) []Rule {
	rules = slices.Clone(rules)
	for i := range min(len(parent), len(rules)) {
		if rules[i].Name == "" {
			rules[i].Name = parent[i].Name
		}
	}
	return rules
}

// checkPairing reports the first of rules that is invalid, or cannot share its usage
// with the rule of parent at its position.
func checkPairing(parent, rules []Rule) error {
	if err := validateRules(rules); err != nil {
		return err
	}
	const remedy = "a plan changes only limits, bursts and the periods of buckets"
	for i := range max(len(parent), len(rules)) {
		switch {
		case i >= len(rules):
			return fmt.Errorf("weir: rule %d (%.200q) has no match among the %d given; %s", i+1, parent[i].String(), len(rules), remedy)
		case i >= len(parent):
			return fmt.Errorf("weir: rule %d (%.200q) is one more than the limiter has; %s", i+1, rules[i].String(), remedy)
		case !parent[i].canShareUsage(rules[i]):
			return fmt.Errorf("weir: rule %d (%.200q) does not pair with %.200q; %s", i+1, rules[i].String(), parent[i].String(), remedy)
		}
	}
	return nil
}

// canShareUsage reports whether r and o count in the same way, whatever their numbers.
func (r Rule) canShareUsage(o Rule) bool { return matchRules([]Rule{r}, []Rule{o})[0] == 0 }
