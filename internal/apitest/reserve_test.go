package apitest

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

// reserved makes a reservation on the key "k" that must be OK, with that delay.
func reserved(t *testing.T, l *weir.Limiter, n int64, delay time.Duration) *weir.Reservation {
	t.Helper()
	r := l.Reserve("k", n, weir.Never)
	require.True(t, r.OK())
	require.Equal(t, delay, r.Delay())
	return &r
}

// onRules runs test on both paths, and on each also on a plan.
func onRules(t *testing.T, rules string, test func(t *testing.T, r *testrig.Rig)) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		test(t, p.Rules(t, rulesOf(t, rules)...))
		t.Run("plan", func(t *testing.T) {
			r := p.Rules(t, rulesOf(t, rules)...)
			r.Limiter = planOf(t, r.Limiter, r.Rules()...)
			test(t, r)
		})
	})
}

func TestReservationsQueueWithoutBound(t *testing.T) {
	onRules(t, "10/s burst 100", func(t *testing.T, r *testrig.Rig) {
		for i := range 1000 {
			reserved(t, r.Limiter, 1, max(time.Duration(i-99), 0)*100*time.Millisecond)
			if i%100 == 0 {
				r.Sweep()
			}
		}
		require.Zero(t, r.Usage("k")[0].Debt)
		require.False(t, r.At(90*time.Second).Allow("k"))
		require.True(t, r.At(90100*time.Millisecond).Allow("k"))
	})
}

func TestReservationThatCannotBeMetChargesNothing(t *testing.T) {
	onRules(t, "1/s burst 3", func(t *testing.T, r *testrig.Rig) {
		refused := func(n int64, maxDelay time.Duration) {
			t.Helper()
			before := r.Usage("k")
			res := r.Reserve("k", n, maxDelay)
			require.False(t, res.OK())
			require.Equal(t, weir.Never, res.Delay())
			res.Cancel()
			require.Equal(t, before, r.Usage("k"))
		}
		refused(4, weir.Never)
		refused(-1, weir.Never)
		refused(1, -1)
		reserved(t, r.Limiter, 3, 0)
		for delay := time.Second; delay < 4*time.Second; delay += time.Second {
			refused(1, 0)
			refused(1, delay-1)
			res := r.Reserve("k", 1, delay)
			require.Equal(t, delay, res.Delay())
		}
		require.NoError(t, r.Block("k", time.Second))
		refused(1, weir.Never)
	})
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, rules := range []string{"5/s fixed", "5/s, 5/s log", "5/s concurrent"} {
			r := p.Rules(t, rulesOf(t, rules)...)
			res := r.Reserve("k", 1, weir.Never)
			require.False(t, res.OK(), rules)
			require.Zero(t, r.Len())
		}
		r := p.Config(t, weir.Config{Rules: rulesOf(t, "1/day leaky"), MaxKeys: 1, WhenFull: weir.DenyNewKeys})
		require.True(t, r.Allow("other"))
		res := r.Reserve("k", 1, weir.Never)
		require.False(t, res.OK())
		require.EqualValues(t, 1, r.Stats().RefusedFull)
	})
}

func TestReservationsStopWhereTheBucketCannotCount(t *testing.T) {
	onRules(t, "1/day burst 365", func(t *testing.T, r *testrig.Rig) {
		const year = 365 * 24 * time.Hour
		for years := range time.Duration(10) {
			reserved(t, r.Limiter, 365, years*year)
		}
		res := r.Reserve("k", 365, weir.Never)
		require.False(t, res.OK())
	})
	// The second bucket cannot count as far as the turn that the third sets.
	onRules(t, "1/s, 999999937/s leaky, 1/day token", func(t *testing.T, r *testrig.Rig) {
		reserved(t, r.Limiter, 1, 0)
		before := r.Usage("k")
		res := r.Reserve("k", 1, weir.Never)
		require.False(t, res.OK())
		require.Equal(t, before, r.Usage("k"))
	})
}

