package weir

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These scenes race the kernel's claims, mixes of rules and changes of rate. They run as
// those of stress_test.go do.

// heldUnits returns the units that each rule of l holds of a key. A bucket's are rounded to
// the nearest, so the sliver that an undo leaves does not count.
func heldUnits(l *Limiter, key string) (units []int64) {
	rules := l.Rules()
	for i, d := range l.Usage(key) {
		held := d.Limit - d.Remaining + d.Debt
		if rule := rules[i]; rule.Burst > 0 {
			each := rule.Period / time.Duration(rule.Limit)
			held = int64((d.ResetAfter + each/2) / each)
		}
		units = append(units, held)
	}
	return units
}

// MonitorCounts are a monitor's totals.
type MonitorCounts struct{ Allowed, Denied, Refunds int64 }

// A Monitoring returns a monitor of l, and a function that reads it. This package cannot
// import package monitor.
type Monitoring func(l *Limiter) (Backend, func() MonitorCounts)

// A stressLimit is a monitored plan.
type stressLimit struct {
	Backend
	plan   *Limiter
	counts func() MonitorCounts
}

// newStressLimit returns a plan of l that has twice its limits.
func newStressLimit(r *stressRound, l *Limiter, watch Monitoring) stressLimit {
	rules := l.Rules()
	for i := range rules {
		rules[i].Limit *= 2
	}
	monitor, counts := watch(l)
	b, err := WithRules(monitor, rules...)
	require.NoError(r, err)
	return stressLimit{b, wrapperOf(b).observed(), counts}
}

// StressGatewayRequests has each request claim a call, an estimate of tokens, a stream and a
// share of one ceiling, and then settle the tokens and release the stream. Every key runs out
// of calls, and in odd rounds the ceiling runs out too.
func StressGatewayRequests(t *testing.T, watch Monitoring) {
	const capacity, calls, estimate, cost = 8, 10, 5, 2
	clock := newStressClock()
	sets := map[string][]Rule{"gateway": {TokenBucket(1, stressDay, capacity)}}
	stressScene{keys: 100, maxKeys: 2000, capacity: capacity, sets: sets, patience: 3, play: func(r *stressRound) bool {
		most := int64(capacity*len(r.keys)) >> (r.number % 2)
		limit := func(rules ...Rule) stressLimit { return newStressLimit(r, clock.limiter(r.T, rules, 2000), watch) }
		requests := newStressLimit(r, r.l, watch)
		tokens := limit(TokenBucket(1, stressDay, 100), Calendar(100, Month, nil))
		streams, ceiling := limit(Concurrency(4, stressDay)), limit(TokenBucket(1, time.Hour, estimate*most))
		limits := []stressLimit{requests, tokens, streams, ceiling}
		var wereFast atomic.Int64
		r.race(calls*len(r.keys), func(i int) {
			if i%37 == 0 {
				l, idle := limits[i/37%len(limits)].plan, stressKeys()[len(r.keys)+i]
				l.Settle(idle, l.Take(idle, 1), -1)
				l.Sweep()
			}
			k := i / calls
			key := r.keys[k]
			claims := []Claim{
				{Backend: requests.Backend, Key: key, N: 1}, {Backend: tokens.Backend, Key: key, N: estimate},
				{Backend: streams.Backend, Key: key, N: 1}, {Backend: ceiling.Backend, N: estimate},
			}
			var d Decision
			var each [4]Decision
			if i%2 == 0 && takeAllFast(&d, each[:], claims) { // as TakeEach begins
				wereFast.Add(1)
			} else if d, err := TakeEach(r.Context(), each[:], claims...); !assert.NoError(r, err) || !d.Allowed {
				return
			}
			r.counts[k].passed.Add(1)
			assert.NoError(r, tokens.SettleContext(r.Context(), key, each[1], cost-estimate))
			assert.NoError(r, streams.SettleContext(r.Context(), key, each[2], -1))
		})
		var passed, denials int64
		for k, key := range r.keys {
			n := r.counts[k].passed.Load()
			require.LessOrEqual(r, n, int64(capacity), "wrong count")
			require.Equal(r, []int64{n}, heldUnits(requests.plan, key), "wrong count of requests")
			require.Equal(r, []int64{cost * n, cost * n}, heldUnits(tokens.plan, key), "wrong count of tokens")
			require.Equal(r, []int64{0}, heldUnits(streams.plan, key), "wrong count of streams")
			passed += n
		}
		require.LessOrEqual(r, passed, most, "wrong count")
		require.Equal(r, []int64{estimate * passed}, heldUnits(ceiling.plan, ""), "wrong count under the ceiling")
		for i, refunds := range []int64{0, passed, passed, 0} {
			got := limits[i].counts()
			require.Equal(r, MonitorCounts{passed, got.Denied, refunds}, got, "wrong count in monitor %d", i)
			require.NoError(r, checkTable(limits[i].plan), "wrong table")
			denials += got.Denied
		}
		// One or two of a refused request's claims are denied, and never those on tokens or streams.
		refused := int64(calls*len(r.keys)) - passed
		require.Equal(r, denials, requests.counts().Denied+ceiling.counts().Denied, "wrong count of denials")
		require.True(r, refused <= denials && denials <= 2*refused, "wrong count: %d denials in %d refused requests", denials, refused)
		return wereFast.Load() > passed/8 && tokens.plan.Stats().Swept > 0 && arrayOf(tokens.plan, "").Len() > len(r.keys)/4
	}}.run(t)
}

