package apitest

import (
	"context"
	"math/rand/v2"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

func TestConcurrencyRuleText(t *testing.T) {
	rule := rulesOf(t, "20/10m concurrent")[0]
	require.Equal(t, weir.Concurrency(20, 10*time.Minute), rule)
	require.Equal(t, "20/10m concurrent", rule.String())
	_, err := weir.New(weir.Config{Rules: rulesOf(t, "5/s, 20/10m concurrent")})
	require.ErrorContains(t, err, `rule 2 ("20/10m concurrent")`)
	require.ErrorContains(t, err, "TakeAll")
}

func TestUnitsAreOutUntilReleased(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.Concurrency(5, time.Minute))
		old := r.At(59*time.Second).Take("k", 3)
		recent := r.At(61*time.Second).Take("k", 2)
		require.Zero(t, recent.Remaining)
		for range 2 { // the first denial takes the general path
			denied := r.At(119*time.Second-1).Take("k", 1)
			require.Equal(t, weir.ReasonLimited, denied.Reason)
			require.Equal(t, time.Second, denied.RetryAfter)
		}

		r.Settle("k", old, -3)
		require.EqualValues(t, 2, unitsUsed(r.Limiter, "k"))
		r.Settle("k", old, -3)
		require.EqualValues(t, 2, unitsUsed(r.Limiter, "k"), "nothing more is left from that window")
		r.Settle("k", recent, -2)
		r.Sweep()
		require.Zero(t, r.Len())
	})
}

func TestLeakedUnitLapsesBetweenHoldAndTwiceHold(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, at := range []time.Duration{0, 1, 30 * time.Second, time.Minute - 1} {
			r := p.Rules(t, weir.Concurrency(1, time.Minute))
			leaked := r.At(at).Take("k", 1)
			require.False(t, r.At(at+time.Minute).Allow("k"))
			require.Equal(t, time.Nanosecond, r.At(2*time.Minute-1).Take("k", 1).RetryAfter)
			require.True(t, r.At(2*time.Minute).Allow("k"))
			for _, later := range []time.Duration{2 * time.Minute, 3 * time.Minute} {
				r.At(later).Settle("k", leaked, -1)
				require.False(t, r.Allow("k"), "a late release frees nothing of anyone else's")
			}
		}
	})
}

func TestLowerLimitKeepsEveryUnitThatIsOut(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.Concurrency(100, time.Minute))
		taken := r.Take("k", 100)
		require.NoError(t, r.SetRules(weir.Concurrency(10, time.Minute)))
		r.At(time.Minute).Settle("k", taken, -89)
		require.EqualValues(t, 11, unitsUsed(r.Limiter, "k"))

		large := planOf(t, r.Limiter, weir.Concurrency(20, time.Minute))
		require.EqualValues(t, 9, testrig.Drain(large, "k"))
		r.Settle("k", taken, -11)
		require.EqualValues(t, 1, testrig.Drain(r.Limiter, "k"))
	})
}

func TestKeyWithUnitsOutSurvivesAFloodOfFinishedCalls(t *testing.T) {
	r := testrig.Path(weir.New).Config(t, weir.Config{Rules: rulesOf(t, "100/min concurrent"), MaxKeys: 64})
	r.Take("k", 1)
	for i := range 5000 {
		key := testrig.Key("other", i)
		r.Settle(key, r.Take(key, 50), -50)
	}
	require.EqualValues(t, 1, unitsUsed(r.Limiter, "k"))
	require.Zero(t, r.Stats().Evicted)

	for i := range 100 {
		r.Take(testrig.Key("other", i), 50)
	}
	require.Positive(t, r.Stats().Evicted)
	require.Equal(t, r.Stats().Evicted, r.Stats().EvictedThrottled)
}

func TestReleaseMakesRoomInAFullTable(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Config(t, weir.Config{Rules: rulesOf(t, "1/min concurrent"), MaxKeys: 1, WhenFull: weir.DenyNewKeys})
		taken := r.Take("k", 1)
		require.Equal(t, weir.ReasonFull, r.Take("other", 1).Reason)
		r.Settle("k", taken, -1)
		require.True(t, r.Allow("other"))
	})
}

func TestReleaseWakesWaitersInOrderOfArrival(t *testing.T) {
	inLobby(t, "3/hour concurrent", func(t *testing.T, b *lobby) {
		taken := b.Take("k", 3)
		b.join(2, 1, 1, 1)
		b.at(100)
		b.Settle("k", taken, -1)
		b.join(1)
		require.Zero(t, b.gone(), "the free unit is kept for the first")
		b.callers[2].cancel()
		b.at(250)
		b.Settle("k", taken, -2)
		b.at(5300)
		b.Settle("k", b.callers[0].d, -2)
		b.expect(250, 250, -1, 5300, 5300)
	})
}

