package weir

import (
	"container/list"
	"context"
	"sync"
	"sync/atomic"
)

// A queue is one key's waiters, in order of arrival.
//
// A waiter is charged as it leaves, like any other call, so waiting cannot pass a limit and
// giving up needs no refund. Only the first, the head, has a turn: the time at which the key's
// state lets it out. Those behind it advance if it gives up. To keep their places, other
// callers count the queue's units as in use in the key's buckets; see keyTxn.counted.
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
	// ahead and due are the key's backlog. Ahead is loose while the queue is counted, and
	// is otherwise 0. It falls only after a waiter has been charged.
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
