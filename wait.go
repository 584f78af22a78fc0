package weir

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// These are the reasons, besides its context, why a wait can fail. A [WaitError]
// wraps them.
var (
	// ErrImpossible means that the cost is negative or above a rule's capacity.
	ErrImpossible = errors.New("the cost can never fit")
	// ErrQueueFull means that a leaky bucket would have more than its capacity
	// queued, or that any bucket's queue is too long to count: 19 hours at the least.
	ErrQueueFull = errors.New("the queue is full")
)

// A WaitError says why a wait failed. Nothing was charged.
type WaitError struct {
	// Decision is the denial that the caller was waiting out.
	Decision Decision
	// Err is [ErrImpossible], [ErrQueueFull] or the context's error. It is
	// [context.DeadlineExceeded] as soon as the deadline cannot be met.
	Err error
}

func (e *WaitError) Error() string {
	rule := "the limit"
	if e.Decision.Rule != "" {
		rule = fmt.Sprintf("rule %q", e.Decision.Rule)
	}
	switch {
	case errors.Is(e.Err, ErrImpossible):
		return fmt.Sprintf("weir: waiting on %s: %v; use a cost from 0 to %d", rule, e.Err, e.Decision.Limit)
	case e.Decision.RetryAfter > 0:
		return fmt.Sprintf("weir: waiting on %s: %v; retry after %v", rule, e.Err, e.Decision.RetryAfter)
	}
	return fmt.Sprintf("weir: waiting on %s: %v", rule, e.Err)
}

// Unwrap returns e.Err.
func (e *WaitError) Unwrap() error { return e.Err }

func waitFailed(d Decision, err error) (Decision, error) {
	d.Allowed = false
	return d, &WaitError{Decision: d, Err: err}
}

// checkWaitable fails if the cost can never fit or the deadline is too soon. Only a
// block can show the latter under a concurrency rule.
func checkWaitable(ctx context.Context, d Decision) error {
	if d.Reason == ReasonImpossible {
		return ErrImpossible
	}
	if d.Concurrent && d.Reason != ReasonBlocked {
		return nil
	}
	if deadline, ok := ctx.Deadline(); ok && d.RetryAfter > time.Until(deadline) {
		return context.DeadlineExceeded
	}
	return nil
}

// Wait sleeps until n units can be charged to key, and charges them.
//
// A bucket serves its callers in order of arrival, and keeps their units from later
// calls. A token bucket releases them as soon as it can. A leaky bucket releases
// them evenly, with a gap of n intervals after a call of n units, and refuses a call
// that would queue more than its capacity; Take does not queue, and may use what
// capacity the waiters leave. Windows are tried again when they have room, and other
// calls may get there first. Waiters respect a block set meanwhile, and are still
// paced when it ends.
//
// A [Concurrency] rule serves its waiters in order of arrival as units are released,
// and lets them wait out their deadlines. Take may get to a released unit first.
//
// The error is a [*WaitError]. Wait fails at once if ctx is done, its deadline
// cannot be met or the cost can never fit. A wait that is cancelled gives its
// units back.
func (l *Limiter) Wait(ctx context.Context, key string, n int64) error {
	_, err := l.WaitContext(ctx, key, n)
	return err
}

// WaitContext is [Limiter.Wait] for a [Waiter]: it returns the Decision too,
// which [Limiter.Settle] needs.
func (l *Limiter) WaitContext(ctx context.Context, key string, n int64) (Decision, error) {
	if err := ctx.Err(); err != nil {
		return waitFailed(l.Peek(key, n), err)
	}
	tag := l.tag(key)
	// Try without queueing, unless a bucket has to pace this call or others have a
	// right to go first.
	if rs := l.arrayOf(tag).rules(); n <= 0 || rs.windows == 1<<len(rs.meters)-1 && !rs.concurrent || !rs.leaky && l.queues.find(tag) == nil {
		if d := l.Take(key, n); d.Allowed {
			return d, nil
		}
	}

	q := l.queues.lock(tag)
	defer q.unlock()
	if err := ctx.Err(); err != nil { // it may have ended while the lock was taken
		return waitFailed(l.Peek(key, n), err)
	}
	q.tx.plan = &l.plan
	d, err := q.forecast(ctx, n)
	if err != nil {
		return waitFailed(d, err)
	}
	w := q.add(n)
	alarm := q.tx.read.raw() + min(int64(d.RetryAfter), maxTime-q.tx.now)
	for {
		if q.head() == w {
			if d = q.serve(w); d.Allowed {
				return d, nil
			}
			alarm, err = q.tx.read.raw()+min(int64(d.RetryAfter), maxTime-q.tx.now), checkWaitable(ctx, d)
		}
		if err == nil {
			// A waiter that is not the head is woken when it becomes the head. It sets an
			// alarm all the same, so that a fake clock can count it as asleep, unless that
			// might advance the clock.
			if q.head() != w && l.clock.sleeper() != nil {
				alarm = never
			}
			q.unlocked(func() { l.clock.sleep(ctx, alarm, w.wake) })
			q.tx.plan, alarm, err = w.plan, never, ctx.Err()
		}
		if w.refused != nil {
			return w.refused.Decision, w.refused
		}
		if err != nil {
			q.abandon(w)
			return waitFailed(d, err)
		}
	}
}

