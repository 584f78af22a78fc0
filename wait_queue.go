package weir

import (
	"cmp"
	"container/list"
	"math"
	"sync"
	"sync/atomic"

	"github.com/weir/weir/internal/arith"
)

// A queue is one key's waiters, in order of arrival.
//
// A queue is called held while all its waiters' units are charged to the key's
// buckets in advance, beyond the burst, so that no later call can take them. The
// head's turn is the time at which the buckets would let it pass if those behind it
// were not there. It is computed from the live state, so those behind a waiter that
// gives up advance, and two never share a turn. Windows cannot be charged in
// advance: the head tries them when its turn has come.
//
// If a block or a window stalls the head, the units are given back, and charged
// again once it can go on. Otherwise every waiter's turn would come during the
// stall, and they would all leave at once.
//
// A reservation joins the same order without the queue's lock: it charges the buckets
// after the waiters, and keeps its time whatever they do. So once the queue finds one
// behind some waiters, it fixes their turns, and they too give back only what has not
// been built on.
//
// Waiters may have different plans. The transaction is under the plan of the waiter
// that is being served, or else of the head.
type queue struct {
	set *queueSet
	// first is the head, or nil. It is stored before the head reads the key's
	// state, so a refund that the head has missed wakes it.
	first atomic.Pointer[waiter]
	// heldUnits equals units while the queue is held, and is otherwise 0. Settle needs
	// it because those units are not debt. It rises before the buckets are charged and
	// falls after they are refunded, so a Settle that overlaps either loses nothing.
	heldUnits atomic.Int64

	mu      sync.Mutex // guards the rest, as does the set's lock when held for writing
	dropped bool       // removed from the set, for good
	tx      keyTxn
	waiters list.List // of *waiter
	units   int64     // the sum of their costs
	held    bool
	// since is the Unix time of the last turn, or when the last stall ended or
	// the last head gave up. No turn is earlier.
	since int64
	// charges records, by rule, each bucket's level just after the queue last wrote
	// it. The queue may give back no more than what is left of that level.
	charges [maxRules]charge
	// booked is the time of the key's last reservation, as the held queue knows it. The
	// waiters ahead of that one have had their turns fixed.
	booked int64
}

// A charge is a bucket's level at a Unix time.
type charge struct {
	level, at int64
	rate      *gcra // whose ticks the level counts; nil if it is 0
}

// A waiter is one call of Wait in a queue.
type waiter struct {
	n       int64
	plan    *atomic.Pointer[plan]
	arrived int64 // Unix time
	// turn is the earliest turn computed since the queue was held, or never. Keeping
	// to it stops later calls from pushing the head back.
	turn int64
	rule int // the bucket that set turn
	// refused is set when the queue fails the wait; see refuse.
	refused *WaitError
	place   *list.Element
	wake    chan struct{} // buffered; tells the waiter to look again
}

// restart holds the queue again after an interruption, and wakes the head.
func (q *queue) restart() {
	if q.waiters.Len() > 0 {
		q.tx.plan = q.head().plan
		q.tx.open()
		q.resume()
		q.notifyHead()
	}
}

func waiterAt(place *list.Element) *waiter {
	w, _ := place.Value.(*waiter)
	return w
}

func (q *queue) head() *waiter { return q.first.Load() }

// notifyHead wakes the head, if there is one. It needs no lock.
func (q *queue) notifyHead() {
	if head := q.head(); head != nil {
		head.notify()
	}
}

func (w *waiter) notify() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// add puts a waiter for n units at the back. The transaction must be open.
func (q *queue) add(n int64) *waiter {
	w := &waiter{n: n, plan: q.tx.plan, arrived: q.tx.now, turn: never, wake: make(chan struct{}, 1)}
	q.reconcile()
	if was := q.charges; q.held && q.hold(n) {
		q.fixTurns(&was)
	} else {
		q.release()
	}
	w.place = q.waiters.PushBack(w)
	q.first.CompareAndSwap(nil, w)
	q.units += n
	return w
}

// fixTurns sets the turns of the waiters that a new reservation may be behind. It
// computes them from charges, as the live state would count the reservation as ahead.
// The transaction must be open.
func (q *queue) fixTurns(charges *[maxRules]charge) {
	tx, known := &q.tx, q.booked
	if q.booked = tx.bookedUntil(); !q.held || q.booked == known || q.booked <= tx.now {
		return
	}
	for place, behind := q.waiters.Back(), int64(0); place != nil && waiterAt(place).turn >= known; place = place.Prev() {
		w, turn, rule := waiterAt(place), tx.now, 0
		for i := range tx.meters {
			if m := &tx.meters[i]; m.kind == kindBucket && w.n > 0 {
				if t := turnOf(m, m.bucket.ticks(tx.t)+charges[i].own(&m.bucket, tx.now), w.n, behind); t > turn {
					turn, rule = t, i
				}
			}
		}
		if behind += w.n; turn < w.turn {
			w.turn, w.rule = turn, rule
		}
	}
}

