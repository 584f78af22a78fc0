package redislimit

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"reflect"
	"sync"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/replay"
)

// This file makes a Limiter a weir.Store, which does the calls of one request together.

// Shares reports whether b is a Limiter on the same client and clock, and both are open.
// [weir.TakeAll], tickets and the like then reach both in one script call.
func (l *Limiter) Shares(b weir.Backend) bool {
	o, ok := b.(*Limiter)
	return ok && o != nil && l.isOpen() && o.isOpen() && (o.hub == l.hub ||
		o.conn.client == l.conn.client && o.conn.client != 0 && sameClock(l.clock, o.clock) && o.singly == l.singly)
}

// sameClock compares only pointers, since comparing other values may panic.
func sameClock(a, b weir.Clock) bool {
	return (a == nil || addressOf(reflect.ValueOf(a)) != 0) && a == b
}

func (l *Limiter) isOpen() bool { return !l.closed.Load() && !l.dropped.Load() }

// Do is for package weir, as [weir.Store] describes. It makes one script call if the keys can
// be on one server. Otherwise it makes one for each key, and gives takes back unless all pass.
func (l *Limiter) Do(ctx context.Context, calls []*weir.Call) error {
	if len(calls) > maxBatch {
		return fmt.Errorf("redislimit: %d calls; give at most %d", len(calls), maxBatch)
	}
	var one [1]request
	requests := one[:min(len(calls), 1)]
	if len(calls) > 1 {
		requests = make([]request, len(calls))
	}
	for i, c := range calls {
		switch o, _ := c.Backend.(*Limiter); {
		case !l.isOpen() || o != nil && !o.isOpen():
			return ErrClosed
		case !l.Shares(c.Backend) || c.Op != calls[0].Op:
			return fmt.Errorf("redislimit: calls[%d] has another client or operation than the rest; give it a Do of its own", i)
		default:
			requests[i].init(o, c.Key, opTake, c.N)
		}
	}
	if len(calls) == 0 {
		return nil
	}
	switch op := calls[0].Op; op {
	case weir.OpTake, weir.OpPeek:
		return l.decide(ctx, calls, requests)
	case weir.OpSettle, weir.OpRenew:
		return l.correct(ctx, calls, requests)
	default:
		return fmt.Errorf("redislimit: Do cannot %v; use the method of that name", op)
	}
}

// decide answers calls that take or peek. It is given a plain take for each.
func (l *Limiter) decide(ctx context.Context, calls []*weir.Call, requests []request) error {
	charge := calls[0].Op == weir.OpTake
	var behindWaiters [maxBatch]bool
	for i, c := range calls {
		r := &requests[i]
		r.leave, r.isRevocable = max(c.Leave, 0), c.Fallback != nil
		r.wantUsage(c)
		r.follow(requests[:i])
		if c.Paced && r.n > 0 {
			if r.rules.leaky {
				r.flags |= paced
			}
			behindWaiters[i] = r.rules.hasLine() && r.from.lines.has(r.key)
		}
		charge = charge && r.rules.canHold(r.needed()) && !behindWaiters[i]
	}
	for i := range requests {
		if !charge {
			requests[i].op = opPeek
		}
	}
	err := l.together(ctx, requests)
	if err != nil || anyOf(requests, func(r *request) bool { return !r.decision.Allowed }) {
		l.undo(ctx, requests)
	}
	if err != nil {
		return err
	}
	for i, c := range calls {
		d := requests[i].decision
		if d.Allowed && behindWaiters[i] {
			d.Allowed, d.Reason, d.RetryAfter = false, weir.ReasonLimited, duration(retryHint)
		}
		c.Decision, c.Usage = d, requests[i].usage
	}
	return nil
}

// wantUsage makes room in r for what c's WantUsage asks.
func (r *request) wantUsage(c *weir.Call) {
	if c.WantUsage {
		r.usage = make([]weir.Decision, len(r.rules.meters))
	}
}

// follow makes a take need room for the earlier ones of its call that count in the same record.
func (r *request) follow(earlier []request) {
	for i := range earlier {
		if e := &earlier[i]; e.key == r.key {
			if r.flags |= repeated; r.n > 0 && e.n > 0 && r.rules.sharesUsage(e.rules) {
				r.leave += min(e.n, math.MaxInt64-r.leave)
			}
		}
	}
}

// correct does calls that settle or renew. It is given a plain take for each.
func (l *Limiter) correct(ctx context.Context, calls []*weir.Call, takes []request) error {
	requests, sent := takes[:0], make([]*weir.Call, 0, len(calls))
	for i, c := range calls {
		switch r := takes[i]; {
		case !c.Decision.Allowed || c.N == 0:
		case c.Op == weir.OpSettle:
			requests, sent = append(requests, r.settling(c.Decision).madeAt(replay.From(ctx))), append(sent, c)
		case c.N > 0 && r.rules.isConcurrency():
			requests, sent = append(requests, r.about(opRenew, min(c.N, maxOperand), c.Decision)), append(sent, c)
		}
	}
	if len(requests) == 0 {
		return nil
	}
	for i, c := range sent {
		requests[i].wantUsage(c)
	}
	err := l.together(ctx, requests)
	// Each call has its own result, since its key may be on a server of its own.
	for i, c := range sent {
		r := &requests[i]
		if r.time == 0 || r.err != nil || r.kept != nil {
			c.Err = r.pending(cmp.Or(r.err, err))
		} else if c.Usage = r.usage; r.op == opRenew {
			c.Decision.UnixNano, c.Decision.Spread = r.time*1000, 0
		}
	}
	return err
}

// together sends requests in one script call if their keys can be on one server, and otherwise
// side by side.
func (l *Limiter) together(ctx context.Context, requests []request) error {
	if len(requests) == 1 || !l.queue.unbatched.Load() || !l.singly && shareHashTag(requests) {
		if err := l.doAll(ctx, requests); !isServerError(err, "CROSSSLOT") {
			return err
		}
	}
	return l.apart(ctx, requests)
}

// apart sends the requests on each key as a call of their own, all at once, and returns the
// first error.
func (h *hub) apart(ctx context.Context, requests []request) (err error) {
	byKey := map[string][]request{}
	for _, r := range requests {
		byKey[r.key] = append(byKey[r.key], r)
	}
	var wg sync.WaitGroup
	for _, own := range byKey {
		wg.Go(func() {
			failure := h.deliver(ctx, own)
			for i := range own {
				own[i].err = cmp.Or(failure, own[i].err)
			}
		})
	}
	wg.Wait()
	for i := range requests {
		own := byKey[requests[i].key]
		requests[i], byKey[own[0].key] = own[0], own[1:]
		err = cmp.Or(err, requests[i].err)
	}
	return err
}

// shareHashTag reports whether a Cluster is sure to keep the requests' keys together.
func shareHashTag(requests []request) bool {
	for _, r := range requests {
		if hashed(r.key) != hashed(requests[0].key) {
			return false
		}
	}
	return true
}

// addressOf returns what tells a client from others, or 0 if it is not a pointer.
func addressOf(client reflect.Value) uintptr {
	if client.Kind() != reflect.Pointer {
		return 0
	}
	return client.Pointer()
}
