package weir

import (
	"iter"
	"sync"
	"sync/atomic"
)

// maxQueueSets is the most queueSets in a limiter. Shard i uses set i modulo their
// number.
const maxQueueSets = 64

// queues finds each key's queue of waiters.
type queues struct {
	tb *table
	// sets is nil until the first wait, and then never changes. They are a power of two in
	// number, and no more than the shards.
	sets atomic.Pointer[[]queueSet]
}

// A queueSet holds the queues of the keys in some shards. Finding a queue takes no
// lock, so decisions and refunds stay lock-free.
type queueSet struct {
	byTag sync.Map // of *queue
	// count rises before a queue is stored and falls after it is deleted. While it is
	// 0, find skips the map, because a sync.Map takes a lock on first use.
	count atomic.Int32
}

// existing returns the sets, or none if they are not made yet.
func (qs *queues) existing() []queueSet {
	if sets := qs.sets.Load(); sets != nil {
		return *sets
	}
	return nil
}

// setOf returns the set of a key, and first makes the sets if there are none.
func (qs *queues) setOf(tag uint64) *queueSet {
	if qs.sets.Load() == nil {
		sets := make([]queueSet, min(len(qs.tb.shards), maxQueueSets))
		qs.sets.CompareAndSwap(nil, &sets)
	}
	sets := qs.existing()
	return &sets[shardNumber(tag, len(sets))]
}

// find returns a key's queue, unlocked, or nil.
func (qs *queues) find(tag uint64) *queue {
	if qs.sets.Load() == nil {
		return nil
	}
	set := qs.setOf(tag)
	if set.count.Load() == 0 {
		return nil
	}
	found, _ := set.byTag.Load(tag)
	q, _ := found.(*queue)
	return q
}

// all yields every queue, unlocked.
func (qs *queues) all() iter.Seq[*queue] {
	return func(yield func(*queue) bool) {
		sets := qs.existing()
		for i := range sets {
			if sets[i].count.Load() == 0 {
				continue
			}
			for _, found := range sets[i].byTag.Range {
				if q, _ := found.(*queue); !yield(q) {
					return
				}
			}
		}
	}
}

// lockIfAny returns a key's queue, locked, or nil if it has none.
func (qs *queues) lockIfAny(tag uint64) *queue {
	for q := qs.find(tag); q != nil; q = qs.find(tag) {
		if q.mu.Lock(); !q.dropped {
			return q
		}
		q.mu.Unlock()
	}
	return nil
}

// lock returns a key's queue, locked, and makes one if there is none.
func (qs *queues) lock(tag uint64) *queue {
	for set := qs.setOf(tag); ; {
		if q := qs.lockIfAny(tag); q != nil {
			return q
		}
		q := &queue{set: set, tx: keyTxn{tb: qs.tb, tag: tag, precise: true}, since: minTime}
		q.mu.Lock()
		set.byTag.Load(tag) // initializes the map before count lets a refund reach it
		set.count.Add(1)
		if _, lost := set.byTag.LoadOrStore(tag, q); !lost {
			return q
		}
		set.count.Add(-1)
	}
}

// unlock drops the queue if it is empty, and unlocks it.
func (q *queue) unlock() {
	q.tx.a = nil // or a long sleep would keep a replaced array alive
	if q.waiters.Len() == 0 && !q.dropped {
		q.dropped = true
		q.setCounted(false)
		q.set.byTag.Delete(q.tx.tag)
		q.set.count.Add(-1)
	}
	q.mu.Unlock()
}

// unlocked runs f with q's lock released.
func (q *queue) unlocked(f func()) {
	q.unlock()
	defer q.mu.Lock()
	f()
}

// backlog returns what a key's waiters have yet to be charged. It takes no lock.
func (qs *queues) backlog(tag uint64) backlog {
	if q := qs.find(tag); q != nil {
		return backlog{units: q.ahead.Load(), due: q.due.Load()}
	}
	return backlog{}
}

// first returns the head of a key's queue, or nil. It takes no lock.
func (qs *queues) first(tag uint64) *waiter {
	if q := qs.find(tag); q != nil {
		return q.head()
	}
	return nil
}

// notify wakes a key's first waiter, whose turn may now come sooner. It takes no lock.
func (qs *queues) notify(tag uint64) {
	if q := qs.find(tag); q != nil {
		q.notifyHead()
	}
}

// notifyAll wakes the first waiter of every key.
func (qs *queues) notifyAll() {
	for q := range qs.all() {
		q.notifyHead()
	}
}

// serve has a key's queue act on a change to the key before it returns, so that no later
// call gets ahead of the waiters.
func (qs *queues) serve(tag uint64) {
	if q := qs.lockIfAny(tag); q != nil {
		defer q.unlock()
		q.serve(nil)
	}
}

// reviewAll is serve for every key, after a change of rules. It fails the waiters whose
// cost no longer fits.
func (qs *queues) reviewAll() {
	for q := range qs.all() {
		q.mu.Lock()
		q.failImpossible()
		q.serve(nil)
		q.unlock()
	}
}