// remove takes a waiter out, leaving its units charged.
func (q *queue) remove(w *waiter) {
	next := w.place.Next()
	q.waiters.Remove(w.place)
	if q.units -= w.n; q.head() != w {
		return
	}
	if q.since = q.tx.now; next == nil {
		q.first.Store(nil)
		return
	}
	q.first.Store(waiterAt(next))
	q.notifyHead()
}

// refuse fails a waiter's call. The queue must not be held.
func (q *queue) refuse(w *waiter, why error) {
	w.refused = &WaitError{Decision: q.tx.evaluate(w.n, allRules), Err: why}
	w.refused.Decision.Allowed = false
	q.remove(w)
	w.notify()
}

// refuseImpossible fails the waiters whose cost no longer fits the rules.
func (q *queue) refuseImpossible() {
	q.tx.open()
	for place := q.waiters.Front(); place != nil; {
		w := waiterAt(place)
		if place = place.Next(); w.n > q.tx.a.rules().maxCost {
			q.refuse(w, ErrImpossible)
		}
	}
}

// abandon takes a waiter out, and gives its units back.
func (q *queue) abandon(w *waiter) {
	if q.held {
		q.tx.open()
		q.reconcile()
		q.giveBack(w.n, w.turn)
	}
	q.remove(w)
}

// tat returns bucket i's timestamp, at the rate of the transaction's plan.
func (q *queue) tat(i int) int64 {
	return q.tx.meters[i].atOwnRate(q.tx.cells[i].state(), q.tx.t).word
}

// waitsOutOtherRate reports whether the head does not fit a bucket that refills at
// another plan's rate. Holding the queue would change that rate, even for a wait that
// is then given up, so the head is stalled as by a window. The queue must not be held.
func (q *queue) waitsOutOtherRate() bool {
	for i := range q.tx.meters {
		m, s := &q.tx.meters[i], q.tx.cells[i].state()
		if s.rate != nil && q.head().n > max(m.capacity-m.used(s, q.tx.t), 0) {
			return true
		}
	}
	return false
}

// level returns bucket i's level including all the waiters' units, held or not.
func (q *queue) level(i int) int64 {
	g := &q.tx.meters[i].bucket
	level := g.level(q.tat(i), q.tx.t)
	if !q.held {
		level += g.cost(q.units)
	}
	return level
}

// resume holds the queue and computes the head's turn. It reports false, holding
// nothing, if the key cannot be stored or is blocked beyond that turn, or if
// waitsOutOtherRate. The transaction must be open.
func (q *queue) resume() bool {
	tx := &q.tx
	q.reconcile()
	if !q.held {
		if q.waitsOutOtherRate() {
			return false
		}
		// Slower rules may have made the queue too long to count.
		for i := range tx.meters {
			for m := &tx.meters[i]; m.kind == kindBucket && q.waiters.Len() > 1 && q.level(i) >= m.bucket.maxLevel(); {
				q.refuse(waiterAt(q.waiters.Back()), ErrQueueFull)
			}
		}
		if !q.hold(q.units) {
			return false
		}
		q.held, q.since, q.booked = true, tx.now, tx.bookedUntil()
	}
	if blockEnd(tx.block) > max(q.turn(q.head()), tx.now) {
		q.release()
	}
	return q.held
}

// release gives back the units of a held queue. The waiters keep their places.
func (q *queue) release() {
	if !q.held {
		return
	}
	q.tx.open()
	q.fixTurns(&q.charges)
	rest := q.units
	for place := q.waiters.Front(); place != nil && waiterAt(place).turn != never; place = place.Next() {
		w := waiterAt(place)
		if w.turn < q.booked {
			q.giveBack(w.n, w.turn)
			rest -= w.n
		}
		w.turn = never
	}
	q.giveBack(rest, never)
	q.held = false
}

// setLevels sets each bucket's level to what level returns for it, and reports
// false if the key cannot be stored.
func (q *queue) setLevels(level func(i int, m *meter, s state) int64) bool {
	tx := &q.tx
	return tx.update(tx.meters, func(i int, m *meter, s state) state {
		if g := &m.bucket; m.kind == kindBucket {
			own := m.atOwnRate(s, tx.t)
			if next := min(level(i, m, own), g.maxLevel()); next != g.level(own.word, tx.t) {
				return state{word: g.ticks(tx.t) + next}
			}
		}
		return s
	})
}

// hold charges n units to the buckets, whatever their level. It reports false if the
// key cannot be stored.
func (q *queue) hold(n int64) bool {
	q.heldUnits.Add(n)
	stored := q.setLevels(func(i int, m *meter, s state) int64 {
		level := m.bucket.level(s.word, q.tx.t) + m.bucket.cost(n)
		q.charges[i] = charge{level, q.tx.now, &m.bucket}
		return level
	})
	if !stored {
		q.heldUnits.Add(-n)
	}
	return stored
}

// own returns what is left of c's level at a later Unix time, in the ticks of g. If
// that is another rate, the faster of the two is taken to have applied throughout.
func (c charge) own(g *gcra, now int64) int64 {
	if c.rate == nil {
		return 0
	}
	level, _ := arith.MulDiv(c.level, g.unit, c.rate.unit)
	refilled := max(g.gained(now-c.at), arith.MulDivUp(c.rate.gained(now-c.at), g.unit, c.rate.unit))
	return max(level-refilled, 0)
}

