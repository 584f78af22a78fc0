package weir

import (
	"container/list"
	"context"
	"iter"
	"sync"
	"sync/atomic"
	"time"
)

// This file keeps the callers that wait on a key in order, and lets each out at its turn.

// A queue is one key's waiters, in order of arrival.
//
// A waiter is charged as it leaves, like any other call, so waiting cannot pass a limit and
// giving up needs no refund. Only the first, the head, has a turn: the time at which the key's
// state lets it out. Those behind it advance if it gives up. To keep their places, other
// callers count the queue's units as in use in the key's buckets.
//
// A reservation must be told its turn at once. So one that is made behind waiters first
// makes a reservation for each of them, which fixes their turns too.
//
// A queue has no goroutine. Whoever holds its lock lets out all the waiters that are due.
type queue struct {
	set *queueSet
	// first is the head, or nil. It is stored before the key's state is read for the
	// head, so a refund that the head has missed wakes it.
	first atomic.Pointer[waiter]
	// ahead is the units that other callers must count as in use, and due is the Unix time of the
	// head's turn. Ahead equals the field loose while the queue is counted, and is otherwise 0. It
	// falls only after a waiter has been charged.
	ahead, due atomic.Int64

	mu      sync.Mutex // guards the rest, and the waiters
	dropped bool       // removed from the set, for good
	tx      keyTxn     // under the plan of the waiter in hand
	waiters list.List  // of *waiter
	units   int64      // the sum of their costs
	loose   int64      // the same for those that have no reservation, who come last
	// counted says that other callers count the queue. They do not while a block or a
	// window holds up the head, since the buckets refill meanwhile.
	counted bool
	// since is a Unix time that no turn is earlier than: that of the last turn, or until
	// which the head is known to have waited. A turn may be in the past, so that a waiter
	// who wakes late delays no others.
	since int64
	rates uint64 // stands for the rates of the key's buckets, as the queue last left them
}

