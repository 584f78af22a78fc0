package redislimit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/callctx"
	"github.com/weir/weir/internal/replay"
)

// This file keeps the corrections that have failed, and sends them again under the same id. A
// take or renewal of concurrency units that has failed is not repeated but undone. What is kept
// for a key is sent in order, and before any other call on that key.

const (
	// maxKept bounds the outbox. Undoings get at most half, since in an outage most of them
	// are of takes that never arrived.
	maxKept = 1 << 16
	// keptFor is how long a request is kept, and how long the script remembers an id.
	keptFor = 24 * time.Hour
	// resendGap is the time between attempts while the server fails.
	resendGap = 250 * time.Millisecond
	resenders = 16
)

var errKeptTooLong = fmt.Errorf("redislimit: a correction was given up after a day, as %w", replay.ErrTooLate)

// An outbox holds the kept requests of a hub.
type outbox struct {
	size atomic.Int64

	mu     sync.Mutex // guards the rest, and the backlogs' lists
	byKey  map[string]*backlog
	timing bool // a timer is set, or its function is running
}

// A backlog is one key's kept requests, in order.
type backlog struct {
	sender chan struct{} // full while someone sends them; only that one changes a request
	list   []*kept
}

type kept struct {
	request
	since  time.Time
	isDone atomic.Bool // it has left the outbox, and err says how it ended
}

// isCorrection reports whether r must reach the server even if its caller is told of a failure.
func (r *request) isCorrection() bool { return r.op >= opCharge && r.op <= opReset || r.op == opUndo }

// holdsUnits reports whether r must not take effect if its caller is told of a failure.
func (r *request) holdsUnits() bool {
	return r.op == opRenew || r.op == opTake && r.n > 0 && r.rules.isConcurrency()
}

// isFinal reports whether a request that ended with err would end the same way again.
func isFinal(err error) bool {
	return err == nil || errors.Is(err, ErrLayout) || errors.Is(err, ErrClosed) || errors.Is(err, replay.ErrTooLate)
}

// deliver is exchange for requests that may need an id, or have to follow kept ones. Those are
// the business of each request's own hub, which need not be h.
func (h *hub) deliver(ctx context.Context, requests []request) error {
	corrects, isPlain := requests[0].isCorrection(), true
	for i := range requests {
		r := &requests[i]
		isPlain = isPlain && !r.isCorrection() && !r.holdsUnits() && r.from.outbox.size.Load() == 0
	}
	if isPlain {
		return h.exchange(ctx, requests)
	}
	// A correction whose time has run out already is kept like any other that is not answered.
	if err := ctx.Err(); err != nil && (!corrects || errors.Is(err, context.Canceled)) {
		return fmt.Errorf("redislimit: %w", err)
	}
	made := requests[0].from.Now().UnixNano()
	var err error
	for i := 0; i < len(requests) && err == nil; i++ {
		// A server that is out of memory can still answer what writes nothing.
		if err = requests[i].from.sendKept(ctx, requests[i].key); !corrects && errors.Is(err, errNoMemory) {
			err = nil
		}
	}
	if err == nil {
		err = h.sendWithIDs(ctx, requests, made)
	}
	for i := range requests {
		r := &requests[i]
		switch {
		case isFinal(cmp.Or(err, r.err)) || len(requests) > 1 && isServerError(err, "CROSSSLOT"): // the caller then splits them
			r.from.lanes.release(r)
		case r.isCorrection():
			r.kept = r.from.keep(r.late(made))
		case r.id.number != 0 && err != nil:
			r.kept = r.from.keep(r.undoing(made))
		default:
			r.from.lanes.release(r)
		}
	}
	return err
}

// sendWithIDs sends requests, with ids for those that need them, at the Unix time now. It notes
// that time in those that fail, since they may have arrived.
func (h *hub) sendWithIDs(ctx context.Context, requests []request, now int64) error {
	for i := range requests {
		if r := &requests[i]; r.isCorrection() || r.holdsUnits() {
			r.from.lanes.acquire(r)
		}
	}
	err := h.exchange(ctx, requests)
	for i := range requests {
		if r := &requests[i]; r.id.number != 0 && !isFinal(cmp.Or(err, r.err)) && !isServerError(err, "CROSSSLOT") {
			r.sent = cmp.Or(r.sent, micros(now))
		}
	}
	return err
}

// late returns r as it is to be sent again, given the Unix time at which it was made.
func (r request) late(made int64) request {
	if r.at != 0 {
		return r
	}
	return r.madeAt(&replay.Late{At: made, LevelsAt: made, Charges: []replay.Charge{{At: made, Units: r.n}}})
}

// undoing returns the request that takes back a take or a renewal, whenever that arrives.
func (r request) undoing(made int64) request {
	r.op, r.flags, r.details, r.at = opUndo, 0, "", micros(made)
	r.id.number++
	return r
}

