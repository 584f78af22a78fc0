package redislimit_test

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/weirtest"
)

func TestTicketsClosedAtRandomLeaveExactCounts(t *testing.T) {
	t.Parallel()
	const callers, limit, estimate = 1000, 100_000, 10
	requests := startRedis(t).dial(t, new(weirtest.Clock), weir.TokenBucket(limit, time.Hour, limit))
	claims := []weir.Claim{
		{Backend: requests, Key: "k", N: 1},
		{Backend: sibling(t, requests, "running", weir.Concurrency(limit, time.Hour)), Key: "k", N: 1},
		{Backend: sibling(t, requests, "tokens", weir.FixedWindow(limit, time.Hour)), Key: "k", N: estimate},
	}
	var used [3]atomic.Int64
	var wg sync.WaitGroup
	// A correction has a second to be answered, which a thousand at once can miss on a busy machine.
	closing := make(chan struct{}, 64)
	for seed := range uint64(callers) {
		wg.Go(func() {
			ticket, err := weir.Acquire(t.Context(), claims...)
			if !assert.NoError(t, err) || !assert.True(t, ticket.Allowed) {
				return
			}
			closing <- struct{}{}
			defer func() { <-closing }()
			r, costs, isSettled := rand.New(rand.NewPCG(seed, 2)), [3]int64{1, 1, estimate}, false
			for range r.IntN(5) {
				switch cost := r.Int64N(3 * estimate); r.IntN(3) {
				case 0:
					if assert.NoError(t, ticket.Settle(2, cost)); !isSettled {
						costs[2], isSettled = cost, true
					}
				case 1:
					assert.NoError(t, ticket.Release())
					costs[1] = 0
				default:
					var twice sync.WaitGroup
					twice.Go(func() { assert.NoError(t, ticket.Cancel()) })
					assert.NoError(t, ticket.Cancel())
					twice.Wait()
					if costs[0], costs[1] = 0, 0; !isSettled {
						costs[2], isSettled = 0, true
					}
				}
			}
			for i, cost := range costs {
				used[i].Add(cost)
			}
		})
	}
	wg.Wait()
	for i, left := range remaining(t, claims) {
		require.Equal(t, used[i].Load(), limit-left, "claim %d", i)
	}
	require.InDelta(t, callers/2, used[1].Load(), callers*0.4, "some places were freed, and some were not")
}

func TestTicketKeepsItsPlaceForTenHolds(t *testing.T) {
	t.Parallel()
	const hold = 600 * time.Millisecond
	s, rule := startRedis(t), weir.Concurrency(2, hold)
	holder, observer := s.dial(t, nil, rule), s.dial(t, nil, rule)
	ticket, err := weir.Acquire(t.Context(), weir.Claim{Backend: holder, Key: "k", N: 1})
	require.NoError(t, err)
	take(t, holder, "never renewed", 1)
	for d := ticket.Decision; d.Time().Sub(ticket.Time()) < 10*hold; time.Sleep(hold / 20) {
		d = take(t, observer, "k", 0)
		require.EqualValues(t, 1, d.Remaining, "after %v", d.Time().Sub(ticket.Time()))
	}
	require.EqualValues(t, 2, take(t, observer, "never renewed", 0).Remaining)
	require.NoError(t, ticket.Release())
	require.EqualValues(t, 2, take(t, observer, "k", 0).Remaining)
}

func renewal(l *redislimit.Limiter, taken weir.Decision, n int64) *weir.Call {
	return &weir.Call{Op: weir.OpRenew, Claim: weir.Claim{Backend: l, Key: "k", N: n}, Decision: taken}
}

// renew renews n units, and returns the Decision that then describes them.
func (s site) renew(l *redislimit.Limiter, taken weir.Decision, n int64) weir.Decision {
	s.t.Helper()
	c := renewal(l, taken, n)
	require.NoError(s.t, l.Do(s.t.Context(), []*weir.Call{c}))
	return c.Decision
}

func TestRenewal(t *testing.T) {
	t.Parallel()
	run := sites(t)
	run("moves only its own units", func(t *testing.T, s site) {
		l := s.deploy("5/1h concurrent")
		taken := s.spend(l, 2)
		s.spend(l, 3)
		for _, step := range []struct {
			after time.Duration
			used  int64
		}{{time.Minute, 5}, {time.Hour, 5}, {time.Minute, 5}, {time.Hour, 2}} {
			s.clock.Advance(step.after)
			taken = s.renew(l, taken, 2)
			require.Equal(t, s.clock.Now().UnixNano(), taken.UnixNano)
			s.inUse(l, step.used)
		}
		s.settle(l, taken, -2)
		s.inUse(l, 0)
	})
	run("brings back units that have lapsed, even beyond the limit", func(_ *testing.T, s site) {
		l := s.deploy("5/1h concurrent")
		taken := s.spend(l, 2)
		s.clock.Advance(2 * time.Hour)
		s.spend(l, 5)
		taken = s.renew(l, taken, 2)
		s.inUse(l, 7)
		s.settle(l, taken, -2)
		s.inUse(l, 5)
	})
	run("follows a change of hold", func(_ *testing.T, s site) {
		l := s.deploy("5/1h concurrent")
		taken := s.spend(l, 2)
		s.clock.Advance(time.Minute)
		s.setRules(l, "5/10m concurrent")
		for range 5 {
			s.clock.Advance(8 * time.Minute)
			taken = s.renew(l, taken, 2)
			s.inUse(l, 2)
		}
		s.settle(l, taken, -2)
		s.inUse(l, 0)
	})
	run("leaves a rate alone", func(t *testing.T, s site) {
		l := s.deploy("5/h fixed")
		taken := s.spend(l, 2)
		s.clock.Advance(time.Hour)
		require.Equal(t, taken, s.renew(l, taken, 2))
		s.inUse(l, 0)
	})
}

func TestRenewalsOnOneClientTakeOneCall(t *testing.T) {
	t.Parallel()
	s, clock := startRedis(t), new(weirtest.Clock)
	a := s.dial(t, clock, weir.Concurrency(1, time.Hour))
	b := sibling(t, a, "b", a.Rules()...)
	calls := []*weir.Call{renewal(a, take(t, a, "k", 1), 1), renewal(b, take(t, b, "k", 1), 1)}
	clock.Advance(time.Hour)
	before := s.scriptCalls(t)
	require.NoError(t, a.Do(t.Context(), calls))
	require.Equal(t, before+1, s.scriptCalls(t))
	clock.Advance(time.Hour)
	require.Equal(t, []int64{0, 0}, remaining(t, []weir.Claim{calls[0].Claim, calls[1].Claim}))
}
