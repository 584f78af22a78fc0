package redislimit

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/callctx"
)

const (
	// usualSenders is how many batches are in flight to a nearby server. With two, the
	// server can run one while the next is being gathered.
	usualSenders = 2
	// A further batch is sent if it is full, or if calls wait and none has left for
	// patience. That keeps a distant server at one round trip a call.
	patience = 2 * time.Millisecond
	// maxSenders bounds the batches in flight to a server that has stalled.
	maxSenders = 64
	// maxBatch bounds how long one script call holds the server.
	maxBatch = 64
	// maxBacklog replaces maxBatch while connections are being opened. The few that are
	// open must then carry every call.
	maxBacklog = 16 * maxBatch
	// minBatchTimeout is the shortest timeout that a batch is given. Clients
	// close a connection when a command times out, so without it one caller's
	// short deadline could close a healthy connection. It also lets the answers come
	// after a stall, so that takes which were given up on can be undone.
	minBatchTimeout = 5 * time.Second
)

// A call is requests that must be sent together, and their answers. The sender
// goroutine owns it until it signals done.
type call struct {
	requests []request
	one      [1]request // holds the usual lone request
	deadline time.Time  // zero if none
	state    atomic.Uint32
	done     chan struct{} // is sent one value by whoever ends the pending state, unless that is the caller
	timer    *time.Timer   // abandons the call; kept for the next
	err      error         // of the whole batch
}

// The states of a call. It leaves the first once.
const (
	pending = iota
	answered
	abandoned
)

func (c *call) isAbandoned() bool { return c.state.Load() == abandoned }

// A queue gathers concurrent calls into batches. It never waits for a batch to
// fill: calls queue up only behind another batch. Sender goroutines do all
// the I/O, so a caller returns when its context ends even if the Redis client
// ignores contexts. An idle queue runs no goroutine.
type queue struct {
	send      func(context.Context, []*call) error
	unwanted  func([]request) // is given the answers that came after their caller had left
	unbatched atomic.Bool     // send each call by itself, as keys may be on different servers
	pool      sync.Pool       // of finished calls
	conns     *connPool       // nil unless each batch in flight needs a connection of its own

	mu       sync.Mutex
	waiting  []*call
	senders  int  // running
	starting int  // senders that have yet to take their first batch
	inFlight int  // calls that senders have taken, and not finished
	batches  int  // taken so far
	timing   bool // a timer is set for patience
}

// do sends the requests in one script call, and fills in their answers.
func (q *queue) do(ctx context.Context, requests []request) error {
	deadline, _ := ctx.Deadline()
	ctx, timeout, isTimed := callctx.Split(ctx)
	if err := ctx.Err(); err != nil || isTimed && timeout <= 0 {
		return fmt.Errorf("redislimit: %w", cmp.Or(err, context.DeadlineExceeded))
	}
	c, ok := q.pool.Get().(*call)
	if !ok {
		c = &call{done: make(chan struct{}, 1)}
		c.requests = c.one[:0]
	}
	c.requests = append(c.requests[:0], requests...)
	c.deadline = deadline
	c.state.Store(pending)
	if isTimed {
		c.abandonAfter(timeout)
	}
	q.add(c)
	c.await(ctx)
	isReusable := !isTimed || c.timer.Stop()
	if c.isAbandoned() {
		return fmt.Errorf("redislimit: %w", cmp.Or(ctx.Err(), context.DeadlineExceeded))
	}
	copy(requests, c.requests)
	err := c.err
	if isReusable {
		q.pool.Put(c)
	}
	return err
}

func (c *call) abandonAfter(d time.Duration) {
	if c.timer != nil {
		c.timer.Reset(d)
		return
	}
	c.timer = time.AfterFunc(d, func() {
		if c.state.CompareAndSwap(pending, abandoned) {
			c.done <- struct{}{}
		}
	})
}

// await returns once c is no longer pending. It abandons c if ctx ends first.
func (c *call) await(ctx context.Context) {
	if cancelled := ctx.Done(); cancelled != nil {
		select {
		case <-c.done:
			return
		case <-cancelled:
			if c.state.CompareAndSwap(pending, abandoned) {
				return
			}
		}
	}
	<-c.done
}