// A waiter is one call of Wait in a queue.
type waiter struct {
	ctx     context.Context
	l       *Limiter
	n       int64
	arrived int64       // Unix time
	fixed   Reservation // OK if its turn has been fixed
	// A waiter that holds is not charged. At its turn it becomes ready, and stays the head
	// until its caller, who has other claims to wait for, lets go.
	holds, ready bool
	queue        *queue

	// These are for the head, and are otherwise never. Until is the Unix time at which it was
	// last told to try again. Paced is the earliest at which the leaky buckets were found to
	// drain, under the rules of that version. Keeping to it stops Take from pushing it back.
	until, paced int64
	version      uint64

	alarm int64         // the Unix time at which it will wake by itself
	wake  chan struct{} // buffered; tells it to look again
	place *list.Element // nil once it has left
	d     Decision      // the denial that it is waiting out, and then its answer
	err   error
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

// open opens the transaction for a cost of n under l's numbers, on the key's state without
// the queue's units.
func (q *queue) open(l *Limiter, n int64) *keyTxn {
	tx := &q.tx
	tx.plan = &l.plan
	for tx.open(); !tx.speedUp(n); {
		tx.open()
	}
	tx.waiting = backlog{}
	return tx
}

// alarmFor returns the Unix time at which a denial that the transaction has just given ends.
func (tx *keyTxn) alarmFor(d Decision) int64 {
	return tx.read.raw() + min(int64(d.RetryAfter), maxTime-tx.now)
}

// add puts a waiter at the back, just after forecast has returned d for it.
func (q *queue) add(ctx context.Context, l *Limiter, n int64, d Decision) *waiter {
	w := &waiter{queue: q, ctx: ctx, l: l, n: n, arrived: q.tx.now, until: never, paced: never, alarm: q.tx.alarmFor(d), wake: make(chan struct{}, 1), d: d}
	w.place = q.waiters.PushBack(w)
	q.first.CompareAndSwap(nil, w)
	q.units += n
	q.addLoose(n)
	return w
}

func (q *queue) addLoose(n int64) {
	if q.loose += n; q.counted {
		q.ahead.Store(q.loose)
	}
}

func (q *queue) setCounted(counted bool) {
	switch {
	case counted == q.counted:
	case counted:
		q.ahead.Store(q.loose)
		q.tx.tb.countQueue(q.tx.tag, 1)
	default:
		q.ahead.Store(0)
		q.tx.tb.countQueue(q.tx.tag, -1)
	}
	q.counted = counted
}

// remove takes a waiter out, and wakes it.
func (q *queue) remove(w *waiter) {
	q.waiters.Remove(w.place)
	if w.place, q.units = nil, q.units-w.n; !w.fixed.OK() {
		q.addLoose(-w.n)
	}
	if front := q.waiters.Front(); front == nil {
		q.first.Store(nil)
	} else {
		q.first.Store(waiterAt(front))
	}
	w.notify()
}

// fail takes a waiter out uncharged, and gives it an error.
func (q *queue) fail(w *waiter, why error) {
	tx := &q.tx
	tx.plan = &w.l.plan
	if tx.open(); w == q.head() {
		q.since = max(q.since, tx.now)
	}
	if w.fixed.OK() {
		w.fixed.giveBack(tx, allRules)
	}
	w.err = why
	q.remove(w)
}

// letGo takes a waiter that holds out of its queue, unless it has left.
func (w *waiter) letGo() {
	q := w.queue
	q.mu.Lock()
	defer q.unlock()
	if w.place != nil {
		q.fail(w, nil)
		q.serve(nil)
	}
}

// failImpossible fails the waiters whose cost no longer fits their rules.
func (q *queue) failImpossible() {
	for place := q.waiters.Back(); place != nil; {
		w := waiterAt(place)
		if place = place.Prev(); !canHoldAll(w.l.meters(), w.n) {
			w.d = q.open(w.l, w.n).evaluate(w.n, allRules)
			q.fail(w, ErrImpossible)
		}
	}
}

// serve lets out the waiters whose turns have come, and has the next wake by its own. Awake
// is the waiter that calls it, or nil.
func (q *queue) serve(awake *waiter) {
	for head := q.head(); head != nil; head = q.head() {
		if err := head.ctx.Err(); err != nil {
			q.fail(head, err)
			continue
		}
		if head.ready {
			return
		}
		d, stalled := q.admit(head)
		if head.d = d; d.Allowed && head.holds {
			head.ready, head.until = true, q.tx.now
			q.due.Store(head.until)
			q.setCounted(true)
			head.notify()
			return
		} else if d.Allowed {
			q.remove(head)
			continue
		}
		if err := checkWaitable(head.ctx, d); err != nil {
			q.fail(head, err)
			continue
		}
		head.until = q.tx.alarmFor(d)
		q.due.Store(head.until)
		q.setCounted(!stalled && q.tx.rules.hasBuckets())
		if head == awake {
			head.alarm = head.until
		} else if head.until < head.alarm {
			head.notify()
		}
		return
	}
}

// What follows works out when a queue's waiters may leave, and charges them as they do.

// admit charges the head and allows it, if its turn has come. Otherwise it returns a denial
// that says when to try again, and whether something other than a bucket is the cause.
func (q *queue) admit(w *waiter) (_ Decision, stalled bool) {
	for {
		tx := q.open(w.l, w.n)
		if w.until != never {
			q.since = max(q.since, min(w.until, tx.now))
		}
		if w.fixed.OK() {
			if d, stands := q.admitFixed(w); stands {
				return d, false
			}
			q.unfix()
			continue
		}
		d := tx.evaluate(w.n, allRules)
		if w.n == 0 || d.Reason == ReasonImpossible {
			return d, true
		}
		turn, rule := q.turn(w)
		switch {
		case !d.Allowed && tx.alarmFor(d) > turn:
			return d, true
		case turn > tx.now:
			return q.denial(rule, turn), false
		case w.holds:
			return d, false
		case !tx.ensureSlot():
			continue
		case !tx.canChargeAt(turn):
			turn = tx.now
		}
		done, all := tx.commitInTurn(tx.spendAt(w.n, turn))
		if all {
			q.rates = tx.rates()
			return q.departure(turn, q.loose-w.n), false
		}
		if done != 0 {
			tx.tb.undoAfter(tx.bookedUntil(), tx.tag, tx.meters, done, w.n, turn)
		}
	}
}

// canChargeAt reports whether a charge may count from a turn that has passed. There must be a
// bucket to gain by that, and no other rule that can tell the two times apart.
func (tx *keyTxn) canChargeAt(turn int64) bool {
	for i := range tx.meters {
		m := &tx.meters[i]
		if m.kind == kindLog {
			return false
		}
		if hasCrossedEdge := m.kind != kindBucket && m.window.at(turn-m.base) != m.window.at(tx.t); hasCrossedEdge {
			return false
		}
	}
	return tx.rules.hasBuckets()
}

// turn returns the Unix time at which the buckets let the head out, and which is the last to.
func (q *queue) turn(w *waiter) (turn int64, rule int) {
	tx, rs := &q.tx, q.tx.rules
	if rates := tx.rates(); rates != q.rates { // the state says nothing of the time before a new rate
		q.rates, q.since = rates, tx.now
	}
	if w.version != rs.version || tx.bookedUntil() >= w.paced {
		w.version, w.paced = rs.version, never
	}
	turn = max(q.since, w.arrived, tx.a.notBefore(tx.rules))
	drained, leaky := int64(minTime), 0
	for i := range tx.meters {
		m, s := &tx.meters[i], tx.cells[i].state()
		if m.kind != kindBucket {
			continue
		}
		if fits := m.base + m.fitsAt(s, tx.t, w.n); fits > turn {
			turn, rule = fits, i
		}
		if at := m.base + m.idleAt(s); m.rule.Algorithm == AlgorithmLeakyBucket && at > drained {
			drained, leaky = at, i
		}
	}
	// Only a time that the head sleeps until is kept. Another call may yet win one that has come.
	if drained = min(w.paced, drained); drained > tx.now {
		w.paced = drained
	}
	if drained > turn {
		return drained, leaky
	}
	return turn, rule
}

// rates returns a number that changes with the rate of any of the key's buckets.
func (tx *keyTxn) rates() (sum uint64) {
	for i := range tx.meters {
		if m := &tx.meters[i]; m.namesRate() {
			sum = 31*sum + m.rateOf(tx.cells[i].state(), new(gcra)).rateID()
		}
	}
	return sum
}

// denial is keyTxn.denial, with the queue's units counted.
func (q *queue) denial(i int, end int64) Decision {
	q.tx.waiting = backlog{units: q.loose, due: never}
	return q.tx.denial(i, end)
}

// departure returns the Decision for a head that has been charged for a turn, and has that
// many units behind it.
func (q *queue) departure(turn, behind int64) Decision {
	tx, at := &q.tx, max(turn, q.tx.a.notBefore(q.tx.rules))
	q.since, tx.t, tx.now = max(q.since, turn), tx.t+at-tx.now, at
	tx.waiting = backlog{units: behind, due: never}
	d := tx.describeCharge()
	d.Allowed, d.Reason, d.RetryAfter = true, ReasonNone, 0
	return d
}

// admitFixed is admit for a head that has a reservation. It reports false if that no longer
// stands, as after a block, a Reset or the addition of a window.
func (q *queue) admitFixed(w *waiter) (_ Decision, stands bool) {
	tx, r := &q.tx, &w.fixed
	hasWindow, isBlocked := tx.rules.windows != 0, blockEnd(tx.block) > max(r.turn, tx.now)
	if hasWindow || isBlocked || r.isForgotten(tx) {
		return Decision{}, false
	}
	if r.turn > tx.now {
		_, rule := tx.turn(w.n)
		return q.denial(rule, r.turn), true
	}
	d := q.departure(r.turn, q.loose)
	if d.Level = w.n; w.n > 0 { // the rest of the level may be the units of later turns
		d.UnixNano = r.turn
	}
	return d, true
}

// unfix cancels the waiters' reservations, the last first. The waiters keep their places.
func (q *queue) unfix() {
	for place := q.waiters.Back(); place != nil; place = place.Prev() {
		if w := waiterAt(place); w.fixed.OK() {
			q.addLoose(w.n)
			q.tx.open()
			w.fixed.giveBack(&q.tx, allRules)
			w.fixed = Reservation{}
		}
	}
}

// reserve is Reserve behind the waiters, whose turns it first fixes.
func (q *queue) reserve(l *Limiter, n int64, maxDelay time.Duration) Reservation {
	q.serve(nil)
	defer q.serve(nil)
	d := q.forecast(l, n)
	if !d.Allowed && (d.Reason != ReasonLimited || d.RetryAfter > maxDelay) {
		return Reservation{}
	}
	if n == 0 { // which needs no turn of its own
		return q.tx.reserve(l, 0, minTime, maxDelay)
	}
	last, next := int64(minTime), q.waiters.Front()
	for place := q.waiters.Back(); place != nil; place = place.Prev() {
		if w := waiterAt(place); w.fixed.OK() {
			last, next = w.fixed.turn, place.Next()
			break
		}
	}
	for next != nil {
		w := waiterAt(next)
		if next = next.Next(); w.holds { // it cannot promise to leave at any one time
			q.fail(w, nil)
			continue
		}
		if w.fixed = (Reservation{l: w.l, turn: last}); w.n > 0 {
			w.fixed = q.tx.reserve(w.l, w.n, last, Never)
		}
		if !w.fixed.OK() {
			return Reservation{}
		}
		last = w.fixed.turn
		q.addLoose(-w.n)
	}
	return q.tx.reserve(l, n, last, maxDelay)
}

// forecast returns, as RetryAfter, the least time that a new waiter for n units must wait.
// It leaves the transaction open.
func (q *queue) forecast(l *Limiter, n int64) Decision {
	tx := q.open(l, n)
	d := tx.evaluate(n, allRules)
	if d.Reason == ReasonImpossible {
		return d
	}
	// No waiter ahead of this one leaves until a block ends.
	stall := max(blockEnd(tx.block), tx.now) - tx.now
	for i := range tx.meters {
		m := &tx.meters[i]
		if m.kind != kindBucket || n == 0 {
			continue
		}
		turn := q.turnBehind(m, tx.cells[i].state(), q.loose, n)
		if paced := q.turnBehind(m, state{}, q.units, n); paced > tx.now && stall > 0 {
			turn = max(turn, paced+min(stall, maxTime-paced))
		}
		if turn > tx.now && until(turn, tx.now, tx.lag) > d.RetryAfter {
			d = q.denial(i, turn)
		}
	}
	if d.Allowed && d.Concurrent && q.waiters.Len() > 0 && keepsOrder(tx.meters) {
		d = q.denial(0, tx.now+int64(retryHint)) // the free units are for those ahead
	}
	if !d.Allowed && tx.at >= 0 {
		tx.a.MarkRefused(tx.at)
	}
	return d
}

// turnBehind returns the Unix time at which a bucket in state s would let out n units, if
// others were to leave first.
func (q *queue) turnBehind(m *meter, s state, others, n int64) int64 {
	return m.base + m.turn(m.plus(m.asOf(s, q.tx.t), q.tx.t, others), n)
}

// checkRoom returns d, which forecast has just given for n units, or ErrQueueFull and a
// denial if their caller may not join the queue.
func (q *queue) checkRoom(n int64, d Decision) (Decision, error) {
	tx := &q.tx
	for i := range tx.meters {
		m := &tx.meters[i]
		if m.kind != kindBucket || m.refillsAtOnce() || n == 0 || d.Reason == ReasonImpossible || q.units == 0 {
			continue
		}
		if m.rule.Algorithm == AlgorithmLeakyBucket && q.units+n > m.capacity {
			return q.denial(i, q.shrinksTo(m.capacity-n)), ErrQueueFull
		}
		if m.bucket.cost(q.units+n) == m.bucket.ceiling {
			return q.denial(i, q.shrinksTo(q.units-1)), ErrQueueFull
		}
	}
	return d, nil
}

// shrinksTo returns the earliest Unix time at which the queue can be down to target
// units, which must be fewer than it has now.
func (q *queue) shrinksTo(target int64) int64 {
	tx, last, left, ahead := &q.tx, q.head(), q.units, int64(0)
	for left -= last.n; left > target; left -= last.n {
		if !last.fixed.OK() {
			ahead += last.n
		}
		last = waiterAt(last.place.Next())
	}
	turn := q.head().until
	if q.head().ready { // it leaves when its other claims let it, which is not known
		turn, ahead = tx.now+1, max(ahead, 1)
	}
	if last.fixed.OK() {
		return max(turn, last.fixed.turn)
	}
	for i := range tx.meters {
		if m := &tx.meters[i]; m.kind == kindBucket && (last != q.head() || last.ready) {
			turn = max(turn, q.turnBehind(m, tx.cells[i].state(), ahead, min(last.n, m.capacity)))
		}
	}
	return turn
}

// The rest finds a key's queue.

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
