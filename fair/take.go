package fair

import (
	"context"
	"errors"

	"github.com/weir/weir"
)

// This file decides takes and peeks. Each becomes one on the ceiling's key, with a Leave.

// ceilingKey is the key that all draw on.
const ceilingKey = ""

// A standing is where a call stood when it went to the ceiling.
type standing struct {
	used  float64 // by its key
	leave int64
}

// decide answers an OpTake or OpPeek. Unless it is that of the first waiter, it leaves what that needs.
func (l *Limiter) decide(ctx context.Context, c *weir.Call, isFirst bool) (st standing) {
	s, key, n, ownLeave := l.scale.Load(), c.Key, c.N, c.Leave
	if block, ok := l.blockOf(s, key, n); ok {
		c.Decision = block
		return st
	}
	var place weir.Decision
	if n > 0 && n <= s.capacity {
		if s.concurrent && c.Op == weir.OpTake {
			// The units count from now, or calls that arrive together would each find none out.
			place = l.keys.Take(key, n)
			defer func() {
				if !isCharged(c) {
					l.keys.Settle(key, place, -n)
				}
			}()
			st.used = float64(max(place.Limit-place.Remaining-n, 0))
		} else {
			st.used = l.used(s, key, n)
		}
		rank := st.used * l.perWeight
		if st.leave = s.leave(rank, n); !isFirst {
			st.leave = max(st.leave, l.line.hold.Load().against(key, rank))
		}
	}

	c.Key, c.Leave = ceilingKey, max(ownLeave, st.leave)
	c.Next(ctx)
	c.Key = key

	d, refusal := &c.Decision, waitErrorIn(c.Err)
	if refusal != nil {
		d = &refusal.Decision
	} else if c.Err != nil || c.Skipped {
		return st
	}
	now := l.follow(s, d)
	switch {
	case isCharged(c) && !s.concurrent:
		l.recent.find(key).add(n, now)
	case d.Reason == weir.ReasonImpossible && c.N > 0 && c.N <= l.scale.Load().capacity-ownLeave:
		// N is now that of all the request's claims on the ceiling. Only what they had to leave has made
		// it impossible, and that will fall.
		d.Reason, d.RetryAfter = weir.ReasonLimited, s.timeToGain(s.capacity, s.poll())
		c.Decision, c.Err, c.Retry = *d, nil, refusal != nil
		d = &c.Decision
	case !d.Allowed && d.Reason == weir.ReasonLimited && !c.Paced:
		d.RetryAfter += s.patience(st.used, n, st.leave)
	}
	if s.conceal(d, n); refusal != nil {
		c.Decision = *d
	}
	c.Queues = s.isPassing(d)
	return st
}

// isCharged reports whether the ceiling has been charged for c. A monitor of the ceiling that is in
// shadow mode allows calls that have not.
func isCharged(c *weir.Call) bool { return c.Passed && c.Decision.Reason == weir.ReasonNone }

// isPassing reports whether d is a denial that will end as units come back, so that a place in
// line is worth having.
func (s *scale) isPassing(d *weir.Decision) bool {
	return !d.Allowed && d.Reason == weir.ReasonLimited && int(d.RuleIndex) < len(s.rules) && isSteady(s.rules[d.RuleIndex])
}

// used returns key's usage, for a call of n units.
func (f *family) used(s *scale, key string, n int64) float64 {
	if s.concurrent {
		d := f.keys.Peek(key, 1)
		return float64(d.Limit - d.Remaining)
	}
	return f.recent.find(key).usage(s.tick(f.clock.now())).estimate(n)
}

// blockOf returns the denial of a call of n units, if key is blocked and the call is possible.
func (f *family) blockOf(s *scale, key string, n int64) (d weir.Decision, isBlocked bool) {
	if !f.hasBlocks.Load() || n < 0 || n > s.capacity || s.capacity == 0 {
		return d, false
	}
	if d = f.keys.Peek(key, 1); d.Reason != weir.ReasonBlocked {
		return d, false
	}
	d.RuleIndex, d.Rule, d.Concurrent = s.smallest, s.rules[s.smallest].Name, s.concurrent
	d.Limit, d.Remaining, d.ResetAfter = s.capacity, 0, d.RetryAfter
	return d, true
}

// waitErrorIn returns the WaitError that err is or wraps, or nil.
func waitErrorIn(err error) *weir.WaitError {
	if err == nil {
		return nil
	}
	var refusal *weir.WaitError
	errors.As(err, &refusal)
	return refusal
}
