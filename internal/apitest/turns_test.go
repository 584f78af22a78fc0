package apitest

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

func TestRacingReservationsKeepTheirOwnTurnsBesideAnUnusedPlan(t *testing.T) {
	const callers, each = 5, 40
	for round := range 1000 / testrig.SeedDivisor {
		l, err := weir.New(weir.Config{MaxKeys: 100, Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, 1), weir.TokenBucket(2, time.Hour, 1)}})
		require.NoError(t, err)
		_, err = l.WithRules(weir.TokenBucket(5, time.Hour, 5), weir.TokenBucket(9, time.Hour, 5))
		require.NoError(t, err)
		delays := make([]time.Duration, callers*each)
		testrig.AllAtOnce(callers, func(caller int) {
			for i := range each {
				r := l.Reserve("k", 1, weir.Never)
				delays[caller*each+i] = r.Delay()
			}
		})
		slices.Sort(delays)
		for i := 1; i < len(delays); i++ {
			require.Greater(t, delays[i]-delays[i-1], 59*time.Minute, "round %d, turn %d", round, i)
		}
		require.NoError(t, l.Close())
	}
}

func TestCancelledReservationUnderASmallPlanForgivesNothing(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		large := p.Rules(t, weir.TokenBucket(1000, 24*time.Hour, 1000))
		small, err := large.WithRules(weir.TokenBucket(10, 24*time.Hour, 10))
		require.NoError(t, err)
		var passed int64
		for range 5 {
			passed += testrig.Drain(large.Limiter, "k")
			r := small.Reserve("k", 1, weir.Never)
			require.True(t, r.OK())
			r.Cancel()
		}
		require.EqualValues(t, 1000, passed)
	})
}

// waitUnder is lobby.join under a plan.
func (b *lobby) waitUnder(plan *weir.Limiter, costs ...int64) {
	own := b.Limiter
	b.Limiter = plan
	b.join(costs...)
	b.Limiter = own
}

func TestReservationBehindWaitersOfTwoPlansLetsNoneLeaveTogether(t *testing.T) {
	inLobby(t, "1/s burst 1", func(t *testing.T, b *lobby) {
		fast := planOf(t, b.Limiter, rulesOf(t, "100/s burst 1")...)
		b.join(1, 1)
		b.waitUnder(fast, slices.Repeat([]int64{1}, 50)...)
		r := b.Reserve("k", 1, weir.Never)
		require.True(t, r.OK())
		last := -time.Second
		for _, c := range b.callers {
			<-c.done
			require.NoError(t, c.err)
			require.GreaterOrEqual(t, c.left-last, 10*time.Millisecond)
			last = c.left
		}
		require.GreaterOrEqual(t, r.Delay()-last, 10*time.Millisecond)
	})
}

func TestFasterRateBeginsAtTheLastTurn(t *testing.T) {
	faster := weir.TokenBucket(2, time.Second, 1)
	for name, change := range map[string]func(l *weir.Limiter) *weir.Limiter{
		"plan":     func(l *weir.Limiter) *weir.Limiter { return planOf(t, l, faster) },
		"SetRules": func(l *weir.Limiter) *weir.Limiter { require.NoError(t, l.SetRules(faster)); return l },
	} {
		t.Run(name, func(t *testing.T) {
			onRules(t, "1/s burst 1", func(t *testing.T, r *testrig.Rig) {
				reserved(t, r.Limiter, 1, 0)
				second := r.Reserve("k", 1, weir.Never)
				require.Equal(t, time.Second, second.Delay())
				l := change(r.Limiter)
				third := l.Reserve("k", 1, weir.Never)
				require.Equal(t, 1500*time.Millisecond, third.Delay())

				third.Cancel()
				second.Cancel()
				require.Equal(t, 500*time.Millisecond, l.Peek("k", 1).RetryAfter, "with no turn left, it begins now")
			})
		})
	}
}

func TestRefundLeavesWhatAReservationRestsOn(t *testing.T) {
	onRules(t, "1/s burst 1", func(t *testing.T, r *testrig.Rig) {
		taken := r.Take("k", 1)
		reserved(t, r.Limiter, 1, time.Second)
		r.Settle("k", taken, -1)
		reserved(t, r.Limiter, 1, 2*time.Second)
	})
}

func TestReservationBehindWaitersAllowsForEveryBucket(t *testing.T) {
	inLobby(t, "2/s leaky burst 6, 1/s burst 8", func(t *testing.T, b *lobby) {
		b.join(2, 1, 5)
		first := b.Reserve("k", 6, weir.Never)
		first.Cancel()
		second := b.Reserve("k", 6, weir.Never)
		require.Equal(t, first.Delay(), second.Delay())
		b.expect(0, 1000, 1500)
		require.GreaterOrEqual(t, second.Delay()-b.callers[2].left, 3*time.Second, "11 units under a burst of 8")
	})
}