func TestCancelGivesBackWhatIsNotBuiltOn(t *testing.T) {
	onRules(t, "1/s burst 5", func(t *testing.T, r *testrig.Rig) {
		backlog := func(want time.Duration) { t.Helper(); reserved(t, r.Limiter, 0, want*time.Second) }
		reserved(t, r.Limiter, 5, 0)
		a, b, c := reserved(t, r.Limiter, 5, 5*time.Second), reserved(t, r.Limiter, 5, 10*time.Second), reserved(t, r.Limiter, 1, 11*time.Second)
		d := reserved(t, r.Limiter, 2, 13*time.Second)
		d.Cancel()
		d.Cancel()
		backlog(11)
		b.Cancel()
		backlog(7)
		require.NoError(t, testrig.Rebuild(r.Limiter))
		a.Cancel() // c keeps its time, though the timestamp no longer shows it
		backlog(7)
		r.At(11*time.Second + 1)
		c.Cancel()
		require.EqualValues(t, 4, r.Peek("k", 0).Remaining, "its time has passed")
	})
}

func TestCancellingFromTheLastLeavesNothing(t *testing.T) {
	for _, rules := range []string{"1/s burst 2", "1/s leaky burst 2", "1/s burst 2, 2/s burst 3"} {
		onRules(t, rules, func(t *testing.T, r *testrig.Rig) {
			first, second := reserved(t, r.Limiter, 2, 0), reserved(t, r.Limiter, 2, 2*time.Second)
			second.Cancel()
			first.Cancel()
			testrig.RequireCharged(t, r.Limiter, "k", 0)
		})
	}
}

func TestCancelAfterResetFreesNothingOfLaterCalls(t *testing.T) {
	onRules(t, "1/s burst 2", func(t *testing.T, r *testrig.Rig) {
		reserved(t, r.Limiter, 2, 0)
		old := reserved(t, r.Limiter, 2, 2*time.Second)
		r.Reset("k")
		require.True(t, r.Take("k", 2).Allowed)
		old.Cancel()
		require.False(t, r.Allow("k"))

		due := reserved(t, r.Limiter, 2, 2*time.Second)
		r.At(2 * time.Second).Reset("k")
		require.True(t, r.Allow("k"))
		due.Cancel()
		testrig.RequireCharged(t, r.Limiter, "k", 1)
	})
}

func TestReservedUnitsAreNoDebtAndKeepTheirTurns(t *testing.T) {
	onRules(t, "1/s burst 2", func(t *testing.T, r *testrig.Rig) {
		taken := r.Take("k", 2)
		for i := range time.Duration(100) {
			reserved(t, r.Limiter, 1, (i+1)*time.Second)
		}
		r.Settle("k", taken, 50)
		require.EqualValues(t, 4, r.Usage("k")[0].Debt)
		// The turns keep their times, and the six units left at the last refill at the new rate.
		require.NoError(t, r.SetRules(weir.TokenBucket(2, time.Second, 4)))
		reserved(t, r.Limiter, 1, 101500*time.Millisecond)
		for period := time.Second; period < 5*time.Second; period *= 2 {
			require.NoError(t, r.SetRules(weir.TokenBucket(1, period, 4)))
			require.Zero(t, r.Usage("k")[0].Debt)
			require.Zero(t, r.Usage("k")[0].Remaining)
		}
	})
}

func TestDenialBesideEarlierReservationsChargesNothing(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, rulesOf(t, "1/s leaky burst 5")...)
		other := planOf(t, r.Limiter, r.Rules()...)
		reserved(t, r.Limiter, 1, 0)
		reserved(t, r.Limiter, 1, time.Second)
		// Each claim fits, so the first is charged and then undone.
		d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: r.Limiter, Key: "k", N: 2}, weir.Claim{Backend: other, Key: "k", N: 2})
		require.NoError(t, err)
		require.False(t, d.Allowed)
		testrig.RequireCharged(t, r.Limiter, "k", 2)
	})
}