// keep adds r to the outbox. It returns nil if there is no room.
func (h *hub) keep(r request) *kept {
	o := &h.outbox
	o.mu.Lock()
	defer o.mu.Unlock()
	if size := o.size.Load(); size >= maxKept || r.op == opUndo && size >= maxKept/2 {
		h.lanes.release(&r)
		return nil
	}
	if o.byKey == nil {
		o.byKey = map[string]*backlog{}
	}
	b := o.byKey[r.key]
	if b == nil {
		b = &backlog{sender: make(chan struct{}, 1)}
		o.byKey[r.key] = b
	}
	r.usage = nil
	k := &kept{request: r, since: time.Now()}
	b.list = append(b.list, k)
	if o.size.Add(1); !o.timing {
		o.timing = true
		time.AfterFunc(time.Millisecond, h.resend)
	}
	return k
}

// pending returns r's error, as a [replay.Pending] if r is a correction that has been kept.
func (r *request) pending(err error) error {
	if r.kept == nil || !r.isCorrection() {
		return err
	}
	return &replay.Pending{Err: err, Await: r.kept.await}
}

// await sends k if it is still kept, and returns how it has ended.
func (k *kept) await(ctx context.Context) error {
	if !k.isDone.Load() {
		if err := k.from.sendKept(ctx, k.key); !k.isDone.Load() {
			return &replay.Pending{Err: err, Await: k.await}
		}
	}
	return k.err
}

// sendKept returns nil once what was kept for a key has left the outbox.
func (h *hub) sendKept(ctx context.Context, key string) error {
	o := &h.outbox
	if o.size.Load() == 0 {
		return nil
	}
	o.mu.Lock()
	b := o.byKey[key]
	o.mu.Unlock()
	if b == nil {
		return nil
	}
	select {
	case b.sender <- struct{}{}:
		defer func() { <-b.sender }()
	case <-ctx.Done():
		return fmt.Errorf("redislimit: %w", ctx.Err())
	}
	for {
		o.mu.Lock()
		first := slices.Clone(b.list[:min(len(b.list), maxBatch)])
		o.mu.Unlock()
		if len(first) == 0 {
			return nil
		}
		if err := h.sendFirst(ctx, b, first); err != nil {
			return err
		}
	}
}

// sendFirst sends the first requests of a backlog, and removes those that are done with.
func (h *hub) sendFirst(ctx context.Context, b *backlog, first []*kept) (failure error) {
	requests := make([]request, len(first))
	for i, k := range first {
		requests[i] = k.request
		requests[i].err, requests[i].needsOld = nil, false
	}
	err := h.sendWithIDs(ctx, requests, requests[0].from.Now().UnixNano())
	done := 0
	for i, k := range first {
		k.id, k.sent, k.err = requests[i].id, requests[i].sent, cmp.Or(err, requests[i].err)
		if !isFinal(k.err) && time.Since(k.since) > keptFor {
			k.err = errKeptTooLong
		}
		if !isFinal(k.err) {
			failure = cmp.Or(failure, k.err)
			continue
		}
		h.lanes.release(&k.request)
		k.isDone.Store(true)
		done++
	}
	o := &h.outbox
	o.mu.Lock()
	defer o.mu.Unlock()
	if done == len(first) {
		clear(b.list[:done])
		b.list = b.list[done:]
	} else if done > 0 {
		b.list = slices.DeleteFunc(b.list, func(k *kept) bool { return k.isDone.Load() })
	}
	if len(b.list) == 0 {
		delete(o.byKey, requests[0].key)
	}
	if o.size.Add(int64(-done)) == 0 {
		o.byKey = nil
	}
	return failure
}

// sendAllKept sends what is kept for each key, until too many have failed or ctx ends.
func (h *hub) sendAllKept(ctx context.Context) {
	h.outbox.mu.Lock()
	keys := slices.Collect(maps.Keys(h.outbox.byKey))
	h.outbox.mu.Unlock()
	var senders errgroup.Group
	var failures atomic.Int64 // since the last success
	senders.SetLimit(resenders)
	for _, key := range keys {
		if failures.Load() >= resenders || ctx.Err() != nil {
			break
		}
		senders.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, callctx.Timeout)
			defer cancel()
			if h.sendKept(ctx, key) != nil {
				failures.Add(1)
			} else {
				failures.Store(0)
			}
			return nil
		})
	}
	_ = senders.Wait() // none returns an error
}

// resend runs on the outbox's timer.
func (h *hub) resend() {
	h.sendAllKept(context.Background())
	o := &h.outbox
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.timing = o.size.Load() > 0 && !h.dropped.Load(); o.timing {
		time.AfterFunc(resendGap, h.resend)
	}
}