// reconcile accounts for calls that have overtaken a held queue, as a leaky bucket
// allows. Another bucket may have refilled the waiters' units by then and let those
// calls spend them, so the units are charged there again, and the head waits until
// they fit. That is left out while there are reservations, which look the same but are
// behind the waiters. The transaction must be open.
func (q *queue) reconcile() {
	tx := &q.tx
	if q.fixTurns(&q.charges); !q.held || !tx.a.rules().leaky || q.booked > tx.now {
		return
	}
	was, head := q.charges, q.head()
	q.setLevels(func(i int, m *meter, s state) int64 {
		g := &m.bucket
		level, own := g.level(s.word, tx.t), was[i].own(g, tx.now)
		if level <= own+1 { // own is rounded down
			return level
		}
		if spent := g.cost(q.units) - own; spent > 0 {
			level = min(level+spent, g.maxLevel())
			if fits := m.base + g.drainsAt(g.ticks(tx.t)+level-g.cost(q.units), max(m.capacity-head.n, 0)); fits > head.turn {
				head.turn, head.rule = fits, i
			}
		}
		q.charges[i] = charge{level, tx.now, g}
		return level
	})
}

// giveBack refunds to each bucket n units that were held for a turn, less any that have
// refilled since, or that reservations have built on.
func (q *queue) giveBack(n, turn int64) {
	tx := &q.tx
	tx.open()
	was := q.charges
	tx.update(tx.meters, func(i int, m *meter, s state) state {
		if m.kind == kindBucket {
			g := m.bucketOf(s)
			own := was[i].own(&g, tx.now)
			if tx.bookedUntil() > max(q.booked, tx.now) { // a reservation has only just come
				turn = min(turn, tx.now)
			}
			back := min(tx.a.rules().spare(&g, n, turn, tx.bookedUntil()), own)
			q.charges[i] = charge{own - back, tx.now, cmp.Or(s.rate, &m.bucket)}
			s.word = g.refund(s.word, tx.t, back)
		}
		return s
	})
	q.heldUnits.Add(-n)
	tx.a.markFreed(tx.at)
}

// turnOf returns the Unix time at which bucket m admits a waiter for n units that
// has behind units queued after it. The timestamp tat includes both.
func turnOf(m *meter, tat, n, behind int64) int64 {
	g := &m.bucket
	tat = max(tat-g.cost(behind), 0)
	if m.rule.Algorithm == AlgorithmLeakyBucket {
		return m.base + g.when(tat-g.cost(n))
	}
	return m.base + g.when(tat-g.depth)
}

// turnBefore returns the latest turnOf among the key's buckets, and that bucket's
// rule.
func (q *queue) turnBefore(n, behind int64) (turn int64, rule int) {
	tx := &q.tx
	turn = math.MinInt64
	for i := range tx.meters {
		if m := &tx.meters[i]; m.kind == kindBucket && n > 0 {
			tat := q.tat(i)
			if !q.held {
				tat = m.bucket.ticks(tx.t) + min(q.level(i), m.bucket.maxLevel())
			}
			if t := turnOf(m, tat, n, behind); t > turn {
				turn, rule = t, i
			}
		}
	}
	return turn, rule
}

// turn returns when the buckets admit the head. The queue must be held.
func (q *queue) turn(head *waiter) int64 {
	turn, rule := q.turnBefore(head.n, q.units-head.n)
	if head.turn != never {
		turn = max(turn, q.tx.now) // it has slept until now, whatever was freed meanwhile
	}
	if turn = max(turn, q.since, head.arrived); turn < head.turn {
		head.turn, head.rule = turn, rule
	}
	return head.turn
}

// shrinksTo returns the earliest Unix time at which the queue can be down to target
// units, which must be fewer than it has now.
func (q *queue) shrinksTo(target int64) int64 {
	for place, behind := q.waiters.Front(), q.units; ; place = place.Next() {
		w := waiterAt(place)
		if behind -= w.n; behind <= target {
			turn, _ := q.turnBefore(w.n, behind)
			return min(turn, w.turn)
		}
	}
}

// depart removes the head, whose turn has come. A bucket that would have admitted it
// sooner has been refilling while nobody could leave, so the queue's units are made
// to count from the turn instead.
func (q *queue) depart(head *waiter) {
	tx := &q.tx
	q.setLevels(func(i int, m *meter, s state) int64 {
		g := &m.bucket
		level := g.level(s.word, tx.t)
		if turn := head.turn - m.base; turn >= 0 && turnOf(m, s.word, head.n, q.units-head.n) < head.turn {
			if least := g.ticks(turn) + g.cost(q.units) - g.ticks(tx.t); least > level {
				level = least
				q.charges[i] = charge{level, tx.now, g}
			}
		}
		return level
	})
	q.heldUnits.Add(-head.n)
	q.remove(head)
	q.since = head.turn
}