func TestRuleAddedUnderReservationsHasNoRoomForTheirDebt(t *testing.T) {
	r := testrig.Path(weir.New).Rules(t, rulesOf(t, "1/min")...)
	taken := r.Take("k", 1)
	reserved(t, r.Limiter, 1, time.Minute)
	require.NoError(t, r.SetRules(rulesOf(t, "1/min, 1/s burst 5")...))
	r.Settle("k", taken, 1000)
	require.Equal(t, 10*time.Second, r.Usage("k")[1].ResetAfter)
}

func TestReservationIsRefusedIfAnyBucketCannotCountToItsTurn(t *testing.T) {
	r := testrig.Path(weir.New).Rules(t, rulesOf(t, "999999937/s, 1/day burst 100")...)
	reserved(t, r.Limiter, 100, 0)
	before := r.Usage("k")
	far := r.Reserve("k", 100, weir.Never)
	require.False(t, far.OK())
	require.Equal(t, before, r.Usage("k"))
}

func TestReservationUnderASmallerPlanWaitsAtTheStoredRateAndIsPacedAtItsOwn(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, rulesOf(t, "2/s leaky burst 100")...)
		small := planOf(t, r.Limiter, rulesOf(t, "1/s leaky burst 1")...)
		small.Reserve("other", 1, weir.Never) // widens the table
		require.True(t, r.Take("k", 50).Allowed)
		require.True(t, planOf(t, r.Limiter, rulesOf(t, "3/s leaky burst 100")...).Take("k", 50).Allowed)
		reserved(t, small, 1, 100*time.Second/3+1)
		reserved(t, small, 1, 103*time.Second/3+1)
	})
}

func TestReservationsTakeTheLatestTurnOfTheirBuckets(t *testing.T) {
	onRules(t, "10/s leaky burst 2, 1/s burst 4", func(t *testing.T, r *testrig.Rig) {
		for _, ms := range []time.Duration{0, 100, 200, 300, 1000, 2000} {
			reserved(t, r.Limiter, 1, ms*time.Millisecond)
		}
	})
}

func TestQueuedKeySurvivesAFlood(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Config(t, weir.Config{Rules: rulesOf(t, "1/hour leaky burst 100"), MaxKeys: 64})
		reserved(t, r.Limiter, 1, 0)
		reserved(t, r.Limiter, 1, time.Hour)
		for i := range 1000 {
			r.Take(testrig.Key("flood", i), 50)
		}
		reserved(t, r.Limiter, 1, 2*time.Hour)
	})
}

func TestReserveAllocatesNothing(t *testing.T) {
	for _, rules := range []string{"1/s burst 50", "1/s leaky", "1/s burst 50, 2/s burst 20"} {
		l, err := weir.New(weir.Config{Rules: rulesOf(t, rules), SweepInterval: -1})
		require.NoError(t, err)
		for range 100 {
			l.Reserve("k", 1, weir.Never)
		}
		require.Zero(t, testing.AllocsPerRun(100, func() { l.Reserve("k", 1, weir.Never) }), rules)
	}
}

func TestWaitersAndReservationsKeepOneOrder(t *testing.T) {
	inLobby(t, "1/s", func(t *testing.T, b *lobby) {
		b.join(1, 1, 1, 1, 1)
		b.callers[2].cancel() // nothing is reserved yet, so those behind advance
		synctest.Wait()
		reserved(t, b.Limiter, 1, 4*time.Second)
		b.join(1, 1)
		b.callers[3].cancel() // its turn is lost
		synctest.Wait()
		last := reserved(t, b.Limiter, 1, 7*time.Second)
		last.Cancel()
		b.join(1)
		b.expect(0, 1000, -1, -1, 3000, 5000, 6000, 7000)
	})
}

// A use is units that were used at a time.
type use struct {
	at time.Duration
	n  int64
}

