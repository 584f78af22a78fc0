package weir

import (
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/clientkey"
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
)

// FullPolicy says what happens to a new key when the table has no room for it.
type FullPolicy uint8

const (
	// EvictLeastUsed makes room by forgetting the least used keys. A key that
	// has been refused or is blocked stays, while such keys hold no more than
	// three quarters of their shard. Beyond that share the least used of them go,
	// and blocked keys only if they fill it alone. A full shard frees a sixteenth
	// of its places at a time. Newcomers are never locked out.
	EvictLeastUsed FullPolicy = iota
	// DenyNewKeys forgets nothing, and denies a new key with [ReasonFull]
	// until another key's usage has run out.
	//
	// A full shard of 1,024 keys or more looks for room only once in 25 µs for each
	// key, which is 26 ms by default, or once a refund or a reset has left a key unused.
	// RetryAfter may then be the time of the next look. A positive Settle on a key
	// that has been swept is dropped if there is no room.
	DenyNewKeys
)

const (
	defaultMaxKeys       = 1 << 20
	defaultQuotaMaxKeys  = 1 << 24 // which gives as many shards, so that a table can grow to it
	maxMaxKeys           = 1 << 30
	defaultSweepInterval = 10 * time.Second
	minSweepInterval     = time.Millisecond
)

// Config describes a [Limiter]. Only Rules is required.
type Config struct {
	// Rules, from 1 to 16 of them, apply to each key. A call passes only if
	// every rule lets it.
	Rules []Rule
	// MaxKeys bounds the keys held, up to 1<<30. 0 means 1<<20, or 1<<24 once the
	// limiter or a plan has had a quota rule: one whose period is a day or more,
	// other than a concurrency rule.
	//
	// Memory is taken as keys arrive. The bound is shared out among shards, so one
	// may fill a little before the table does, but never while it is half full.
	//
	// A lower bound makes a limiter cheap: with one key it takes about 90 kB by
	// default, and under 3 kB if MaxKeys is 2,000 or less. It does not bound the
	// entries of a [SlidingLog].
	MaxKeys int
	// WhenFull says what happens to a new key at that bound.
	WhenFull FullPolicy
	// SweepInterval is the real time between background sweeps, at least
	// 1 ms; 0 means 10 s. A negative value turns them off, leaving
	// [Limiter.Sweep] and MaxKeys to bound memory.
	SweepInterval time.Duration
	// Clock replaces the built-in clock, which reads wall time once and is
	// monotonic from there. Calls under a supplied clock are several times slower.
	Clock Clock
	// DisableTSC makes the built-in clock use only the Go runtime's clock, as it does
	// anyway outside linux/amd64. That is slower, but does not rely on the processor's
	// time-stamp counter. [Stats] says which is in use.
	DisableTSC bool
	// HasPlans tells [Restore] that plans will be made, so that it cuts no usage that is beyond
	// these rules but may be within a plan's. A snapshot of a limiter with plans says so itself.
	HasPlans bool
}

// Validate returns the error that [New] would.
func (c Config) Validate() error {
	switch {
	case c.MaxKeys < 0 || c.MaxKeys > maxMaxKeys:
		return fmt.Errorf("weir: MaxKeys is %d; it must be from 1 to %d, or 0 for the default", c.MaxKeys, maxMaxKeys)
	case c.WhenFull > DenyNewKeys:
		return fmt.Errorf("weir: WhenFull is %d; use EvictLeastUsed or DenyNewKeys", c.WhenFull)
	case c.SweepInterval > 0 && c.SweepInterval < minSweepInterval:
		return fmt.Errorf("weir: SweepInterval is %v; it must be at least %v, 0 for %v, or negative for no sweeps",
			c.SweepInterval, minSweepInterval, defaultSweepInterval)
	}
	return validateRules(c.Rules)
}

// defaultMaxKeysFor returns what a MaxKeys of 0 means under rules. A quota must remember
// every visitor of its period, since one that is evicted gets a new quota.
func defaultMaxKeysFor(rules []Rule) int {
	if slices.ContainsFunc(rules, Rule.isQuota) {
		return defaultQuotaMaxKeys
	}
	return defaultMaxKeys
}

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
	batches  sync.Pool   // of *keyhash.Batch
	// pace is the rate of the slowest leaky bucket that New was given, and never changes. A caller
	// that waits on several limiters joins their queues in this order.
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

// newLimiter returns a Limiter with no sweeper. If fast is set it uses the kernel, its
// fast path, which needs a clock that never steps back.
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
	if tb := l.plain.Load(); tb != nil {
		// The commonest call is on a known key under a single bucket. Its whole state is one
		// word, so it passes by one swap, and a repeated denial writes nothing.
		e := lookup(tb, key)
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
	// The limiter has plans, and the caller's must be loaded before the lookup.
	return l.decide(l.plan.Load(), lookup(l.table, key), 1, take, nil)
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

// AllowBatch sets allowed[i] to what Allow(keys[i]) would return, for each key in
// order, if all the calls were made at one instant. So of a key's repeats, the first
// that fit pass. It is faster than a loop, since it seldom reads the clock and waits
// for many keys' memory at once. It panics if allowed is shorter than keys.
//
// A batch is not a transaction: other calls may come between its keys, and different
// keys may be decided at different times during the call. A key's repeats are decided
// together, at its first position, so a full table may evict other keys than it would
// in a loop. A batch may have any length, and uses 100 to 200 bytes of working memory
// for each key.
func (l *Limiter) AllowBatch(allowed []bool, keys []string) {
	if len(allowed) < len(keys) {
		panic(fmt.Sprintf("weir: AllowBatch has room for %d results but %d keys; make allowed as long as keys", len(allowed), len(keys)))
	}
	b, ok := l.batches.Get().(*keyhash.Batch)
	if !ok {
		b = new(keyhash.Batch)
	}
	b.Group(&l.hasher, keys)
	allowed = allowed[:len(keys)]
	for i := range allowed {
		allowed[i] = true
	}
	if l.clock.supplied != nil {
		l.clock.precise() // the whole batch is decided by this one reading
	}
	all := true
	for from := 0; from < len(b.Tags); from += slots.MaxSearches {
		to := min(from+slots.MaxSearches, len(b.Tags))
		all = l.decideChunk(b.Tags[from:to], b.Calls[from:to]) && all
	}
	if !all {
		for i, k := range b.KeyOf {
			allowed[i] = b.Calls[k] > 0
			b.Calls[k]--
		}
	}
	if cap(b.Tags) <= max(4*len(keys), 1<<12) { // or small batches would keep a huge one's memory
		l.batches.Put(b)
	}
}

// Peek returns the verdict and RetryAfter that Take would, with Remaining and
// ResetAfter as they stand. It charges nothing. Nor does it move a key to a faster
// plan's rate, so its wait is by the rate that the key has.
func (l *Limiter) Peek(key string, n int64) (d Decision) {
	l.decideKey(key, n, peek, &d)
	return d
}

// Usage returns, for each rule in order, what Peek of one unit would if that
// rule were the only one. It also sets Debt, so the units in use are
// Limit − Remaining + Debt. The units of waiters and reservations are not debt.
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
	case clientkey.IsIPv4(&b):
		return 0xffff_ffff<<32 | uint64(binary.BigEndian.Uint32(b[12:]))
	case a.IsValid():
		return binary.BigEndian.Uint64(b[:8])
	}
	return 0xffff_fffe << 32
}
