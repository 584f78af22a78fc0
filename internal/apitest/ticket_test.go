package apitest

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

func acquire(t *testing.T, claims ...weir.Claim) *weir.Ticket {
	t.Helper()
	ticket, err := weir.Acquire(t.Context(), claims...)
	require.NoError(t, err)
	return ticket
}

func TestTicketSettlesOnceAndOutlivesItsContext(t *testing.T) {
	forEachReach(t, func(t *testing.T, reach func(*weir.Limiter) weir.Backend) {
		tokens, calls, places := claimLimiter(t, "1000/day", nil), claimLimiter(t, "10/day", nil), claimLimiter(t, "2/1m concurrent", nil)
		ctx, cancel := context.WithCancel(t.Context())
		ticket, err := weir.Await(ctx, claimOn(reach(tokens), 500), claimOn(reach(calls), 1), claimOn(reach(places), 1))
		require.NoError(t, err)
		cancel()
		require.ErrorContains(t, ticket.Settle(3, 1), "no claim 3")
		require.ErrorContains(t, ticket.Settle(0, -1), "not the difference")
		require.ErrorContains(t, ticket.Settle(2, 1), "concurrency rule")
		require.NoError(t, errors.Join(ticket.Settle(0, 120), ticket.Settle(0, 7)))
		require.Equal(t, []int64{880, 9, 1}, leftIn(tokens, calls, places))
		require.NoError(t, ticket.Refund())
		require.Equal(t, []int64{880, 10, 1}, leftIn(tokens, calls, places))

		other := acquire(t, claimOn(places, 1))
		require.NoError(t, errors.Join(ticket.Cancel(), ticket.Release(), ticket.Cancel(), ticket.Settle(1, 5)))
		require.Equal(t, []int64{880, 10, 1}, leftIn(tokens, calls, places))
		require.NoError(t, other.Release())
	})
}

func TestDeniedOrFailedTicketDoesNothing(t *testing.T) {
	l := claimLimiter(t, "1/1m concurrent", nil)
	holder := acquire(t, claimOn(l, 1))
	failed, err := weir.Acquire(t.Context(), claimOn(l, 1), claimOn(nil, 1))
	require.ErrorIs(t, err, weir.ErrInvalidClaims)
	for _, ticket := range []*weir.Ticket{acquire(t, claimOn(l, 1)), failed} {
		require.False(t, ticket.Allowed)
		require.NoError(t, errors.Join(ticket.Settle(0, 3), ticket.Release(), ticket.Cancel()))
		require.False(t, l.Allow("k"))
	}
	require.NoError(t, holder.Release())
}

func TestThousandHoldersLeaveExactCounts(t *testing.T) {
	const holders, estimate = 1000, 10
	for name, wrap := range map[string]func(*weir.Limiter) weir.Backend{
		"bare":      func(l *weir.Limiter) weir.Backend { return l },
		"monitored": func(l *weir.Limiter) weir.Backend { return monitored(t, l) },
	} {
		tokens, places := claimLimiter(t, "1000000/1000d fixed", nil), claimLimiter(t, "1000/1h concurrent", nil)
		claims := []weir.Claim{claimOn(wrap(tokens), estimate), claimOn(wrap(places), 1)}
		var used, out atomic.Int64
		tickets := make([]*weir.Ticket, holders)
		testrig.AllAtOnce(holders, func(i int) {
			ticket, err := weir.Acquire(t.Context(), claims...)
			assert.True(t, err == nil && ticket.Allowed)
			tickets[i] = ticket
			r := rand.New(rand.NewPCG(uint64(i), 5))
			cost, held, settled := int64(estimate), int64(1), false
			for range r.IntN(4) {
				var step func() error
				switch actual := r.Int64N(30); r.IntN(3) {
				case 0:
					if step = func() error { return ticket.Settle(0, actual) }; !settled {
						cost, settled = actual, true
					}
				case 1:
					if step, held = ticket.Cancel, 0; !settled {
						cost, settled = 0, true
					}
				default:
					step, held = ticket.Release, 0
				}
				var together sync.WaitGroup
				for range 1 + r.IntN(2) {
					together.Go(func() { assert.NoError(t, step()) })
				}
				together.Wait()
			}
			used.Add(cost)
			out.Add(held)
		})
		require.Equal(t, used.Load(), unitsUsed(tokens, "k"), name)
		require.Equal(t, out.Load(), unitsUsed(places, "k"), name)
		require.Positive(t, out.Load())
		for _, ticket := range tickets {
			require.NoError(t, ticket.Release())
		}
		require.Zero(t, unitsUsed(places, "k"), name)
	}
}

func TestTicketKeepsItsPlaceForTenHolds(t *testing.T) {
	forEachReach(t, func(t *testing.T, reach func(*weir.Limiter) weir.Backend) {
		for _, wrap := range []func(weir.Backend) weir.Backend{
			func(b weir.Backend) weir.Backend { return b },
			func(b weir.Backend) weir.Backend { return monitored(t, b) },
		} {
			l := claimLimiter(t, "3/1s concurrent", nil)
			ticket := acquire(t, claimOn(wrap(reach(l)), 2))
			for range 100 {
				time.Sleep(100 * time.Millisecond)
				synctest.Wait()
				require.EqualValues(t, 2, unitsUsed(l, "k"))
			}
			require.NoError(t, ticket.Release())
			require.Zero(t, unitsUsed(l, "k"))
		}
	})
}