func TestCancelPutsEveryBucketBack(t *testing.T) {
	onRules(t, "100/s, 10/s, 1/hour burst 5", func(t *testing.T, r *testrig.Rig) {
		require.True(t, r.Take("k", 5).Allowed)
		before := r.Usage("k")
		var made [4]weir.Reservation
		for i := range made {
			made[i] = r.Reserve("k", 1, weir.Never)
			require.Equal(t, time.Duration(i+1)*time.Hour, made[i].Delay())
		}
		for i := range made {
			made[len(made)-1-i].Cancel()
		}
		require.Equal(t, before, r.Usage("k"))
	})
}

func TestGivenUpWaitUnderASmallPlanForgivesNothing(t *testing.T) {
	inLobby(t, "1000/day token", func(t *testing.T, b *lobby) {
		small := planOf(t, b.Limiter, rulesOf(t, "10/day token")...)
		require.EqualValues(t, 1000, testrig.Drain(b.Limiter, "k"))
		before := b.Usage("k")
		b.waitUnder(small, 1)
		b.callers[0].cancel()
		b.expect(-1)
		require.Equal(t, before, b.Usage("k"))
	})
}

func TestWaitAllIsPacedByEveryLeakyClaim(t *testing.T) {
	for _, rules := range [][]string{
		{"10/s leaky burst 50", "1000/day"},
		{"1000/day", "10/s leaky burst 50"},
		{"40/s leaky burst 50", "10/s leaky burst 50"},
	} {
		synctest.Test(t, func(t *testing.T) {
			claims := []weir.Claim{claimOn(claimLimiter(t, rules[0], nil), 1), claimOn(claimLimiter(t, rules[1], nil), 1)}
			start, left := time.Now(), make([]time.Duration, 50)
			testrig.AllAtOnce(len(left), func(i int) {
				_, err := weir.WaitAll(t.Context(), claims...)
				assert.NoError(t, err)
				left[i] = time.Since(start)
			})
			slices.Sort(left)
			for i := 1; i < len(left); i++ {
				require.GreaterOrEqual(t, left[i]-left[i-1], 100*time.Millisecond, rules)
			}
			require.InDelta(t, 4900*time.Millisecond, left[49], float64(100*time.Millisecond), rules)
		})
	}
}

func TestCancelGivesBackItsGapAfterOtherCharges(t *testing.T) {
	onRules(t, "1/min, 10/s", func(t *testing.T, r *testrig.Rig) {
		taken := r.Take("k", 1)
		res := r.Reserve("k", 1, weir.Never)
		r.Settle("k", taken, 1)
		res.Cancel()
		require.EqualValues(t, 8, r.Usage("k")[1].Remaining)
	})
}

func TestCancelAfterABucketIsLoweredChangesNoUsage(t *testing.T) {
	onOwnRules(t, "100/s", func(t *testing.T, r *testrig.Rig) {
		r.Take("k", 100)
		res := r.Reserve("k", 100, weir.Never)
		require.NoError(t, r.SetRules(rulesOf(t, "1/s burst 10")...))
		before := r.Peek("k", 1)
		res.Cancel()
		require.Equal(t, before, r.Peek("k", 1))
	})
}

func TestWaitAllTakesANewTurnIfAnotherClaimHoldsItUp(t *testing.T) {
	inLobby(t, "1/min leaky burst 8", func(t *testing.T, b *lobby) {
		require.NoError(t, b.Wait(t.Context(), "x", 5))
		b.at(180_000)
		require.NoError(t, b.Wait(t.Context(), "y", 1))
		left := make(chan time.Duration)
		go func() {
			_, err := weir.WaitAll(t.Context(), weir.Claim{Backend: b.Limiter, Key: "y", N: 1}, weir.Claim{Backend: b.Limiter, Key: "x", N: 1})
			assert.NoError(t, err)
			left <- time.Since(b.start)
		}()
		synctest.Wait()
		r := b.Reserve("y", 1, weir.Never)
		at := <-left
		require.GreaterOrEqual(t, at, 5*time.Minute)
		require.GreaterOrEqual(t, (at - 3*time.Minute - r.Delay()).Abs(), time.Minute)
	})
}

func TestCancelPutsBackABucketThatWasIdle(t *testing.T) {
	onRules(t, "1/min, 10/s", func(t *testing.T, r *testrig.Rig) {
		r.Take("k", 1)
		res := r.At(time.Second).Reserve("k", 1, weir.Never)
		res.Cancel()
		require.Zero(t, r.Usage("k")[1].ResetAfter)
	})
}

func TestReservationOfNothingFixesNoWaitersTurn(t *testing.T) {
	inLobby(t, "1/s", func(t *testing.T, b *lobby) {
		b.join(1, 1, 1, 1)
		r := b.Reserve("k", 0, weir.Never)
		require.True(t, r.OK())
		b.callers[1].cancel()
		b.expect(0, -1, 1000, 2000)
	})
}

func TestRefundsThatOverlapLeaveWhatAReservationRestsOn(t *testing.T) {
	onRules(t, "1/s burst 3", func(t *testing.T, r *testrig.Rig) {
		first, second := r.Take("k", 1), r.Take("k", 2)
		r.Settle("k", first, -1)
		reserved(t, r.Limiter, 3, 2*time.Second)
		r.Settle("k", second, -2) // its Level still counts the first
		reserved(t, r.Limiter, 3, 5*time.Second)
	})
}