func TestWaitForUnitsLastsUntilItsDeadline(t *testing.T) {
	inLobby(t, "2/hour concurrent", func(t *testing.T, b *lobby) {
		b.Take("k", 1)
		b.join(2)
		d := waitDenial(t, b.Wait(endingIn(t, 300*time.Millisecond), "k", 1), context.DeadlineExceeded)
		require.Equal(t, weir.ReasonLimited, d.Reason)
		require.Equal(t, 300*time.Millisecond, time.Since(b.start))
		b.expect(2 * 3600 * 1000) // when the leaked unit lapses

		require.NoError(t, b.Block("k", time.Minute))
		b.failure(endingIn(t, time.Second), 1, context.DeadlineExceeded)
	})
}

func TestWaitAllQueuesForUnits(t *testing.T) {
	inLobby(t, "1/hour concurrent", func(t *testing.T, b *lobby) {
		rate, err := weir.New(weir.Config{Rules: rulesOf(t, "1/s burst 2"), SweepInterval: -1})
		require.NoError(t, err)
		claims := []weir.Claim{{Backend: rate, Key: "k", N: 1}, {Backend: b.Limiter, Key: "k", N: 1}}
		taken := b.Take("k", 1)
		d, err := weir.WaitAll(endingIn(t, 10*time.Millisecond), claims...)
		require.EqualValues(t, 1, waitDenial(t, err, context.DeadlineExceeded).Claim)
		require.EqualValues(t, 1, d.Claim)

		left := make([]time.Duration, 3)
		for i := range left {
			go func() {
				if d, err := weir.WaitAll(t.Context(), claims...); err == nil {
					left[i] = time.Since(b.start)
					time.Sleep(20 * time.Millisecond)
					b.Settle("k", d, -1)
				}
			}()
			synctest.Wait()
		}
		b.at(100)
		b.Settle("k", taken, -1)
		b.at(500)
		require.Zero(t, unitsUsed(b.Limiter, "k"), "the third holds no unit while it waits for the rate")
		b.at(2000)
		require.Equal(t, []time.Duration{100 * time.Millisecond, 120 * time.Millisecond, 1100 * time.Millisecond}, left)
	})
}

func TestWaitAllOnTwoPlansOfOneCountSleeps(t *testing.T) {
	inLobby(t, "1/hour concurrent", func(t *testing.T, b *lobby) {
		other := planOf(t, b.Limiter, b.Rules()...)
		_, err := weir.WaitAll(endingIn(t, 5*time.Second), weir.Claim{Backend: b.Limiter, Key: "k", N: 1}, weir.Claim{Backend: other, Key: "k", N: 1})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.Zero(t, unitsUsed(b.Limiter, "k"))
	})
}

// The clock is the built-in one, so without the race detector this runs the code that
// ships.
func TestUnitsOutNeverPassTheLimit(t *testing.T) {
	const limit, keys = 20, 3
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.Concurrency(limit, time.Hour)}, SweepInterval: time.Millisecond})
	require.NoError(t, err)
	defer l.Close()
	var out [keys]atomic.Int64
	var full, over, cancelled atomic.Int64
	for round := 0; round == 0 || full.Load() == 0 || cancelled.Load() == 0 || l.Stats().Swept == 0; round++ {
		require.Less(t, round, 100)
		testrig.AllAtOnce(1000, func(g int) {
			rng := rand.New(rand.NewPCG(uint64(round), uint64(g)))
			for i := range 20 {
				other := testrig.Key("other", 20*g+i) // these grow the table, and are swept
				l.Settle(other, l.Take(other, 1), -1)

				k, n := rng.IntN(keys), 1+rng.Int64N(3)
				key := testrig.Key("k", k)
				ctx, cancel := context.WithCancel(t.Context())
				var d weir.Decision
				switch rng.IntN(4) {
				case 0:
					d = l.Take(key, n)
				case 1:
					go cancel()
					fallthrough
				default:
					var err error
					if d, err = l.WaitContext(ctx, key, n); err != nil {
						cancelled.Add(1)
					}
				}
				if cancel(); !d.Allowed {
					continue
				}
				if now := out[k].Add(n); now == limit {
					full.Add(1)
				} else if now > limit {
					over.Add(1)
				}
				runtime.Gosched()
				out[k].Add(-n)
				l.Settle(key, d, -n)
			}
		})
	}
	require.Zero(t, over.Load())
	l.Sweep()
	require.Zero(t, l.Len(), "every unit has been released")
}

// sleepingClock advances only when it is slept on, as client-go's fakes do.
type sleepingClock struct{ slept atomic.Int64 }

func (c *sleepingClock) Now() time.Time        { return time.Unix(1e9, c.slept.Load()) }
func (c *sleepingClock) Sleep(d time.Duration) { c.slept.Add(int64(d)) }

func TestWaitOnAClockThatOnlySleeps(t *testing.T) {
	clock := new(sleepingClock)
	inLobbyWith(t, weir.Config{Rules: rulesOf(t, "1/min"), Clock: clock}, func(t *testing.T, b *lobby) {
		testrig.AllAtOnce(20, func(int) {
			if err := b.Wait(endingIn(t, time.Hour), "k", 1); err != nil {
				t.Error(err)
			}
		})
		require.Equal(t, 19*time.Minute, time.Duration(clock.slept.Load()))
		require.Zero(t, time.Since(b.start))
	})
}
