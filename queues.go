package weir

import (
	"sync"
	"sync/atomic"
)

// maxQueueSets is the most queueSets in a limiter. Shards share them in turn.
const maxQueueSets = 64

// A queueSet holds the queues of the keys in some shards. Finding a queue takes
// no lock, so refunds stay lock-free. Wait, Block and Reset lock their key's
// queue alone, and SetRules locks a set while it rebuilds one of its shards.
type queueSet struct {
	// rules is held for reading with every queue's lock, and for writing while a
	// shard changes its rules.
	rules sync.RWMutex
	byTag sync.Map // of *queue
	// count rises before a queue is stored and falls after it is deleted. While
	// it is 0 the map is left alone, whose first use would take a lock.
	count atomic.Int32
}

func (l *Limiter) queueSet(tag uint64) *queueSet {
	return &l.queues[tag>>shardShift&uint64(len(l.queues)-1)]
}

// findQueue returns a key's queue, unlocked, or nil.
func (l *Limiter) findQueue(tag uint64) *queue {
	set := l.queueSet(tag)
	if set.count.Load() == 0 {
		return nil
	}
	found, _ := set.byTag.Load(tag)
	q, _ := found.(*queue)
	return q
}

// lockQueue returns a key's queue, locked, and makes one if there is none.
func (l *Limiter) lockQueue(tag uint64) *queue {
	set := l.queueSet(tag)
	for {
		q := l.findQueue(tag)
		if q == nil {
			q = &queue{set: set, view: view{l: l, tag: tag, precise: true}, since: minTime}
			q.lock()
			set.byTag.Load(tag) // sets the map up before count lets a refund in
			set.count.Add(1)
			if _, lost := set.byTag.LoadOrStore(tag, q); lost {
				q.dropped = true
				set.count.Add(-1)
			}
		} else {
			q.lock()
		}
		if !q.dropped {
			return q
		}
		q.unlock()
	}
}

func (q *queue) lock() {
	q.set.rules.RLock()
	q.mu.Lock()
}

func (q *queue) unlock() {
	q.tidy()
	q.mu.Unlock()
	q.set.rules.RUnlock()
}

// tidy ends a spell of work on a queue, and drops it if it is empty.
func (q *queue) tidy() {
	q.view.a = nil // which may be replaced many times during one sleep
	if q.sleepers.Len() == 0 && !q.dropped {
		q.dropped = true
		q.set.byTag.Delete(q.view.tag)
		q.set.count.Add(-1)
	}
}

// heldUnits returns how many units are charged ahead for a key's sleepers.
func (l *Limiter) heldUnits(tag uint64) int64 {
	if q := l.findQueue(tag); q != nil {
		return q.heldUnits.Load()
	}
	return 0
}

// refunded tells a key's sleepers that their turns may be sooner.
func (l *Limiter) refunded(tag uint64) {
	if q := l.findQueue(tag); q != nil {
		q.wakeHead()
	}
}

// interrupt runs change, which alters a key's state other than by charging,
// with no units held for the key's sleepers. They are held again before it
// returns, so that no later call gets ahead.
func (l *Limiter) interrupt(tag uint64, change func()) {
	idle := l.findQueue(tag) == nil
	if idle {
		if change(); l.findQueue(tag) == nil {
			return
		}
		// A sleeper has come meanwhile, and may have seen the old state.
	}
	q := l.lockQueue(tag)
	defer q.unlock()
	q.release()
	defer q.restart()
	if !idle {
		change()
	}
}

// interruptShard is interrupt for every key of a shard, and for a change of rules.
func (l *Limiter) interruptShard(s *shard, change func()) {
	set := &l.queues[s.number%len(l.queues)]
	set.rules.Lock()
	defer set.rules.Unlock()
	var queues []*queue
	if set.count.Load() > 0 {
		for _, found := range set.byTag.Range {
			if q, _ := found.(*queue); l.shard(q.view.tag) == s {
				q.release()
				queues = append(queues, q)
			}
		}
	}
	change()
	for _, q := range queues {
		q.refuseImpossible()
		q.restart()
		q.tidy()
	}
}
