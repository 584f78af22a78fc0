package weir

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weir/weir/internal/keyhash"
)

// A Limiter applies its rules to each key separately. Make one with [New].
// All its methods are safe for concurrent use, and none keeps the key string.
//
// Allow, Take, Peek and Settle are lock-free. With one rule, calls on a key are
// linearizable. With several nothing is over-admitted, but a call may be
// refused while one that overlaps it undoes a partial charge.
type Limiter struct {
	hasher keyhash.Hasher
	shards []shard // a power of two of them
	clock  clock
	strict bool       // DenyNewKeys
	quick  bool       // the clock never steps back, as quick.go needs
	salt   uint64     // breaks ties between keys to evict
	queues []queueSet // a power of two of them, and no more than the shards

	// layout is what a new array takes, once SetRules has reached its shard. SetRules
	// stores it; others replace it only by CAS, with the same rules on a new base.
	layout atomic.Pointer[layout]

	_ [cacheLine]byte // what follows is written; what precedes is mostly read

	swept, evicted, evictedThrottled, refusedFull atomic.Int64

	setting sync.Mutex // one SetRules at a time
	sweeper sweeper
}

// New returns a Limiter, or an error that names what is wrong with c.
// Close it when done; one that is merely dropped leaks nothing either.
func New(c Config) (*Limiter, error) {
	if err := c.Validate(); err != nil {
		return nil, err
	}
	l := newLimiter(c, c.Clock == nil)
	l.sweeper.start(l, c.SweepInterval)
	return l, nil
}

func newLimiter(c Config, quick bool) *Limiter {
	// The runtime seeds this generator, ChaCha8, from the operating system.
	l := &Limiter{hasher: keyhash.New(rand.Uint64), strict: c.WhenFull == DenyNewKeys, quick: quick, salt: rand.Uint64()}
	l.clock.init(c.Clock, c.DisableTSC)
	y := newLayout(c.Rules, new(layout), quick)
	l.layout.Store(y)

	if c.MaxKeys == 0 {
		c.MaxKeys = defaultMaxKeys
	}
	n := shardCount(c.MaxKeys)
	l.shards, l.queues = make([]shard, n), make([]queueSet, min(n, maxQueueSets))
	var unused *array
	for i := range l.shards {
		unused = sharedArray(y, int64((c.MaxKeys+i)/n), unused)
		l.shards[i].current.Store(unused)
		l.shards[i].number = i
	}
	return l
}

// sharedArray returns the array of a shard that has never held a key. That is
// last, the one made before, if it fits.
func sharedArray(y *layout, most int64, last *array) *array {
	if last != nil && last.most == most {
		return last
	}
	return &array{layout: y, floor: minTime, most: most, shared: true}
}

// shardCount gives each shard at least 1,024 keys, so that chance fills none
// while the table is half full. Small shards make moves short, and leave little
// for a stalled caller to keep alive. Beyond 1,024 of them it adds more only
// sparingly, since each takes room in an idle limiter and in the cache.
func shardCount(maxKeys int) int {
	n := 1
	for maxKeys/n >= 2<<10 && (n < 1<<10 || maxKeys/n > 1<<16) {
		n *= 2
	}
	return n
}

func (l *Limiter) tag(key string) uint64 { return l.hasher.Tag(key) }

func (l *Limiter) shard(tag uint64) *shard {
	return &l.shards[tag>>shardShift&uint64(len(l.shards)-1)]
}

// Peek returns the verdict and RetryAfter that Take would, with Remaining and
// ResetAfter as they stand. It charges nothing.
func (l *Limiter) Peek(key string, n int64) Decision {
	v := view{l: l, tag: l.tag(key)}
	return v.decide(n, peek)
}

// Usage returns, for each rule in order, what Peek of one unit would if that
// rule were the only one.
func (l *Limiter) Usage(key string) []Decision {
	v := view{l: l, tag: l.tag(key)}
	v.open()
	usage := make([]Decision, len(v.meters()))
	for i := range usage {
		usage[i] = v.judge(1, 1<<i)
	}
	return usage
}

// Rules returns a copy of the rules in force.
func (l *Limiter) Rules() []Rule { return l.layout.Load().rules() }

// SetRules replaces the rules, under live traffic. Calls begun after it returns
// see the new ones. An invalid set changes nothing, and neither does the set in
// force. It rebuilds one shard at a time, and holds up a Wait for no longer than that.
//
// Each key keeps its units in use, up to twice the new capacity, for each new
// rule that matches an old one: by name, else as an identical rule, else by
// position. The algorithm must be the same and, for a window, the period too.
// Other rules start unused. Blocks are kept.
func (l *Limiter) SetRules(rules ...Rule) error {
	if err := validateRules(rules); err != nil {
		return err
	}
	l.setting.Lock()
	defer l.setting.Unlock()
	old := l.layout.Load()
	if slices.Equal(rules, old.rules()) {
		return nil
	}
	y := newLayout(rules, old, l.quick)
	l.layout.Store(y)
	var unused *array
	for i := range l.shards {
		s := &l.shards[i]
		l.interruptShard(s, func() {
			for a := s.current.Load(); a.layout.version != y.version; a = s.current.Load() {
				if a.shared {
					unused = sharedArray(y, a.most, unused)
					s.current.CompareAndSwap(a, unused)
					continue
				}
				a.upkeep.wantRules.Store(true)
				l.replace(s, a, unread)
			}
		})
	}
	return nil
}

// Len returns how many keys are held, counting idle ones not yet swept.
// It is never above MaxKeys.
func (l *Limiter) Len() int { return l.Stats().Keys }

// Stats describes a limiter's table.
type Stats struct {
	Keys  int   // keys held
	Bytes int64 // memory of the limiter, without the entries of sliding logs and waiting callers

	// Totals since New.
	Swept       int64 // idle keys dropped
	Evicted     int64 // keys in use dropped to make room
	RefusedFull int64 // calls denied with ReasonFull
	// EvictedThrottled is the part of Evicted that had been refused or was
	// blocked. If it rises, MaxKeys is too low.
	EvictedThrottled int64
}

// Stats returns the table's figures. It stops no other call, so under traffic
// they are not all from one instant.
func (l *Limiter) Stats() Stats {
	st := Stats{EvictedThrottled: l.evictedThrottled.Load(), Bytes: l.fixedBytes()}
	st.Swept, st.Evicted, st.RefusedFull = l.swept.Load(), l.evicted.Load(), l.refusedFull.Load()
	for i := range l.shards {
		a := l.shards[i].current.Load()
		st.Keys += int(a.keys())
		st.Bytes += a.bytes()
	}
	return st
}

// fixedBytes returns the memory that does not depend on the number of keys.
func (l *Limiter) fixedBytes() int64 {
	y := l.layout.Load()
	bytes := sizeOf[Limiter](1) + sizeOf[shard](len(l.shards)) + sizeOf[queueSet](len(l.queues)) +
		sizeOf[layout](1) + sizeOf[meter](len(y.meters))
	if y.shortcuts != nil {
		bytes += sizeOf[shortcut](len(y.shortcuts.byShard))
	}
	return bytes
}

// sizeOf returns the bytes in n values of type T.
func sizeOf[T Limiter | shard | queueSet | layout | meter | shortcut | array](n int) int64 {
	return int64(n) * int64(reflect.TypeFor[T]().Size())
}

// Close stops the background sweeper and returns nil. It may be called twice,
// and calls made after it still decide correctly.
func (l *Limiter) Close() error {
	l.sweeper.stop()
	return nil
}
