package apitest

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

// An observed is a Wrapper that lists what its observer and its interceptor see.
type observed struct {
	*weir.Wrapper
	seen []string
}

func newObserved(inner weir.Backend) *observed {
	o := new(observed)
	o.Wrapper = weir.Wrap(inner, func(ctx context.Context, c *weir.Call) {
		o.seen = append(o.seen, c.Op.String())
		c.Next(ctx)
	})
	o.Adopt(o)
	o.Observe(o)
	return o
}

func (o *observed) Passed(rule string, index uint8) {
	o.seen = append(o.seen, fmt.Sprint("Passed ", rule, " ", index))
}

func (o *observed) Refunded() { o.seen = append(o.seen, "Refunded") }

// An observedRig has an observed limiter and a plain one. Key "k" has two units in each.
type observedRig struct {
	*testing.T
	*observed
	inner, plain *weir.Limiter
	taken        weir.Decision // of those in the observed one
}

func newObservedRig(t *testing.T) *observedRig {
	fast := testrig.Path(testrig.NewFast)
	r := &observedRig{T: t, plain: fast.Rules(t, weir.TokenBucket(1, time.Hour, 5)).Limiter}
	r.inner = fast.Rules(t, weir.TokenBucket(1, time.Hour, 20).Named("loose"), weir.FixedWindow(10, time.Hour).Named("tight")).Limiter
	r.observed, r.taken = newObserved(r.inner), r.inner.Take("k", 2)
	r.plain.Take("k", 2)
	return r
}

// acquire claims units of the observed limiter and of the plain one.
func (r *observedRig) acquire(own, other int64) *weir.Ticket {
	ticket, err := weir.Acquire(r.Context(), weir.Claim{Backend: r.observed, Key: "k", N: own}, weir.Claim{Backend: r.plain, Key: "k", N: other})
	require.NoError(r, err)
	return ticket
}

func (r *observedRig) settle(taken weir.Decision, delta int64) {
	require.NoError(r, r.SettleContext(r.Context(), "k", taken, delta))
}

func TestEachCallIsSeenByTheObserverOrTheInterceptor(t *testing.T) {
	const passed = "Passed tight 1"
	type seen = []string
	for name, c := range map[string]struct {
		call  func(r *observedRig)
		want  seen
		units int64
	}{
		"pass":            {func(r *observedRig) { r.acquire(3, 1) }, seen{passed}, 5},
		"denial":          {func(r *observedRig) { r.acquire(9, 1) }, seen{"take"}, 2},
		"other's denial":  {func(r *observedRig) { r.acquire(3, 4) }, seen{"take"}, 2},
		"lone take":       {func(r *observedRig) { _, _ = r.TakeContext(r.Context(), "k", 3) }, seen{"take"}, 5},
		"peek":            {func(r *observedRig) { _, _ = r.PeekContext(r.Context(), "k", 3) }, seen{"peek"}, 2},
		"refund":          {func(r *observedRig) { r.settle(r.taken, -1) }, seen{"Refunded"}, 1},
		"further charge":  {func(r *observedRig) { r.settle(r.taken, 4) }, nil, 6},
		"no correction":   {func(r *observedRig) { r.settle(r.taken, 0) }, nil, 2},
		"denial settled":  {func(r *observedRig) { r.taken.Allowed = false; r.settle(r.taken, -1) }, nil, 2},
		"shadowed refund": {func(r *observedRig) { r.taken.Reason = weir.ReasonLimited; r.settle(r.taken, -1) }, seen{"settle"}, 1},
		"refund with no limit": {
			func(r *observedRig) { r.taken.Limit = 0; r.settle(r.taken, -1) }, seen{"settle"}, 1,
		},
		"ticket settled twice": {func(r *observedRig) {
			ticket := r.acquire(3, 1)
			require.NoError(r, ticket.Settle(0, 1))
			require.NoError(r, ticket.Settle(0, 0))
		}, seen{passed, "Refunded"}, 3},
		"ticket cancelled": { // several corrections make a request
			func(r *observedRig) { require.NoError(r, r.acquire(3, 1).Cancel()) }, seen{passed, "settle"}, 2,
		},
		"denied ticket cancelled": {func(r *observedRig) { require.NoError(r, r.acquire(9, 1).Cancel()) }, seen{"take"}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			r := newObservedRig(t)
			c.call(r)
			require.Equal(t, c.want, r.seen)
			testrig.RequireCharged(t, r.inner, "k", c.units)
		})
	}
}

func TestObserverOfAnotherWrapperIsNeverUsed(t *testing.T) {
	r := newObservedRig(t)
	inner := r.observed
	r.observed = newObserved(inner)
	require.NoError(t, r.acquire(3, 1).Settle(0, 1))
	require.Equal(t, []string{"take", "settle"}, r.seen)
	require.Equal(t, []string{"take", "settle"}, inner.seen)
}

func TestReleaseOfATicketIsARefundToTheObserver(t *testing.T) {
	r := newObservedRig(t)
	streams := testrig.Path(testrig.NewFast).Rules(t, weir.Concurrency(5, time.Hour).Named("streams")).Limiter
	streams.Allow("k")
	r.observed = newObserved(streams)
	ticket := r.acquire(2, 1)
	require.NoError(t, ticket.Release())
	require.NoError(t, ticket.Release())
	require.Equal(t, []string{"Passed streams 0", "Refunded"}, r.seen)
	testrig.RequireCharged(t, streams, "k", 1)
}
