package weir_test

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/monitor"
)

// keepRebuilding grows, sweeps and changes the rules of l's table, and blocks and
// resets keys of its own, until stop is called. None of that alters another
// key's budget. Each call of keepUp waits for every job to run once more.
func keepRebuilding(t *testing.T, l *weir.Limiter) (keepUp, stop func()) {
	rules := l.Rules()
	changed := slices.Clone(rules)
	slices.Reverse(changed)
	for i := range changed {
		if changed[i].Burst > 0 {
			changed[i].Limit *= 7
		}
	}
	jobs := []func(i int){
		func(int) { l.Sweep() },
		func(i int) { assert.NoError(t, l.SetRules([][]weir.Rule{changed, rules}[i%2]...)) },
		func(i int) {
			key := testrig.Key("blocked", i%4)
			assert.NoError(t, l.Block(key, time.Hour))
			assert.Equal(t, weir.ReasonBlocked, l.Take(key, 1).Reason)
			l.Reset(key)
			assert.True(t, l.Peek(key, 1).Allowed)
		},
		func(i int) {
			for j := range 8 {
				key := testrig.Key("growth", i%16*8+j)
				if i/16%2 == 0 {
					assert.True(t, l.Allow(key))
				} else {
					l.Reset(key)
				}
			}
		},
	}
	var wg sync.WaitGroup
	var done atomic.Bool
	runs := make([]atomic.Int64, len(jobs))
	for j, job := range jobs {
		wg.Go(func() {
			for i := 0; !done.Load(); i++ {
				job(i)
				runs[j].Add(1)
				runtime.Gosched()
			}
		})
	}
	keepUp = func() {
		for j := range runs {
			for seen := runs[j].Load(); runs[j].Load() == seen; {
				runtime.Gosched()
			}
		}
	}
	return keepUp, func() {
		done.Store(true)
		wg.Wait()
	}
}

func TestCountsAreExactWhileTheTableIsRebuilt(t *testing.T) {
	const capacity, keys, callers = 100, 6, 4
	for name, rules := range testrig.ContendedRules(capacity) {
		t.Run(name, func(t *testing.T) {
			testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
				r := p.Config(t, weir.Config{Rules: rules, MaxKeys: 2000})
				keepUp, stop := keepRebuilding(t, r.Limiter)
				var passed [keys]atomic.Int64
				for k := range keys {
					key := testrig.Key("k", k)
					testrig.AllAtOnce(callers, func(caller int) {
						for i := range capacity / 2 {
							if i == capacity/8 && caller == 0 {
								keepUp()
							}
							if i%2 == 0 && r.Allow(key) || i%2 == 1 && r.Take(key, 1).Allowed {
								passed[k].Add(1)
							}
						}
					})
				}
				stop()
				for k := range keys {
					key, n := testrig.Key("k", k), passed[k].Load()
					testrig.RequireCharged(t, r.Limiter, key, n)
					if len(rules) > 1 { // a call may be refused while another undoes its charge
						n += testrig.Drain(r.Limiter, key)
					}
					require.EqualValues(t, capacity, n)
				}
				require.Zero(t, r.Stats().Evicted)
			})
		})
	}
}

func TestTakeAllCountsAreExactWhileTheTableIsRebuilt(t *testing.T) {
	const capacity, rounds, callers = 60, 3, 4
	for name, rules := range testrig.ContendedRules(capacity) {
		t.Run(name, func(t *testing.T) {
			testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
				users := p.Config(t, weir.Config{Rules: rules, MaxKeys: 2000})
				global := p.Rules(t, weir.TokenBucket(1, time.Hour, 2*capacity+10))
				keepUp, stop := keepRebuilding(t, users.Limiter)
				defer stop()
				for round := range rounds {
					tenant := testrig.Key("tenant", round)
					user := func(i int) string { return testrig.Key(tenant+"/user", i) }
					var passed [callers]int64
					take := func(i int) bool {
						claims := []weir.Claim{
							{Backend: users.Limiter, Key: user(i), N: 1},
							{Backend: global.Limiter, Key: tenant, N: 2},
							{Backend: users.Limiter, Key: tenant, N: 1},
						}
						if i%2 == 1 {
							slices.Reverse(claims)
						}
						d, err := weir.TakeAll(t.Context(), claims...)
						assert.NoError(t, err)
						if d.Allowed {
							passed[i]++
						}
						return d.Allowed
					}
					testrig.AllAtOnce(callers, func(i int) {
						for call := range capacity / 2 {
							if take(i); call == capacity/8 && i == 0 {
								keepUp()
							}
						}
					})
					for range capacity {
						if !take(0) {
							break
						}
					}
					var total int64
					for i, n := range passed {
						testrig.RequireCharged(t, users.Limiter, user(i), n)
						total += n
					}
					require.EqualValues(t, capacity, total)
					testrig.RequireCharged(t, users.Limiter, tenant, capacity)
					testrig.RequireCharged(t, global.Limiter, tenant, 2*capacity)
				}
			})
		})
	}
}

