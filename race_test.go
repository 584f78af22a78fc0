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
)

// contendedRules returns each algorithm alone, and stacks whose tightest rule
// comes last, so that racing calls have charges to undo. Each set admits n.
func contendedRules(n int64) map[string][]weir.Rule {
	tight, loose := everyAlgorithm(n, time.Hour), everyAlgorithm(n+3, time.Hour)
	sets := map[string][]weir.Rule{
		"bucket+fixed":       {loose[0], tight[2]},
		"windows+bucket":     {loose[2], loose[3], tight[0]},
		"log+bucket+sliding": {loose[4], loose[1], tight[3]},
		"eight":              append(slices.Clone(loose), tight[2:]...),
	}
	for _, r := range tight {
		sets[r.Algorithm.String()] = []weir.Rule{r}
	}
	for _, rules := range sets {
		for i := range rules {
			rules[i].Name = numberedKey("r", i)
		}
	}
	return sets
}

// keepMoving grows, sweeps and changes the rules of l's table, and blocks and
// resets keys of its own, until stop is called. None of that alters another
// key's budget. Each call of keepUp waits for every job to run once more.
func keepMoving(t *testing.T, l *weir.Limiter) (keepUp, stop func()) {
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
			key := numberedKey("blocked", i%4)
			assert.NoError(t, l.Block(key, time.Hour))
			assert.Equal(t, weir.ReasonBlocked, l.Take(key, 1).Reason)
			l.Reset(key)
			assert.True(t, l.Peek(key, 1).Allowed)
		},
		func(i int) {
			for j := range 8 {
				key := numberedKey("growth", i%16*8+j)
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

// requireCharged checks that every rule holds exactly that many units of key.
func requireCharged(t *testing.T, l *weir.Limiter, key string, units int64) {
	t.Helper()
	for _, d := range l.Usage(key) {
		require.Equal(t, units, d.Limit-d.Remaining, "key %q, rule %q", key, d.Rule)
	}
}

func TestCountsAreExactWhileTheTableMoves(t *testing.T) {
	const capacity, keys, callers = 100, 6, 4
	for name, rules := range contendedRules(capacity) {
		t.Run(name, func(t *testing.T) {
			onBothPaths(t, func(t *testing.T, p rigPath) {
				r := p.config(t, weir.Config{Rules: rules, MaxKeys: 2000})
				keepUp, stop := keepMoving(t, r.Limiter)
				var passed [keys]atomic.Int64
				for k := range keys {
					key := numberedKey("k", k)
					allAtOnce(callers, func(caller int) {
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
					key, n := numberedKey("k", k), passed[k].Load()
					requireCharged(t, r.Limiter, key, n)
					if len(rules) > 1 { // a call may be refused while another undoes its charge
						n += drainKey(r.Limiter, key)
					}
					require.EqualValues(t, capacity, n)
				}
				require.Zero(t, r.Stats().Evicted)
			})
		})
	}
}

func TestTakeAllCountsAreExactWhileTheTableMoves(t *testing.T) {
	const capacity, rounds, callers = 60, 3, 4
	for name, rules := range contendedRules(capacity) {
		t.Run(name, func(t *testing.T) {
			onBothPaths(t, func(t *testing.T, p rigPath) {
				users := p.config(t, weir.Config{Rules: rules, MaxKeys: 2000})
				global := p.rules(t, weir.TokenBucket(1, time.Hour, 2*capacity+10))
				keepUp, stop := keepMoving(t, users.Limiter)
				defer stop()
				for round := range rounds {
					tenant := numberedKey("tenant", round)
					user := func(i int) string { return numberedKey(tenant+"/user", i) }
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
					allAtOnce(callers, func(i int) {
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
						requireCharged(t, users.Limiter, user(i), n)
						total += n
					}
					require.EqualValues(t, capacity, total)
					requireCharged(t, users.Limiter, tenant, capacity)
					requireCharged(t, global.Limiter, tenant, 2*capacity)
				}
			})
		})
	}
}

func TestSettleIsExactWhileTheTableMoves(t *testing.T) {
	const callers, calls = 4, 100
	onEveryAlgorithm(t, 10_000, time.Hour, func(t *testing.T, p rigPath, rule weir.Rule) {
		r := p.config(t, weir.Config{Rules: []weir.Rule{rule}, MaxKeys: 2000})
		keepUp, stop := keepMoving(t, r.Limiter)
		defer stop()
		allAtOnce(callers, func(caller int) {
			for i := range calls {
				d := r.Take("a", 5)
				if i%20 == 0 && caller == 0 {
					keepUp()
				}
				r.Settle("a", d, 2)
				r.Settle("a", d, -4)
			}
		})
		requireCharged(t, r.Limiter, "a", 3*callers*calls)
	})
}

func TestTenThousandGoroutines(t *testing.T) {
	const goroutines, capacity = 10_000, 3000
	onBothPaths(t, func(t *testing.T, p rigPath) {
		r := p.rules(t, weir.TokenBucket(1, time.Hour, capacity))
		var done atomic.Bool
		var sweeper sync.WaitGroup
		sweeper.Go(func() {
			for !done.Load() {
				r.Sweep()
				runtime.Gosched()
			}
		})
		var passed atomic.Int64
		allAtOnce(goroutines, func(i int) {
			if r.Allow("shared") {
				passed.Add(1)
			}
			assert.True(t, r.Allow(numberedKey("own", i)))
			r.Allow(numberedKey("gone", i))
			r.Reset(numberedKey("gone", i)) // work for the sweeper
		})
		done.Store(true)
		sweeper.Wait()
		require.EqualValues(t, capacity, passed.Load())
		for i := range goroutines {
			require.EqualValues(t, capacity-1, r.Peek(numberedKey("own", i), 1).Remaining)
		}
		require.Equal(t, goroutines+1, r.Len())
	})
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
	keepUp, stop := keepMoving(t, l)
	defer stop()
	for k := range keys {
		key := numberedKey("client-", k)[k%2*4:]
		var passed atomic.Int64
		allAtOnce(callers, func(caller int) {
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
	for _, rule := range everyAlgorithm(2, time.Hour) {
		t.Run(rule.Algorithm.String(), func(t *testing.T) {
			l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}})
			require.NoError(t, err)
			defer l.Close()
			for start := time.Now(); time.Since(start) < 15*time.Millisecond; {
				l.Peek("calibrate", 1)
			}
			var next, denied atomic.Int64
			allAtOnce(2, func(int) {
				for i := next.Add(1) - 1; i < 20_000; i = next.Add(1) - 1 {
					if !l.Allow(numberedKey("k", int(i/2))) {
						denied.Add(1)
					}
				}
			})
			require.Zero(t, denied.Load())
		})
	}
}

func TestLenNeverExceedsMaxKeys(t *testing.T) {
	onBothPaths(t, func(t *testing.T, p rigPath) {
		for _, policy := range []weir.FullPolicy{weir.EvictLeastUsed, weir.DenyNewKeys} {
			for _, maxKeys := range []int{1, 7, 100, 2049} {
				r := p.config(t, weir.Config{Rules: []weir.Rule{weir.FixedWindow(5, time.Hour)}, MaxKeys: maxKeys, WhenFull: policy})
				var passed atomic.Int64
				const callers = 4
				calls := maxKeys/2 + 200
				allAtOnce(callers, func(caller int) {
					for i := range calls {
						if r.Allow(numberedKey("k", i*callers+caller)) {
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