// requireWithinBucket checks that no span holds more than the burst and its refill.
func requireWithinBucket(t *testing.T, rule weir.Rule, uses []use, seed uint64) {
	t.Helper()
	slices.SortFunc(uses, func(a, b use) int { return cmp.Compare(a.at, b.at) })
	unit, tat := rule.Period/time.Duration(rule.Limit), time.Duration(0)
	for _, u := range uses {
		tat = max(tat, u.at) + time.Duration(u.n)*unit
		require.LessOrEqual(t, tat-u.at, time.Duration(rule.Burst)*unit, "seed %d, %v at %v", seed, rule, u.at)
	}
}

func TestNoMixOfReservationsAndWaitsPassesABucket(t *testing.T) {
	sets := []string{"1/s burst 5", "1/s burst 1", "1/s burst 8, 4/s burst 3", "2/s leaky burst 6", "2/s leaky burst 6, 1/s burst 8"}
	for seed := range uint64(500 / testrig.SeedDivisor) {
		inLobby(t, sets[seed%5], func(t *testing.T, b *lobby) {
			rng, most := rand.New(rand.NewPCG(seed, 16)), slices.MinFunc(b.Rules(), func(a, b weir.Rule) int { return cmp.Compare(a.Burst, b.Burst) }).Burst
			var uses []use
			var reservations []weir.Reservation
			for range 120 {
				switch now, n, op := time.Since(b.start), 1+rng.Int64N(most), rng.IntN(20); {
				case op < 2:
					time.Sleep(time.Duration(rng.IntN(48)) * time.Second / 4)
				case op < 8:
					r := b.Reserve("k", n, weir.Never)
					reservations, uses = append(reservations, r), append(uses, use{now + r.Delay(), n})
				case op < 14 && len(uses) > 0:
					if i := max(len(uses)-1-rng.IntN(4), 0); uses[i].at >= now {
						reservations[i].Cancel()
						reservations, uses = slices.Delete(reservations, i, i+1), slices.Delete(uses, i, i+1)
					}
				case op < 17 && seed%2 == 0 && seed%5 != 4: // docs/internals/promises.md says why the last set has no waiters
					b.join(n)
				case op < 19 && len(b.callers) > 0:
					b.callers[max(len(b.callers)-1-rng.IntN(4), 0)].cancel()
				case rng.IntN(4) == 0:
					require.NoError(t, testrig.Rebuild(b.Limiter))
				}
				synctest.Wait()
			}
			for _, c := range b.callers {
				if <-c.done; c.err == nil {
					uses = append(uses, use{c.left, c.n})
				}
			}
			for _, rule := range b.Rules() {
				requireWithinBucket(t, rule, uses, seed)
			}
		})
	}
}

// The clock is the built-in one, so without the race detector this runs the code that
// ships. At a unit a day, each turn is a whole number of days away.
func TestRacingReservationsNeverShareATurn(t *testing.T) {
	const day = 24 * time.Hour
	for _, rules := range []string{"1/day token", "1/day leaky", "1/day token, 2/day burst 3"} {
		l, err := weir.New(weir.Config{Rules: rulesOf(t, rules), SweepInterval: time.Millisecond})
		require.NoError(t, err)
		var mu sync.Mutex
		turns, cancelled := map[string][]time.Duration{}, 0
		testrig.AllAtOnce(4, func(g int) {
			for i := range 20_000 {
				key := testrig.Key("k", i/20)
				r := l.Reserve(key, 1, weir.Never)
				keep := r.Delay() == 0 || (g+i)%3 != 0
				if !keep {
					r.Cancel()
				}
				if mu.Lock(); keep {
					turns[key] = append(turns[key], r.Delay().Round(day))
				} else {
					cancelled++
				}
				mu.Unlock()
			}
		})
		reused := 0
		for key, got := range turns {
			slices.Sort(got)
			require.Len(t, slices.Compact(slices.Clone(got)), len(got), "%s, key %s", rules, key)
			reused += 79 - int(got[len(got)-1]/day)
		}
		require.Greater(t, reused, cancelled/2, "most cancelled turns are given to others")
		require.NoError(t, l.Close())
	}
}