func (q *queue) add(c *call) {
	if q.unbatched.Load() {
		go q.run([]*call{c})
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if n := len(q.waiting); n >= maxBatch && n == cap(q.waiting) {
		// Drop abandoned calls before growing, so that while the server is
		// stalled the queue's size follows the number of callers that are still
		// waiting.
		q.waiting = slices.DeleteFunc(q.waiting, (*call).isAbandoned)
		q.waiting = slices.Grow(q.waiting, len(q.waiting))
	}
	q.waiting = append(q.waiting, c)
	q.dispatch(false)
}

// dispatch starts a sender if the waiting calls need one, or else sets a timer to look
// again. The caller holds q.mu.
func (q *queue) dispatch(overdue bool) {
	needed := overdue || q.senders < usualSenders && q.isWorthABatch() || len(q.waiting) >= maxBatch*(q.starting+1)
	switch {
	case len(q.waiting) == 0 || q.senders == maxSenders:
	case needed && q.conns.hasRoom(q.senders, min(1+len(q.waiting)/maxBatch, maxSenders-q.senders), overdue):
		q.senders++
		q.starting++
		go q.drain()
	case !q.timing:
		q.timing = true
		batches := q.batches
		time.AfterFunc(patience, func() {
			q.mu.Lock()
			defer q.mu.Unlock()
			q.timing = false
			q.dispatch(q.batches == batches && q.starting == 0)
		})
	}
}

// isWorthABatch reports whether enough calls are waiting, beside those that are in flight. Each
// batch costs as much as several calls, so a few do not follow straight after many.
func (q *queue) isWorthABatch() bool { return len(q.waiting) >= min(q.inFlight, maxBatch/2) }

func (q *queue) drain() {
	var buf [maxBatch]*call
	for batch := q.next(buf[:0], 0); len(batch) > 0; batch = q.next(buf[:0], len(batch)) {
		if q.run(batch); len(batch) > 1 {
			// Callers that have just been answered often call again. If they get to run
			// first, they share a batch, where otherwise the first would go alone.
			runtime.Gosched()
		}
	}
}

// next moves waiting calls into batch, skipping abandoned ones, for a sender that has just
// finished so many. If the result is empty, the sender is no longer counted and must exit.
func (q *queue) next(batch []*call, finished int) []*call {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.inFlight -= finished; finished == 0 {
		q.starting--
	} else if !q.isWorthABatch() {
		q.senders--
		q.dispatch(false)
		return nil
	}
	taken, most := 0, maxBatch
	if q.conns.isOpening() {
		most = maxBacklog
	}
	for size := 0; taken < len(q.waiting) && size < most; taken++ {
		if c := q.waiting[taken]; !c.isAbandoned() {
			batch, size = append(batch, c), size+len(c.requests)
		}
	}
	clear(q.waiting[:taken])
	if taken == len(q.waiting) {
		q.waiting = q.waiting[:0]
	} else {
		q.waiting = q.waiting[taken:]
	}
	if len(batch) == 0 {
		q.senders--
		return nil
	}
	q.batches++
	q.inFlight += len(batch)
	q.dispatch(false)
	return batch
}

func (q *queue) run(batch []*call) {
	ctx, cancel := batchContext(batch)
	defer cancel()
	err := q.send(ctx, batch)
	if len(batch) > 1 && isServerError(err, "CROSSSLOT") {
		// The server is a sharded service behind one address, and has run none of
		// the batch. Resend these calls one by one, and stop batching.
		q.unbatched.Store(true)
		for _, c := range batch {
			q.add(c)
		}
		return
	}
	for _, c := range batch {
		if c.err = err; c.state.CompareAndSwap(pending, answered) {
			c.done <- struct{}{}
		} else if err == nil {
			q.unwanted(c.requests)
		}
	}
}

// batchContext returns a context that lasts until the latest deadline in the
// batch, and for at least minBatchTimeout. If any call has no deadline, neither
// does the context.
func batchContext(batch []*call) (context.Context, context.CancelFunc) {
	last := time.Now().Add(minBatchTimeout)
	for _, c := range batch {
		if c.deadline.IsZero() {
			return context.Background(), func() {}
		}
		if c.deadline.After(last) {
			last = c.deadline
		}
	}
	return context.WithDeadline(context.Background(), last)
}