// Every call is under another plan than the key's last, so its buckets move to new pairs. With
// no sweeps and no new keys, only wear can replace the array.
func TestStressKeysThatKeepChangingRateLoseNoCharge(t *testing.T) {
	const capacity, calls = 60, 70
	sets := stressBuckets(capacity)
	sets["window+bucket"] = []Rule{FixedWindow(capacity+5, stressDay), TokenBucket(1, stressDay, capacity)}
	for name, sweeps := range map[string]bool{"swept": true, "worn": false} {
		t.Run(name, stressScene{keys: 12, maxKeys: 2000, capacity: capacity, sets: sets, patience: 3, play: func(r *stressRound) bool {
			r.shareAmong(3 + r.number%3)
			r.callEach(1)
			before := arrayOf(r.l, "")
			var metMoves atomic.Bool
			r.race(calls*len(r.keys), func(i int) {
				if i%29 == 0 {
					metMoves.CompareAndSwap(false, arrayOf(r.l, "").hasMoves())
					if sweeps {
						r.sweepIdleKey(i)
					}
				}
				k := i / 4 % len(r.keys)
				r.counts[k].calls.Add(2) // since each plan has three in a row
				r.call(k)
			})
			r.plans.Store(nil)
			r.callEach(capacity)
			r.requireExact()
			return metMoves.Load() && (sweeps && r.l.Stats().Swept > 0 || !sweeps && before.isWorn() && arrayOf(r.l, "") != before)
		}}.run)
	}
}

// stressMixes returns sets of rules that admit n at once. The tightest is not the first, so
// racing calls have charges to undo.
func stressMixes(n int64) map[string][]Rule {
	bucket, log := TokenBucket(1, stressDay, n), SlidingLog(n, stressDay)
	looseBucket, looseLog := TokenBucket(1, 20*time.Hour, n+5), SlidingLog(n+5, stressDay)
	fixed, sliding, month := FixedWindow(n+5, stressDay), SlidingWindow(n+5, stressDay), Calendar(n+5, Month, nil)
	return map[string][]Rule{
		"bucket+log": {looseBucket, log},
		"log+bucket": {looseLog, bucket},
		"five":       {looseBucket, fixed, sliding, month, bucket},
		"six":        {looseBucket, looseLog, fixed, bucket, sliding, month},
	}
}

func TestStressMixesOfRulesLoseNoCharge(t *testing.T) {
	const capacity, calls = 12, 16
	stressScene{keys: 100, maxKeys: 2000, capacity: capacity, sets: stressMixes(capacity), patience: 3, play: func(r *stressRound) bool {
		if r.number%4 == 3 {
			r.shareAmong(2)
		}
		r.call(0)
		before := arrayOf(r.l, "").Len()
		r.race(calls*len(r.keys), func(i int) {
			if i%67 == 0 {
				r.sweepIdleKey(i)
			}
			r.call(i / calls)
		})
		r.plans.Store(nil)
		r.callEach(capacity)
		r.requireExact()
		for k := range r.keys {
			require.EqualValues(r, capacity, r.counts[k].passed.Load(), "wrong count")
		}
		return r.l.Stats().Swept > 0 && arrayOf(r.l, "").Len() > before
	}}.run(t)
}

// A Peek finds every call that passed before it began, and none that began after it ended.
func TestStressPeekSeesTheCallsAroundItAndChargesNothing(t *testing.T) {
	const capacity, calls = 20, 60
	sets := stressRules(capacity, stressDay)
	sets["five"] = stressMixes(capacity)["five"]
	stressScene{keys: 20, maxKeys: 2000, capacity: capacity, sets: sets, play: func(r *stressRound) bool {
		var allowed, denied atomic.Bool
		r.race(calls*len(r.keys), func(i int) {
			k := i / calls
			if i%97 == 0 {
				r.sweepIdleKey(i)
			}
			if i%3 != 0 {
				r.call(k)
				return
			}
			least := r.counts[k].passed.Load()
			d := r.l.Peek(r.keys[k], 1)
			most := r.counts[k].calls.Load()
			if r.rules[d.RuleIndex].Burst > 0 { // a time that trails the last charge rounds up
				most++
			}
			if d.Remaining > capacity-least || d.Limit-d.Remaining > most || d.Allowed != (d.Remaining > 0) {
				r.Errorf("wrong count: Peek gave %+v after %d passes and at most %d calls", d, least, most)
			}
			allowed.CompareAndSwap(false, d.Allowed && least > 0)
			denied.CompareAndSwap(false, !d.Allowed)
		})
		r.requireExact()
		return allowed.Load() && denied.Load()
	}}.run(t)
}