func TestTicketFollowsASuppliedClockAndAShorterHold(t *testing.T) {
	clock := new(weirtest.Clock)
	l := claimLimiter(t, "1/1h concurrent", clock)
	ticket := acquire(t, claimOn(l, 1))
	require.NoError(t, l.SetRules(weir.Concurrency(1, time.Second)))
	for _, step := range []time.Duration{time.Second, 250 * time.Millisecond, time.Second, 10 * time.Second} {
		clock.Advance(step)
		require.EqualValues(t, 1, unitsUsed(l, "k"))
	}
	require.Zero(t, clock.Sleepers())
	require.NoError(t, ticket.Release())
	require.Zero(t, unitsUsed(l, "k"))
}

func TestDroppedTicketLapsesOnceCollected(t *testing.T) {
	forEachReach(t, func(t *testing.T, reach func(*weir.Limiter) weir.Backend) {
		l := claimLimiter(t, "2/1s concurrent", nil)
		kept := acquire(t, claimOn(reach(l), 1))
		acquire(t, claimOn(reach(l), 1))
		time.Sleep(300 * time.Millisecond)
		synctest.Wait()
		runtime.GC()
		time.Sleep(2 * time.Second)
		synctest.Wait()
		require.EqualValues(t, 1, unitsUsed(l, "k"))
		require.NoError(t, kept.Release())
	})
}

// A stopped timer keeps its context for a while, and so may a backend.
func TestDroppedTicketLapsesThoughItsRenewalsContextIsKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := claimLimiter(t, "1/1s concurrent", nil)
		renewals := make(chan context.Context, 100)
		keeper := weir.Wrap(l, func(ctx context.Context, c *weir.Call) {
			if c.Op == weir.OpRenew {
				renewals <- ctx
			}
			c.Next(ctx)
		})
		acquire(t, claimOn(keeper, 1))
		time.Sleep(300 * time.Millisecond)
		synctest.Wait()
		require.Len(t, renewals, 1)
		runtime.GC()
		time.Sleep(2 * time.Second)
		require.Zero(t, unitsUsed(l, "k"))
		require.Len(t, renewals, 1)
	})
}

func TestTicketCostsOneAllocation(t *testing.T) {
	if testrig.SeedDivisor > 1 {
		t.Skip("under the race detector a sync.Pool drops what it is given")
	}
	rate, places := claimLimiter(t, "1000000000/s", nil), claimLimiter(t, "9/1h concurrent", nil)
	var many []weir.Claim
	for i := range 9 {
		many = append(many, weir.Claim{Backend: rate, Key: testrig.Key("k", i), N: 2})
	}
	for name, claims := range map[string][]weir.Claim{
		"rate":      {claimOn(rate, 2)},
		"both":      {claimOn(rate, 2), claimOn(places, 1)},
		"monitored": {claimOn(monitored(t, rate), 2), claimOn(monitored(t, places), 1)},
		"many":      many,
	} {
		require.EqualValues(t, 1, testing.AllocsPerRun(1000, func() {
			ticket, _ := weir.Acquire(t.Context(), claims...)
			if !ticket.Allowed || ticket.Settle(0, 1) != nil || ticket.Release() != nil {
				t.Fatal(name)
			}
		}), name)
	}
}

func TestOpenTicketsNeedNoGoroutines(t *testing.T) {
	forEachReach(t, func(t *testing.T, reach func(*weir.Limiter) weir.Backend) {
		l, tickets := claimLimiter(t, "100000/1m concurrent", nil), make([]*weir.Ticket, 100_000/testrig.SeedDivisor)
		before := runtime.NumGoroutine()
		for i := range tickets {
			tickets[i] = acquire(t, claimOn(reach(l), 1))
		}
		require.LessOrEqual(t, runtime.NumGoroutine(), before)
		time.Sleep(125 * time.Second)
		synctest.Wait()
		require.LessOrEqual(t, runtime.NumGoroutine(), before+2)
		require.EqualValues(t, len(tickets), unitsUsed(l, "k"))
		for _, ticket := range tickets {
			require.NoError(t, ticket.Release())
		}
	})
}

func TestRenewEachKeepsOnlyPlaces(t *testing.T) {
	clock := new(weirtest.Clock)
	places, rate := claimLimiter(t, "3/1s concurrent", clock), claimLimiter(t, "5/1h log", clock)
	claims, each := []weir.Claim{claimOn(rate, 1), claimOn(places, 2)}, make([]weir.Decision, 2)
	_, err := weir.TakeEach(t.Context(), each, claims...)
	require.NoError(t, err)
	charged := each[0]
	for range 10 {
		clock.Advance(time.Second)
		require.NoError(t, weir.RenewEach(t.Context(), each, claims...))
		require.EqualValues(t, 2, unitsUsed(places, "k"))
	}
	assert.Equal(t, charged, each[0])
	assert.NoError(t, weir.RenewEach(t.Context(), each, claims[0]))
	assert.ErrorContains(t, weir.RenewEach(t.Context(), each[:1], claims...), "1 decisions for 2 claims")
	places.Settle("k", each[1], -2)
	assert.Zero(t, unitsUsed(places, "k"))
	assert.EqualValues(t, 1, unitsUsed(rate, "k"))
}