func TestSettleIsExactWhileTheTableIsRebuilt(t *testing.T) {
	const callers, calls = 4, 100
	testrig.OnEveryAlgorithm(t, 10_000, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := p.Config(t, weir.Config{Rules: []weir.Rule{rule}, MaxKeys: 2000})
		keepUp, stop := keepRebuilding(t, r.Limiter)
		defer stop()
		testrig.AllAtOnce(callers, func(caller int) {
			for i := range calls {
				d := r.Take("a", 5)
				if i%20 == 0 && caller == 0 {
					keepUp()
				}
				r.Settle("a", d, 2)
				r.Settle("a", d, -4)
			}
		})
		testrig.RequireCharged(t, r.Limiter, "a", 3*callers*calls)
	})
}

func TestTenThousandGoroutines(t *testing.T) {
	const goroutines, capacity = 10_000, 3000
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.TokenBucket(1, time.Hour, capacity))
		var done atomic.Bool
		var sweeper sync.WaitGroup
		sweeper.Go(func() {
			for !done.Load() {
				r.Sweep()
				runtime.Gosched()
			}
		})
		var passed atomic.Int64
		testrig.AllAtOnce(goroutines, func(i int) {
			if r.Allow("shared") {
				passed.Add(1)
			}
			assert.True(t, r.Allow(testrig.Key("own", i)))
			r.Allow(testrig.Key("gone", i))
			r.Reset(testrig.Key("gone", i)) // work for the sweeper
		})
		done.Store(true)
		sweeper.Wait()
		require.EqualValues(t, capacity, passed.Load())
		for i := range goroutines {
			require.EqualValues(t, capacity-1, r.Peek(testrig.Key("own", i), 1).Remaining)
		}
		require.Equal(t, goroutines+1, r.Len())
	})
}

// Tests in other packages rely on this to reach the assembly.
func TestCalibrateLeavesALimiterOnTheCounter(t *testing.T) {
	if !weir.CanCalibrate() {
		t.Skip("this machine has no time-stamp counter that can be measured")
	}
	for _, rule := range testrig.EveryAlgorithm(5, time.Hour) {
		l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}, MaxKeys: 1000, SweepInterval: -1})
		require.NoError(t, err)
		require.False(t, l.IsCalibrated())
		testrig.Calibrate(l)
		require.True(t, l.IsCalibrated(), rule)
	}
}

// Without the race detector this takes the assembly, where there is any. Keys
// are of both kinds of hash, and the collector frees the arrays left behind.
func TestCountsAreExactOnTheBuiltInClock(t *testing.T) {
	const capacity, keys, callers = 2000, 20, 4
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, 12*time.Hour, capacity)}, MaxKeys: 2000})
	require.NoError(t, err)
	defer l.Close()
	for start := time.Now(); time.Since(start) < 15*time.Millisecond; {
		l.Peek("calibrate", 1)
	}
	keepUp, stop := keepRebuilding(t, l)
	defer stop()
	for k := range keys {
		key := testrig.Key("client-", k)[k%2*4:]
		var passed atomic.Int64
		testrig.AllAtOnce(callers, func(caller int) {
			for i := range capacity / 2 {
				if i%100 == 0 && caller == 0 {
					keepUp()
				} else if i == capacity/8 && caller == 1 {
					runtime.GC()
				}
				if i%2 == 0 && l.Allow(key) || i%2 == 1 && l.Take(key, 1).Allowed {
					passed.Add(1)
				}
			}
		})
		require.EqualValues(t, capacity, passed.Load(), key)
	}
}

