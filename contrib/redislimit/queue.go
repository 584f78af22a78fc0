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
	// maxSenders lets the server run one batch while the next is gathered.
	maxSenders = 2
	// maxBatch bounds how long one script call holds the server.
	maxBatch = 64
	// minBatchTimeout keeps a short deadline from costing a sound connection, which
	// clients close when a command times out.
	minBatchTimeout = time.Second
)

// A call is a request on its way. The sender owns it until it signals done.
type call struct {
	request
	deadline  time.Time // zero if none
	abandoned atomic.Bool
	done      chan struct{}

	decision weir.Decision
	err      error
}

// A queue gathers concurrent calls into batches. Nothing waits for a batch to
// fill: calls queue only while every sender is busy. Callers never do the I/O,
// so their contexts hold whatever the client does. An idle queue has no goroutine.
type queue struct {
	send      func(context.Context, []*call) error
	unbatched atomic.Bool // keys may be on different servers, so every call goes alone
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
		// While the server stalls, the queue grows only with callers that still wait.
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

// next fills a batch. If there is nothing to send, the sender must stop.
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
		// A sharded service behind one address. It has run nothing.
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

// batchContext returns a context that lasts as long as any caller may wait.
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
