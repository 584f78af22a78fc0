package fleet

import (
	"hash/maphash"
	"math"
	"slices"
	"time"

	"github.com/weir/weir"
)

// The terms of a call are the rules that it is measured against. A batch or a denial
// answers only calls on the terms that it was got on. They are immutable.
type terms struct {
	// id is a hash of rules with a secret seed, so plans with equal rules share batches
	// and denials, even if they are made anew for each call.
	id      uint64
	rules   []weir.Rule
	backend weir.Backend
	// concurrent is set for a concurrency rule. Its units must not idle in a batch, and a
	// release can end its denials at any time, so its calls go straight to the backend.
	concurrent bool
	// leaky is set if a rule is a leaky bucket, whose waiters only the backend can pace.
	leaky    bool
	capacity int64 // a cost above this is impossible rather than limited
}

// readTerms returns l's terms, as the backend has them now.
func (l *Leases) readTerms() *terms {
	rules := l.backend.Rules()
	if t := l.current.Load(); t != nil && slices.Equal(rules, t.rules) {
		return t
	}
	t := &terms{rules: rules, backend: l.backend, capacity: math.MaxInt64}
	var h maphash.Hash
	h.SetSeed(l.seed)
	for _, r := range rules {
		maphash.WriteComparable(&h, r)
		t.concurrent = t.concurrent || r.Algorithm == weir.AlgorithmConcurrency
		t.leaky = t.leaky || r.Algorithm == weir.AlgorithmLeakyBucket
		t.capacity = min(t.capacity, r.Capacity())
	}
	t.id = h.Sum64()
	l.current.Store(t)
	return t
}

// recentTerms returns l's terms as of at most a sweep interval ago. The sweeper reads
// those of the parent. It does not know the plans, so their callers read theirs.
func (l *Leases) recentTerms(now time.Duration) *terms {
	if !l.isPlan || now < time.Duration(l.termsDue.Load()) {
		return l.current.Load()
	}
	t := l.readTerms()
	l.termsDue.Store(int64(now + l.sweepInterval()))
	return t
}