// Each new key gets two calls, drawn in turn by two callers. The one that read
// the clock first may charge last, and must still find its unit.
func TestBuiltInClockDeniesNothingFalsely(t *testing.T) {
	for _, rule := range testrig.EveryAlgorithm(2, time.Hour) {
		t.Run(rule.Algorithm.String(), func(t *testing.T) {
			l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}})
			require.NoError(t, err)
			defer l.Close()
			for start := time.Now(); time.Since(start) < 15*time.Millisecond; {
				l.Peek("calibrate", 1)
			}
			var next, denied atomic.Int64
			testrig.AllAtOnce(2, func(int) {
				for i := next.Add(1) - 1; i < 20_000; i = next.Add(1) - 1 {
					if !l.Allow(testrig.Key("k", int(i/2))) {
						denied.Add(1)
					}
				}
			})
			require.Zero(t, denied.Load())
		})
	}
}

func TestLenNeverExceedsMaxKeys(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, policy := range []weir.FullPolicy{weir.EvictLeastUsed, weir.DenyNewKeys} {
			for _, maxKeys := range []int{1, 7, 100, 2049} {
				r := p.Config(t, weir.Config{Rules: []weir.Rule{weir.FixedWindow(5, time.Hour)}, MaxKeys: maxKeys, WhenFull: policy})
				var passed atomic.Int64
				const callers = 4
				calls := maxKeys/2 + 200
				testrig.AllAtOnce(callers, func(caller int) {
					for i := range calls {
						if r.Allow(testrig.Key("k", i*callers+caller)) {
							passed.Add(1)
						}
						if n := r.Len(); n > maxKeys {
							t.Errorf("Len is %d with MaxKeys %d", n, maxKeys)
							return
						}
					}
				})
				st := r.Stats()
				if policy == weir.DenyNewKeys {
					require.EqualValues(t, maxKeys, passed.Load())
					require.EqualValues(t, callers*calls-maxKeys, st.RefusedFull)
				} else {
					require.EqualValues(t, callers*calls, passed.Load())
					require.EqualValues(t, callers*calls-st.Keys, st.Evicted)
				}
			}
		}
	})
}

// A refund is dropped if the charges might lie in two windows.
func TestFastClaimsOnOneLimiterAreChargedAtOneTime(t *testing.T) {
	const burst = 1000
	bucket := weir.TokenBucket(1, time.Hour, burst)
	for _, rules := range [][]weir.Rule{{bucket}, {weir.FixedWindow(1e6, time.Hour), bucket}} {
		l, err := weir.New(weir.Config{Rules: rules, SweepInterval: -1})
		require.NoError(t, err)
		claims := []weir.Claim{{Backend: l, Key: "a", N: 1}, {Backend: l, Key: "b", N: 2}, {Backend: l, Key: "c", N: 3}}
		for _, c := range claims {
			require.True(t, l.Allow(c.Key))
		}
		var fast int64
		for range 100 {
			var d weir.Decision
			each := make([]weir.Decision, len(claims))
			if !weir.TakeAllFast(&d, each, claims) {
				continue
			}
			fast++
			for i, c := range claims {
				require.Equal(t, d.UnixNano, each[i].UnixNano, c.Key)
				require.Equal(t, burst-1-fast*c.N, each[i].Remaining, c.Key)
			}
		}
		require.Positive(t, fast)
	}
}

func TestStressGatewayRequestsAreCountedExactly(t *testing.T) {
	weir.StressGatewayRequests(t, func(l *weir.Limiter) (weir.Backend, func() weir.MonitorCounts) {
		m, err := monitor.New(l, monitor.Config{})
		require.NoError(t, err)
		return m, func() weir.MonitorCounts {
			s := m.Snapshot()
			counts := weir.MonitorCounts{Refunds: s.Refunds}
			for _, rule := range s.Rules {
				counts.Allowed += rule.Allowed
				counts.Denied += rule.Denied.Total()
			}
			return counts
		}
	})
}
