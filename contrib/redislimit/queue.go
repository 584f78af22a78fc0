package redislimit

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

const (
	// maxSenders is how many batches can be in flight. With two, the server can
	// run one while the next is being gathered.
	maxSenders = 2
	// maxBatch bounds how long one script call holds the server.
	maxBatch = 64
	// minBatchTimeout is the shortest timeout that a batch is given. Clients
	// close a connection when a command times out, so without it one caller's
	// short deadline could close a healthy connection.
	minBatchTimeout = time.Second
)

// A call is a queued request and its result. The sender goroutine owns it until
// it signals done.
type call struct {
	request
	deadline  time.Time // zero if none
	abandoned atomic.Bool
	done      chan struct{}

	decision weir.Decision
	err      error
}

// A queue gathers concurrent calls into batches. It never waits for a batch to
// fill: calls queue up only while every sender is busy. Sender goroutines do all
// the I/O, so a caller returns when its context ends even if the Redis client
// ignores contexts. An idle queue runs no goroutine.
type queue struct {
	send      func(context.Context, []*call) error
	unbatched atomic.Bool // send each call by itself, as keys may be on different servers
	pool      sync.Pool   // of finished calls

	mu      sync.Mutex
	waiting []*call
	senders int
}

func (q *queue) do(ctx context.Context, r request) (weir.Decision, error) {
	if err := ctx.Err(); err != nil {
		return weir.Decision{}, fmt.Errorf("redislimit: %w", err)
	}
	c, ok := q.pool.Get().(*call)
	if !ok {
		c = &call{done: make(chan struct{}, 1)}
	}
	c.request, c.decision, c.err = r, weir.Decision{}, nil
	c.deadline, _ = ctx.Deadline()
	q.add(c)
	if cancelled := ctx.Done(); cancelled == nil {
		<-c.done
	} else {
		select {
		case <-c.done:
		case <-cancelled:
			c.abandoned.Store(true)
			return weir.Decision{}, fmt.Errorf("redislimit: %w", ctx.Err())
		}
	}
	d, err := c.decision, c.err
	q.pool.Put(c)
	return d, err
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
		q.waiting = slices.DeleteFunc(q.waiting, func(c *call) bool { return c.abandoned.Load() })
		q.waiting = slices.Grow(q.waiting, len(q.waiting))
	}
	q.waiting = append(q.waiting, c)
	if q.senders < maxSenders {
		q.senders++
		go q.drain()
	}
}

func (q *queue) drain() {
	var buf [maxBatch]*call
	for batch := q.next(buf[:0]); len(batch) > 0; batch = q.next(buf[:0]) {
		q.run(batch)
	}
}

// next moves waiting calls into batch, skipping abandoned ones. If the result is
// empty, the calling sender is no longer counted and must exit.
func (q *queue) next(batch []*call) []*call {
	q.mu.Lock()
	defer q.mu.Unlock()
	taken := 0
	for ; taken < len(q.waiting) && len(batch) < maxBatch; taken++ {
		if c := q.waiting[taken]; !c.abandoned.Load() {
			batch = append(batch, c)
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
	}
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
		if err != nil {
			c.decision, c.err = weir.Decision{}, err
		}
		c.done <- struct{}{}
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