// unlocked runs f with q's lock released.
func (q *queue) unlocked(f func()) {
	q.unlock()
	defer q.lock()
	f()
}

// forecast returns, as RetryAfter, the least time that a new waiter for n units must
// wait. It returns an error if the caller should not join the queue.
func (q *queue) forecast(ctx context.Context, n int64) (Decision, error) {
	tx := &q.tx
	tx.open()
	d := tx.evaluate(n, allRules)
	if d.Reason == ReasonImpossible {
		return d, ErrImpossible
	}
	// No waiter ahead of this one leaves until a block ends.
	stall := max(blockEnd(tx.block), tx.now) - tx.now
	for i := range tx.meters {
		m := &tx.meters[i]
		if m.kind != kindBucket || n == 0 {
			continue
		}
		g := &m.bucket
		level, now := q.level(i), g.ticks(tx.t)
		otherRate := !q.held && tx.cells[i].rate != nil // see waitsOutOtherRate
		if ceiling := g.maxLevel() - g.cost(n); level > ceiling && !otherRate {
			return tx.denial(i, m.base+g.when(now+level-ceiling)), ErrQueueFull
		}
		if m.rule.Algorithm == AlgorithmLeakyBucket && q.units+n > m.capacity {
			// Waiters that are due but have yet to wake do not count against the capacity.
			if room := q.shrinksTo(m.capacity - n); room > tx.now || !q.held || q.head().turn > tx.now && q.head().turn != never {
				return tx.denial(i, max(room, tx.now+1)), ErrQueueFull
			}
		}
		if otherRate {
			continue
		}
		turn := turnOf(m, now+level+g.cost(n), n, 0)
		if paced := turnOf(m, now+g.cost(q.units+n), n, 0); paced > tx.now && stall > 0 {
			turn = max(turn, paced+min(stall, maxTime-paced))
		}
		if level > 0 && turn > tx.now && until(turn, tx.now, tx.lag) > d.RetryAfter {
			d = tx.denial(i, turn)
		}
	}
	if d.Allowed && d.Concurrent && q.waiters.Len() > 0 {
		d = tx.denial(0, tx.now+int64(retryHint)) // the free units are for those ahead
	}
	if d.Allowed {
		return d, nil
	}
	if tx.at >= 0 {
		tx.a.MarkRefused(tx.at)
	}
	return d, checkWaitable(ctx, d)
}

// denial returns a denial by rule i that lasts at least until a Unix time.
func (tx *keyTxn) denial(i int, end int64) Decision {
	d := tx.evaluate(0, 1<<i)
	if d.Allowed {
		d.Allowed, d.Reason = false, ReasonLimited
	}
	d.RetryAfter = max(d.RetryAfter, until(end, tx.now, tx.lag))
	return d
}

// serve admits the head and removes it from the queue, or returns a denial that says
// when to try again.
func (q *queue) serve(head *waiter) Decision {
	for tx := &q.tx; ; {
		tx.open()
		if d := tx.evaluate(head.n, allRules); d.Allowed && head.n == 0 {
			q.remove(head)
			return d
		} else if d.Reason == ReasonImpossible || d.Reason == ReasonFull || !q.resume() {
			q.release()
			if d.Allowed || d.Reason == ReasonLimited && !q.waitsOutOtherRate() {
				continue // the key has changed since
			}
			return d
		}
		if head.turn > tx.now {
			return tx.denial(head.rule, head.turn)
		}
		var d Decision
		if windows := tx.a.rules().windows; windows != 0 && head.n > 0 {
			if d = tx.evaluate(head.n, windows); !d.Allowed {
				q.release()
				return d
			}
			if !tx.ensureSlot() || !tx.commit(head.n, windows) {
				continue
			}
		}
		charged := tx.now
		q.depart(head)
		d = tx.evaluate(0, allRules)
		d.Allowed, d.Reason, d.RetryAfter, d.UnixNano = true, ReasonNone, 0, charged
		return d
	}
}

