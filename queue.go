package weir

import (
	"container/list"
	"sync"
	"sync/atomic"
)

// queues holds the callers asleep in Wait. Only Wait, Block, Reset and SetRules
// take its lock; deciding never does.
type queues struct {
	mu    sync.Mutex
	byTag map[uint64]*queue
	// count is len(byTag), to be read without the lock.
	count atomic.Int64
}

// A queue is one key's sleepers, in order of arrival.
//
// While it is held, all their units are charged to the key's buckets ahead of
// time, past the burst, so that no later call can take them. The head's turn is
// when the buckets would let it pass if those behind it were not there. It is
// worked out from the live state, so those behind a sleeper who gives up move
// forward, and two never share a turn. Windows cannot be charged ahead: the
// head tries them when its turn has come.
//
// If a block or a window stalls the head, the units are given back, and charged
// anew once it can go on. Otherwise everyone's turn would come meanwhile, and
// they would all leave at once.
type queue struct {
	view     view
	sleepers list.List // of *sleeper
	units    int64     // the sum of their costs
	held     bool
	// since is the Unix time of the last turn, or of the last stall's end.
	since int64
	// charges is, by rule, a bucket's level just after the queue last wrote it.
	// No more than what is left of that can be the queue's to give back.
	charges [maxRules]struct{ level, at int64 }
}

type sleeper struct {
	n       int64
	arrived int64 // Unix time
	// turn is the earliest that has been worked out since the queue was held,
	// or never. Keeping to it stops later calls from pushing the head back.
	turn  int64
	place *list.Element
	wake  chan struct{} // buffered; the head is sent to when it should look again
}

// interrupt runs change, which alters a key's state other than by charging,
// with no units held for the key's sleepers.
func (qs *queues) interrupt(tag uint64, change func()) {
	if qs.count.Load() > 0 {
		qs.mu.Lock()
		defer qs.mu.Unlock()
		if q := qs.byTag[tag]; q != nil {
			q.release()
			q.wakeHead()
		}
	}
	change()
}

// interruptAll is interrupt for every key.
func (qs *queues) interruptAll(change func()) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	for _, q := range qs.byTag {
		q.release()
		q.wakeHead()
	}
	change()
}

// get returns a key's queue. It must be handed to tidy before unlocking.
func (qs *queues) get(l *Limiter, tag uint64) *queue {
	q := qs.byTag[tag]
	if q == nil {
		if qs.byTag == nil {
			qs.byTag = make(map[uint64]*queue)
		}
		q = &queue{view: view{l: l, tag: tag, precise: true}, since: minTime}
		qs.byTag[tag] = q
		qs.count.Add(1)
	}
	return q
}

// tidy drops a queue that is empty.
func (qs *queues) tidy(q *queue) {
	if q.sleepers.Len() > 0 {
		return
	}
	delete(qs.byTag, q.view.tag)
	if qs.count.Add(-1) == 0 {
		qs.byTag = nil // a map never shrinks
	}
}

func (q *queue) head() *sleeper {
	head, _ := q.sleepers.Front().Value.(*sleeper)
	return head
}

func (q *queue) wakeHead() {
	if q.sleepers.Len() == 0 {
		return
	}
	select {
	case q.head().wake <- struct{}{}:
	default:
	}
}

// add puts a sleeper at the back. The view must be open.
func (q *queue) add(n int64) *sleeper {
	s := &sleeper{n: n, arrived: q.view.now, turn: never, wake: make(chan struct{}, 1)}
	s.place = q.sleepers.PushBack(s)
	if q.units += n; q.held && !q.hold(n) {
		q.units -= n
		q.release()
		q.units += n
	}
	return s
}

// remove takes a sleeper out, leaving its units charged.
func (q *queue) remove(s *sleeper) {
	q.sleepers.Remove(s.place)
	q.units -= s.n
	q.wakeHead()
}

// abandon takes a sleeper out, and gives its units back.
func (q *queue) abandon(s *sleeper) {
	if q.held {
		q.giveBack(s.n)
	}
	q.remove(s)
}

func (q *queue) release() {
	if q.held {
		q.giveBack(q.units)
		q.held = false
		q.head().turn = never
	}
}

// setLevels sets each bucket's level to what level returns for it, and reports
// false if the key cannot be stored.
func (q *queue) setLevels(level func(i int, m *meter, s state) int64) bool {
	v := &q.view
	return v.amend(v.meters(), func(i int, m *meter, s state) state {
		if g := &m.bucket; m.kind == kindBucket {
			if next := min(level(i, m, s), g.maxLevel()); next != g.level(s.word, v.t) {
				s.word = g.ticks(v.t) + next
			}
		}
		return s
	})
}

// hold charges n units to the buckets, whatever their level.
func (q *queue) hold(n int64) bool {
	return q.setLevels(func(i int, m *meter, s state) int64 {
		level := m.bucket.level(s.word, q.view.t) + m.bucket.cost(n)
		q.charges[i].level, q.charges[i].at = level, q.view.now
		return level
	})
}

func (q *queue) giveBack(n int64) {
	v := &q.view
	v.open()
	was := q.charges
	q.setLevels(func(i int, m *meter, s state) int64 {
		own := max(was[i].level-m.bucket.gained(v.now-was[i].at), 0)
		back := min(m.bucket.cost(n), own)
		q.charges[i].level, q.charges[i].at = own-back, v.now
		return max(m.bucket.level(s.word, v.t)-back, 0)
	})
	v.freed()
}

// turnOf returns the Unix time at which bucket m, at timestamp tat, lets out n
// units that have others behind them, all of which are part of tat.
func turnOf(m *meter, tat, n, behind int64) int64 {
	g := &m.bucket
	tat = max(tat-g.cost(behind), 0)
	if m.rule.Algorithm == AlgorithmLeakyBucket {
		return m.base + g.when(tat-g.cost(n))
	}
	return m.base + g.when(tat-g.depth)
}

// turn returns when the buckets let the head out. The queue must be held.
func (q *queue) turn(head *sleeper) int64 {
	turn := max(q.since, head.arrived)
	for i := range q.view.meters() {
		if m := &q.view.meters()[i]; m.kind == kindBucket {
			turn = max(turn, turnOf(m, q.view.cells[i].state().word, head.n, q.units-head.n))
		}
	}
	head.turn = min(head.turn, turn)
	return head.turn
}

// depart takes out the head, whose turn has come. A bucket that would have let
// it out sooner has been refilling while nobody could leave, so the queue's
// units are made to count from the turn instead.
func (q *queue) depart(head *sleeper) {
	v := &q.view
	q.setLevels(func(i int, m *meter, s state) int64 {
		g := &m.bucket
		level := g.level(s.word, v.t)
		if turn := head.turn - m.base; turn >= 0 && turnOf(m, s.word, head.n, q.units-head.n) < head.turn {
			if least := g.ticks(turn) + g.cost(q.units) - g.ticks(v.t); least > level {
				level = least
				q.charges[i].level, q.charges[i].at = level, v.now
			}
		}
		return level
	})
	q.since = head.turn
	q.remove(head)
}
