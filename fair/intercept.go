package fair

import (
	"context"
	"math"
	"strings"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/callctx"
	"github.com/weir/weir/internal/replay"
)

// intercept is l's [weir.Interceptor].
func (l *Limiter) intercept(ctx context.Context, c *weir.Call) {
	switch c.Op {
	case weir.OpWait:
		if !c.Shadow {
			c.Backend = inLine{l, l}
			c.Next(ctx)
			return
		}
		c.Op = weir.OpTake
		l.decide(ctx, c, false)
	case weir.OpTake, weir.OpPeek:
		l.decide(ctx, c, false)
	case weir.OpReserve:
		c.Reservation, c.Err = l.reserve(ctx, c)
	case weir.OpSettle, weir.OpRenew:
		l.correct(ctx, c)
	case weir.OpUsage:
		c.Usage = l.usage(c.Key)
	case weir.OpBlock:
		l.hasBlocks.Store(true)
		c.Err = l.keys.Block(c.Key, c.Duration)
	case weir.OpReset:
		l.keys.Reset(c.Key)
		l.recent.find(c.Key).forget()
		l.usageFell(c.Key)
	}
}

// reserve answers an OpReserve with a take that a waiter would not have to sleep for.
func (l *Limiter) reserve(ctx context.Context, c *weir.Call) (*weir.Reservation, error) {
	if l.scale.Load().concurrent || c.Duration < 0 {
		return nil, nil
	}
	d, err := l.TakeContext(callctx.Paced(ctx), c.Key, c.N)
	if err != nil || !d.Allowed {
		return nil, err
	}
	key, n := strings.Clone(c.Key), c.N
	return weir.NewReservation(0, func(ctx context.Context) error { return l.SettleContext(ctx, key, d, -n) }), nil
}

// correct hands a settlement or a renewal on to the ceiling, and does the same to the key's usage.
func (l *Limiter) correct(ctx context.Context, c *weir.Call) {
	s, key, n, taken := l.scale.Load(), c.Key, c.N, c.Decision
	c.Key = ceilingKey
	c.Next(ctx)
	c.Key = key
	if taken.Reason != weir.ReasonNone || replay.IsPreview(ctx) { // nothing was charged, or the call will come again
		return
	}
	place := weir.Decision{Allowed: true, Concurrent: true, UnixNano: taken.UnixNano - l.clock.lead.Load(), Spread: taken.Spread}
	switch now := l.clock.now(); {
	case c.Op == weir.OpRenew:
		if s.concurrent && c.Decision.UnixNano != taken.UnixNano {
			l.keys.Settle(key, place, n)
			l.keys.Settle(key, place, -n)
		}
	case s.concurrent:
		l.keys.Settle(key, place, n)
	case n > 0:
		l.recent.find(key).add(s.counted(n), s.tick(now))
	case now-taken.UnixNano < int64(s.memory):
		// A refund counts from now, like a charge. So a key that always estimates too much has the
		// usage of its real costs, however long its calls take.
		l.recent.find(key).add(s.counted(n), s.tick(now))
	}
	if n < 0 {
		l.usageFell(key)
	}
}

// usage returns, for each of the ceiling's rules, a Decision that has key's own usage.
func (l *Limiter) usage(key string) []weir.Decision {
	s, now := l.scale.Load(), l.clock.now()
	used := l.used(s, key, 1)
	if !s.concurrent {
		used = float64(l.recent.find(key).usage(s.tick(now)).long)
	}
	units := int64(min(math.Round(used), math.MaxInt64/2))
	block, isBlocked := l.blockOf(s, key, 1)
	usage := make([]weir.Decision, len(s.rules))
	for i, r := range s.rules {
		d := &usage[i]
		d.Allowed, d.RuleIndex, d.Rule, d.Concurrent, d.UnixNano = true, uint8(i), r.Name, s.concurrent, now
		d.Limit, d.Remaining, d.Debt = r.Capacity(), max(r.Capacity()-units, 0), max(units-r.Capacity(), 0)
		if units > 0 && !s.concurrent {
			d.ResetAfter = s.memory
		}
		if r.Limit == 0 {
			d.Allowed, d.Reason, d.RetryAfter = false, weir.ReasonImpossible, weir.Never
		} else if isBlocked {
			d.Allowed, d.Reason, d.RetryAfter = false, block.Reason, block.RetryAfter
		}
	}
	return usage
}