// maxQueueSets is the most queueSets in a limiter. Shard i uses set i modulo their
// number.
const maxQueueSets = 64

// queues finds each key's queue of waiters.
type queues struct {
	tb *table
	// sets is nil until the first wait or change of rules, and then never changes. They are a
	// power of two in number, and no more than the shards.
	sets atomic.Pointer[[]queueSet]
}

// existing returns the sets, or none if they are not made yet.
func (qs *queues) existing() []queueSet {
	if sets := qs.sets.Load(); sets != nil {
		return *sets
	}
	return nil
}

// setOf returns the set of a shard, and first makes the sets if there are none.
func (qs *queues) setOf(shard int) *queueSet {
	if qs.sets.Load() == nil {
		sets := make([]queueSet, min(len(qs.tb.shards), maxQueueSets))
		qs.sets.CompareAndSwap(nil, &sets)
	}
	sets := qs.existing()
	return &sets[shard&(len(sets)-1)]
}

// A queueSet holds the queues of the keys in some shards. Finding a queue takes no
// lock, so refunds stay lock-free. Wait, Block and Reset lock only their key's
// queue, and SetRules locks a whole set while it rebuilds one of its shards.
type queueSet struct {
	// rules is held for reading with every queue's lock, and for writing while a
	// shard changes its rules.
	rules sync.RWMutex
	byTag sync.Map // of *queue
	// count rises before a queue is stored and falls after it is deleted. While it is
	// 0, find skips the map, because a sync.Map takes a lock on first use.
	count atomic.Int32
}

// find returns a key's queue, unlocked, or nil.
func (qs *queues) find(tag uint64) *queue {
	if qs.sets.Load() == nil {
		return nil
	}
	set := qs.setOf(int(tag >> shardShift))
	if set.count.Load() == 0 {
		return nil
	}
	found, _ := set.byTag.Load(tag)
	q, _ := found.(*queue)
	return q
}

// lock returns a key's queue, locked, and makes one if there is none.
func (qs *queues) lock(tag uint64) *queue {
	set := qs.setOf(int(tag >> shardShift))
	for {
		q := qs.find(tag)
		if q == nil {
			q = &queue{set: set, tx: keyTxn{tb: qs.tb, tag: tag, precise: true}, since: minTime}
			q.lock()
			set.byTag.Load(tag) // initializes the map before count lets a refund reach it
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

// tidy runs before a queue is unlocked, and drops the queue if it is empty.
func (q *queue) tidy() {
	q.tx.a = nil // or a long sleep would keep a replaced array alive
	if q.waiters.Len() == 0 && !q.dropped {
		q.dropped = true
		q.set.byTag.Delete(q.tx.tag)
		q.set.count.Add(-1)
	}
}

// heldUnits returns how many units are charged in advance for a key's waiters.
func (qs *queues) heldUnits(tag uint64) int64 {
	if q := qs.find(tag); q != nil {
		return q.heldUnits.Load()
	}
	return 0
}

// refunded tells a key's waiters that their turns may now come sooner.
func (qs *queues) refunded(tag uint64) {
	if q := qs.find(tag); q != nil {
		q.notifyHead()
	}
}

// notifyAll wakes the head of every queue, to look at new numbers or edges.
func (qs *queues) notifyAll() {
	sets := qs.existing()
	for i := range sets {
		if set := &sets[i]; set.count.Load() > 0 {
			for _, found := range set.byTag.Range {
				q, _ := found.(*queue)
				q.notifyHead()
			}
		}
	}
}

// interrupt runs change, which alters a key's state other than by charging, with no
// units held for the key's waiters. The units are held again before it returns, so
// that no later call gets ahead of them.
func (qs *queues) interrupt(tag uint64, change func()) {
	idle := qs.find(tag) == nil
	if idle {
		if change(); qs.find(tag) == nil {
			return
		}
		// A waiter has arrived meanwhile, and may have seen the old state.
	}
	q := qs.lock(tag)
	defer q.unlock()
	q.release()
	defer q.restart()
	if !idle {
		change()
	}
}

// interruptShard is interrupt for every key of a shard, around a change of rules. It
// fails the waiters whose cost no longer fits.
func (qs *queues) interruptShard(number int, change func()) {
	set := qs.setOf(number)
	set.rules.Lock()
	defer set.rules.Unlock()
	var queues []*queue
	if set.count.Load() > 0 {
		for _, found := range set.byTag.Range {
			if q, _ := found.(*queue); qs.tb.shard(q.tx.tag).number == number {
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
