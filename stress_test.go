package weir

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// These tests race real threads on the built-in clock. Without the race detector
// that runs the assembly, which the tests that stop goroutines cannot do.

var stressFor = flag.Duration("stress", 300*time.Millisecond, "time for each stress test, shared among its sets of rules")

const stressDay = 24 * time.Hour

// stressKeys are of 8 to 16 bytes and of more by turns, as those hash differently.
var stressKeys = sync.OnceValue(func() (keys []string) {
	for i := range 4096 {
		keys = append(keys, fmt.Sprintf("%0*d", 8+i%9+i%2*9, i))
	}
	return keys
})

// stressRules returns each algorithm alone, and stacks whose tightest rule is
// last, so that racing calls have charges to undo. Each set admits n at once.
func stressRules(n int64, period time.Duration) map[string][]Rule {
	all := func(prefix string, n int64) []Rule {
		rules := []Rule{TokenBucket(1, period, n), LeakyBucket(1, period, n), FixedWindow(n, period), SlidingWindow(n, period), SlidingLog(n, period)}
		for i, r := range rules {
			rules[i] = r.Named(prefix + r.Algorithm.String())
		}
		return rules
	}
	tight, loose := all("", n), all("loose ", n+5)
	sets := map[string][]Rule{
		"bucket+fixed":   {loose[0], tight[2]},
		"windows+bucket": {loose[2], loose[3], tight[0]},
		"log+sliding":    {loose[4], tight[3]},
	}
	for _, r := range tight {
		sets[r.Name] = []Rule{r}
	}
	return sets
}

// A stressScene is played in many rounds, each on new limiters.
type stressScene struct {
	keys, maxKeys int
	capacity      int64
	period        time.Duration     // 0 means a day
	sets          map[string][]Rule // nil means stressRules
	// On a busy machine threads seldom run at once. A scene then goes on for up to
	// this many more shares of time, until callers have alternated 20,000 times.
	patience time.Duration
	// play reports whether the round took the path that the scene is about.
	play func(r *stressRound) bool
}

type stressRound struct {
	*testing.T
	number   int
	rules    []Rule
	capacity int64
	l, other *Limiter                   // TakeAll claims a key in both
	plans    atomic.Pointer[[]*Limiter] // if set, these make l's calls by turns
	keys     []string
	counts   []struct{ calls, passed atomic.Int64 }
	takesAll bool
	undoes   bool         // a call may be refused while another undoes a partial charge
	startAt  int64        // the callers wait for this Unix time
	giveUp   time.Time    // when they stop waiting to run at once
	turns    atomic.Int64 // times that a caller drew a number after another caller
}

func (s stressScene) run(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 2)))
	if s.period == 0 {
		s.period = stressDay
	}
	sets, clock := stressRules(s.capacity, s.period), newStressClock()
	if s.sets != nil {
		sets = s.sets
	}
	share, least := *stressFor/time.Duration(len(sets)), 6
	if info, ok := debug.ReadBuildInfo(); testing.Short() || ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		share, least, s.patience, s.keys = share/5, 3, 0, min(s.keys, 256)
	}
	for name, rules := range sets {
		t.Run(name, func(t *testing.T) {
			start, turns := time.Now(), int64(0)
			giveUp := start.Add(share + s.patience*share)
			// A slow machine may need longer still for a round that counts.
			for n, counted := 0, 0; n < least || counted == 0 || time.Since(start) < share || turns < 20_000 && time.Now().Before(giveUp); n++ {
				require.True(t, counted > 0 || time.Since(start) < 2*time.Minute, "none of %d rounds took the rare path with a calibrated clock", n)
				r := &stressRound{T: t, number: n, rules: rules, capacity: s.capacity, keys: stressKeys()[:s.keys], takesAll: n%3 == 2}
				r.undoes, r.giveUp = r.takesAll || len(rules) > 1, giveUp
				r.counts = make([]struct{ calls, passed atomic.Int64 }, s.keys)
				r.l, r.other = clock.limiter(t, rules, s.maxKeys), clock.limiter(t, rules, 2000)
				if s.play(r) && clock.isReady(r.l) {
					counted++
				}
				if turns += r.turns.Load(); t.Failed() {
					t.Fatalf("in round %d", n)
				}
			}
		})
	}
}

// race has two to four callers draw the numbers below n in turn, which keeps
// them on the same keys, and then checks the tables.
func (r *stressRound) race(n int, work func(i int)) {
	var wg sync.WaitGroup
	var beat, next atomic.Int64
	var together atomic.Bool
	for range max(2, r.number%5) {
		wg.Go(func() {
			// A round is over sooner than a second core wakes, so wait until another
			// caller's beats keep falling between this one's.
			for last, heard := int64(0), 0; n > 0 && !together.Load() && time.Now().Before(r.giveUp); {
				if last++; beat.Add(1) != last {
					last, heard = beat.Load(), heard+1
					together.CompareAndSwap(false, heard > 30)
				}
			}
			for stressNow(r.l) < r.startAt {
				continue
			}
			turns := int64(0)
			for last, i := -1, int(next.Add(1))-1; i < n; last, i = i, int(next.Add(1))-1 {
				if work(i); i != last+1 {
					turns++
				}
			}
			r.turns.Add(turns)
		})
	}
	wg.Wait()
	// Usage read at a time that trails the last charge would be one too high.
	for end := stressNow(r.l) + 2*tsc.MaxLag; stressNow(r.l) < end; {
		continue
	}
	for _, l := range []*Limiter{r.l, r.other} {
		require.NoError(r, checkTable(l), "wrong table")
		_, err := checkTags(l)
		require.NoError(r, err, "wrong table")
	}
}

// call asks for one unit of key k, by Allow, AllowBatch, Take or TakeAll as the round has it.
func (r *stressRound) call(k int) (allowed bool) {
	key, nth := r.keys[k], r.counts[k].calls.Add(1)
	switch l := r.caller(nth); {
	case r.takesAll:
		claims := []Claim{{Backend: l, Key: key, N: 1}, {Backend: r.other, Key: key, N: 1}}
		d, err := TakeAll(r.Context(), claims[nth%2], claims[1-nth%2])
		allowed = assert.NoError(r, err) && d.Allowed
	case r.number%3 == 1:
		allowed = l.Take(key, 1).Allowed
	case r.number%2 == 1:
		var one [1]bool
		l.AllowBatch(one[:], []string{key})
		allowed = one[0]
	default:
		allowed = l.Allow(key)
	}
	if allowed {
		r.counts[k].passed.Add(1)
	}
	return allowed
}

// caller returns who makes a key's nth call. Each plan makes three in a row, since the
// fast path needs a bucket that is at the caller's rate.
func (r *stressRound) caller(nth int64) *Limiter {
	if plans := r.plans.Load(); plans != nil {
		return (*plans)[int(nth/3)%len(*plans)]
	}
	return r.l
}

// shareAmong has l and n-1 new plans make the calls. Each plan holds one unit fewer than
// the last, and has a rate of its own.
func (r *stressRound) shareAmong(n int) {
	plans := []*Limiter{r.l}
	for len(plans) < n {
		rules := plans[len(plans)-1].Rules()
		for i := range rules {
			if rule := &rules[i]; rule.Burst > 0 {
				rule.Limit, rule.Burst = rule.Limit+1, rule.Burst-1
			} else {
				rule.Limit--
			}
		}
		plan, err := r.l.WithRules(rules...)
		if !assert.NoError(r, err) {
			return
		}
		plans = append(plans, plan)
	}
	r.plans.Store(&plans)
}

// sweepIdleKey leaves something for a sweep to drop, and sweeps.
func (r *stressRound) sweepIdleKey(i int) {
	idle := stressKeys()[len(r.keys)+i]
	r.l.Settle(idle, r.l.Take(idle, 1), -1)
	r.l.Sweep()
}

// callEach makes n calls on every key, one at a time.
func (r *stressRound) callEach(n int64) {
	for i := range int(n) * len(r.keys) {
		r.call(i % len(r.keys))
	}
}

func (r *stressRound) reset(k int) {
	r.l.Reset(r.keys[k])
	r.other.Reset(r.keys[k])
}

// requireUsage checks the units that every rule holds of key k. An undo leaves a
// bucket a sliver that may have refilled meanwhile, which rounds up to a unit.
func (r *stressRound) requireUsage(k int, least, most int64) {
	usage := r.l.Usage(r.keys[k])
	if r.takesAll {
		usage = append(usage, r.other.Usage(r.keys[k])...)
	}
	for i, d := range usage {
		used := d.Limit - d.Remaining
		if sliver := r.undoes && r.rules[i%len(r.rules)].Burst > 0 && used == most+1; used < least || used > most && !sliver {
			r.Fatalf("wrong count in round %d: rule %q holds %d of key %q, want %d to %d", r.number, d.Rule, used, r.keys[k], least, most)
		}
	}
}

// requireExact checks that each key passed what fits, and was charged for just that.
func (r *stressRound) requireExact() {
	for k := range r.keys {
		passed, want := r.counts[k].passed.Load(), min(r.counts[k].calls.Load(), r.capacity)
		if passed > want || passed < want && !r.undoes {
			r.Fatalf("wrong count in round %d: key %q passed %d times, want %d", r.number, r.keys[k], passed, want)
		}
		r.requireUsage(k, passed, passed)
	}
}

func TestStressFirstCallsOfAKeyShareOneBudget(t *testing.T) {
	for name, maxKeys := range map[string]int{"mostly empty shards": 0, "one shard": 2000} {
		t.Run(name, stressScene{keys: 1900, maxKeys: maxKeys, capacity: 1, patience: 15, play: func(r *stressRound) bool {
			r.race(2*len(r.keys), func(i int) { r.call(i / 2) })
			r.requireExact()
			if !r.undoes { // a key whose only charge was undone may be dropped
				require.Equal(r, len(r.keys), r.l.Len(), "wrong count of keys")
			}
			displaced, _ := checkTags(r.l)
			return displaced > 0
		}}.run)
	}
}

// All the keys start probing at the array's end, so they form one run that wraps.
func TestStressNeighboursKeepTheirOwnBudgets(t *testing.T) {
	stressScene{keys: 256, maxKeys: 2000, capacity: 2, play: func(r *stressRound) bool {
		r.keys = slices.DeleteFunc(slices.Clone(stressKeys()), func(key string) bool { return !probesFromTheEnd(r.l, key) })
		r.keys = r.keys[:min(len(r.keys), len(r.counts))&^1]
		r.race(3*len(r.keys), func(i int) { r.call(i/6*2 + [...]int{0, 1, 1, 0, 0, 1}[i%6]) })
		r.requireExact()
		displaced, _ := checkTags(r.l)
		return displaced > len(r.keys)/2
	}}.run(t)
}

func TestStressGrowthLosesNoCharge(t *testing.T) {
	stressScene{keys: 300, maxKeys: 2000, capacity: 50, play: func(r *stressRound) bool {
		r.call(0)
		before := r.l.Stats().Bytes
		r.race(2*len(r.keys), func(i int) { r.call([...]int{i / 2, i / 128}[i%2]) })
		r.requireExact()
		return r.l.Stats().Bytes > before
	}}.run(t)
}

func TestStressSweepsLoseNoCharge(t *testing.T) {
	stressScene{keys: 40, maxKeys: 2000, capacity: 40, play: func(r *stressRound) bool {
		r.race(50*len(r.keys), func(i int) {
			if i%67 == 0 { // seldom, or all would be sweeping
				r.sweepIdleKey(i)
			} else {
				r.call(i / 50)
			}
		})
		r.requireExact()
		return r.l.Stats().Swept > 0
	}}.run(t)
}

// Each batch has three calls on one key and one on the next, while shards grow and are swept.
func TestStressBatchesShareEachBudget(t *testing.T) {
	stressScene{keys: 100, maxKeys: 2000, capacity: 14, play: func(r *stressRound) bool {
		var split atomic.Bool
		r.takesAll, r.undoes = false, len(r.rules) > 1
		r.race(5*len(r.keys), func(i int) {
			if i%67 == 0 {
				r.sweepIdleKey(i)
			}
			k, next := i/5, (i/5+1)%len(r.keys)
			var allowed [4]bool
			r.l.AllowBatch(allowed[:], []string{r.keys[k], r.keys[next], r.keys[k], r.keys[k]})
			for j, key := range [...]int{k, next, k, k} {
				if r.counts[key].calls.Add(1); allowed[j] {
					r.counts[key].passed.Add(1)
				}
			}
			split.CompareAndSwap(false, allowed[0] && !allowed[3])
		})
		r.requireExact()
		return split.Load() && r.l.Stats().Swept > 0
	}}.run(t)
}

// Keys expire, windows roll and sweeps drop keys while callers hold older times.
func TestStressExpiryAdmitsOneCallAPeriod(t *testing.T) {
	const period = 20_000
	stressScene{keys: 4, maxKeys: 2000, capacity: 1, period: period, play: func(r *stressRound) bool {
		passedAt := make([]int64, 1000)
		r.race(len(passedAt), func(i int) {
			if i%7 == 0 {
				r.l.Sweep()
			} else if d := r.l.Take(r.keys[i/250], 1); d.Allowed {
				passedAt[i] = d.UnixNano
			}
		})
		tightest, again := r.rules[len(r.rules)-1].Algorithm, false
		isWindow := tightest == AlgorithmFixedWindow || tightest == AlgorithmSlidingWindow
		for times := range slices.Chunk(passedAt, 250) {
			slices.Sort(times)
			for i, at := range times[1:] {
				if last := times[i]; last != 0 && (at/period == last/period || !isWindow && at-last < period) {
					r.Fatalf("wrong count in round %d: a key passed at %d and at %d", r.number, last, at)
				}
				again = again || times[i] != 0
			}
		}
		return again && r.l.Stats().Swept > 0
	}}.run(t)
}

func TestStressEvictionKeepsThrottledKeysExact(t *testing.T) {
	const maxKeys = 64
	stressScene{keys: 8, maxKeys: maxKeys, capacity: 30, play: func(r *stressRound) bool {
		r.callEach(1)
		for _, key := range r.keys {
			require.False(r, r.l.Take(key, r.capacity).Allowed) // which protects it
		}
		r.race(80*len(r.keys), func(i int) {
			if i%2 == 0 {
				r.call(i / 80)
			} else if !r.l.Allow(stressKeys()[len(r.keys)+i/2]) || r.l.Len() > maxKeys {
				r.Errorf("wrong count: a newcomer was refused, or there were over %d keys", maxKeys)
			}
		})
		r.requireExact()
		return r.l.Stats().Evicted > 0
	}}.run(t)
}

// Nothing can pass before a spent key's Reset, so all that pass must be charged.
func TestStressResetGivesOneNewBudget(t *testing.T) {
	stressScene{keys: 60, maxKeys: 2000, capacity: 2, play: func(r *stressRound) (reopened bool) {
		r.callEach(r.capacity)
		clear(r.counts)
		r.race(6*len(r.keys), func(i int) {
			if i%6 == 1 {
				r.reset(i / 6)
			}
			r.call(i / 6)
		})
		for k := range r.keys {
			reopened = reopened || r.counts[k].passed.Load() > 0
		}
		r.callEach(r.capacity)
		r.requireExact()
		return reopened
	}}.run(t)
}

func TestStressResetForgetsOnlyEarlierCalls(t *testing.T) {
	stressScene{keys: 60, maxKeys: 2000, capacity: 20, play: func(r *stressRound) (forgot bool) {
		before, begun := make([]int64, len(r.keys)), make([]int64, len(r.keys))
		r.callEach(2)
		r.race(8*len(r.keys), func(i int) {
			if k := i / 8; i%8 == 2 {
				before[k] = r.counts[k].passed.Load()
				r.reset(k)
				begun[k] = r.counts[k].calls.Load()
			}
			r.call(i / 8)
		})
		for k := range r.keys {
			passed := r.counts[k].passed.Load()
			require.EqualValues(r, 10, passed, "wrong count")
			least := passed - begun[k]
			if r.undoes { // each call that overlapped the Reset may have undone a later one's charge
				least -= begun[k] - before[k]
			}
			r.requireUsage(k, least, passed-before[k])
			forgot = forgot || before[k] > 0
		}
		return forgot
	}}.run(t)
}

// At first each block is lifted and swept, so block words come and go. Later ones stay.
func TestStressBlocksDenyAndKeepUsage(t *testing.T) {
	stressScene{keys: 20, maxKeys: 2000, capacity: 30, play: func(r *stressRound) bool {
		var denied atomic.Int64
		blocked := make([]atomic.Bool, len(r.keys))
		r.race(60*len(r.keys), func(i int) {
			k := i / 60
			if i%60 == 20 {
				assert.NoError(r, r.l.Block(r.keys[k], stressDay))
				blocked[k].Store(true)
			}
			if was, allowed := blocked[k].Load(), r.call(k); was && blocked[k].Load() {
				assert.False(r, allowed, "wrong count: a blocked key passed")
				denied.Add(1)
			}
			if i%60 == 20 && k < len(r.keys)*3/4 {
				blocked[k].Store(false)
				assert.NoError(r, r.l.Block(r.keys[k], 0))
				r.l.Sweep()
			}
		})
		for k, key := range r.keys {
			require.Equal(r, blocked[k].Load(), r.l.Peek(key, 1).Reason == ReasonBlocked, "wrong count of blocks")
			require.NoError(r, r.l.Block(key, 0))
			r.requireUsage(k, r.counts[k].passed.Load(), r.counts[k].passed.Load())
		}
		r.callEach(r.capacity)
		r.requireExact()
		return denied.Load() > 0
	}}.run(t)
}

func TestStressSetRulesKeepsUsage(t *testing.T) {
	stressScene{keys: 30, maxKeys: 1 << 12, capacity: 6, play: func(r *stressRound) bool {
		changed := slices.Clone(r.rules)
		for i := range changed {
			if changed[i].Burst > 0 {
				changed[i].Limit *= 7
			}
		}
		if r.number%2 == 0 {
			changed[0].Name = "renamed"
		} else { // a rule in front moves every other to a new column
			changed, r.undoes = slices.Insert(changed, 0, FixedWindow(100, stressDay).Named("extra")), true
		}
		var rebuilt atomic.Bool
		r.race(10*len(r.keys), func(i int) {
			if i%7 == 0 {
				before := arrayOf(r.l, r.keys[0])
				assert.NoError(r, r.l.SetRules([][]Rule{changed, r.rules}[i%2]...))
				rebuilt.CompareAndSwap(false, before.Keys() > 0 && before.ruleSet != arrayOf(r.l, r.keys[0]).ruleSet)
			}
			r.call(i / 10)
		})
		require.NoError(r, r.l.SetRules(r.rules...))
		r.race(0, nil)
		r.requireExact()
		return rebuilt.Load()
	}}.run(t)
}

func TestStressNewTimeBaseKeepsUsage(t *testing.T) {
	const leastLead = 300 * time.Microsecond
	lead := leastLead // for the first calls; it grows if they need more
	stressScene{keys: 16, maxKeys: 1 << 13, capacity: 20, play: func(r *stressRound) bool {
		end := stressNow(r.l) + int64(lead)
		base := endBaseAt(r.l, end)
		r.callEach(1)
		inTime := r.l.Base() == base
		if lead = max(lead-lead/8, leastLead); !inTime {
			lead = min(2*lead, time.Second)
		}
		r.startAt = end - rand.Int64N(20_000)
		r.race(24*len(r.keys), func(i int) { r.call(i / 2 % len(r.keys)) })
		changed := r.l.Base() != base
		r.requireExact()
		return inTime && changed
	}}.run(t)
}

func TestStressFirstPlanLosesNoCharge(t *testing.T) {
	stressScene{keys: 60, maxKeys: 1 << 13, capacity: 20, play: func(r *stressRound) bool {
		var making, overlapped atomic.Bool
		r.race(16*len(r.keys), func(i int) {
			if i == r.number%4*len(r.keys) { // in some rounds the table is still empty
				making.Store(true)
				r.shareAmong(2)
				making.Store(false)
			}
			if r.call(i / 2 % len(r.keys)); making.Load() {
				overlapped.Store(true)
			}
		})
		r.requireExact()
		return overlapped.Load()
	}}.run(t)
}

// Between them the plans may spend what the largest holds, and no more.
func TestStressPlansShareOneUsage(t *testing.T) {
	for name, plans := range map[string]int{"two plans": 2, "three plans": 3} {
		t.Run(name, stressScene{keys: 20, maxKeys: 2000, capacity: 20, play: func(r *stressRound) bool {
			r.shareAmong(plans)
			r.call(0)
			before := r.l.Stats().Bytes
			r.race(30*len(r.keys), func(i int) {
				if i%97 == 0 {
					r.sweepIdleKey(i)
				}
				r.call(i / 30)
			})
			r.plans.Store(nil)
			r.callEach(r.capacity)
			r.requireExact()
			return r.l.Stats().Swept > 0 && r.l.Stats().Bytes > before
		}}.run)
	}
}

// The limiter is told that midnight is about to come, which gives its rules a new edition. Later a
// sweep looks at the wall clock and finds that it is noon already, which gives them a new base.
func TestStressCalendarEdgeGivesOneNewQuota(t *testing.T) {
	const capacity, leastLead = 12, 300 * time.Microsecond
	midnight := time.Now().Truncate(time.Minute).Add(-stressDay / 2).UnixNano()
	zone := time.FixedZone("", -int(midnight%int64(stressDay)/1e9))
	tight, loose := Calendar(capacity, Day, zone), Calendar(capacity+5, Day, zone)
	sets := map[string][]Rule{"calendar": {tight}, "stacked": {loose, tight}}
	lead := leastLead // for the first calls; it grows if they need more
	stressScene{keys: 32, maxKeys: 1 << 13, capacity: capacity, sets: sets, play: func(r *stressRound) bool {
		r.takesAll, r.undoes = false, len(r.rules) > 1
		edge := stressNow(r.l) + int64(lead)
		r.l.clock.wallLead.Store(midnight - edge)
		if r.number%2 == 1 {
			r.shareAmong(2)
		}
		yesterday := make([]atomic.Int64, len(r.keys))
		var isToday atomic.Bool
		take := func(k int) {
			switch d := r.caller(r.counts[k].calls.Add(1)).Take(r.keys[k], 1); {
			case d.Allowed && d.UnixNano >= edge:
				r.counts[k].passed.Add(1)
				isToday.Store(true)
			case d.Allowed:
				assert.LessOrEqual(r, yesterday[k].Add(1), int64(capacity), "wrong count before midnight")
			}
		}
		for k := range len(r.keys) / 2 { // the rest make the table grow
			take(k)
		}
		inTime, first := !isToday.Load(), r.l.ruleSet.Load()
		if lead = max(lead-lead/8, leastLead); !inTime {
			lead = min(2*lead, time.Second)
		}
		r.startAt = edge - rand.Int64N(20_000)
		r.race(16*len(r.keys), func(i int) {
			if take(i / 2 % len(r.keys)); i%131 == 0 && isToday.Load() {
				r.sweepIdleKey(i)
			}
		})
		r.startAt = edge
		r.race(0, nil)
		r.plans.Store(nil)
		for k := range r.keys {
			r.requireUsage(k, r.counts[k].passed.Load(), r.counts[k].passed.Load())
		}
		r.callEach(capacity)
		r.requireExact()
		return inTime && first.latest() != first && r.l.Base() != first.base
	}}.run(t)
}

// stressBuckets returns sets of buckets that admit n at once, and then one a day.
func stressBuckets(n int64) map[string][]Rule {
	daily := TokenBucket(1, stressDay, n)
	return map[string][]Rule{
		"token":       {daily},
		"leaky":       {LeakyBucket(1, stressDay, n)},
		"two buckets": {TokenBucket(1, 20*time.Hour, n), daily},
	}
}

// The first reservation that has to wait gives every slot of its shard two more words.
func TestStressFirstQueuedReservationLosesNoCharge(t *testing.T) {
	const capacity = 20
	stressScene{keys: 60, maxKeys: 2000, capacity: capacity, sets: stressBuckets(capacity), play: func(r *stressRound) bool {
		var widening, overlapped atomic.Bool
		r.race(16*len(r.keys), func(i int) {
			if i == (1+r.number%4)*len(r.keys) {
				widening.Store(true)
				r.l.Reserve("queued", capacity, Never)
				queued := r.l.Reserve("queued", 1, Never)
				assert.Positive(r, queued.Delay(), "wrong count")
				widening.Store(false)
			}
			if r.call(i / 2 % len(r.keys)); widening.Load() {
				overlapped.Store(true)
			}
		})
		r.requireExact()
		return overlapped.Load() && arrayOf(r.l, r.keys[0]).hasBookings()
	}}.run(t)
}

// Every other key has cancellations. Under one rule the rest lose no turn.
func TestStressReservationsKeepTheirOwnTurns(t *testing.T) {
	const each = 24
	stressScene{keys: 60, maxKeys: 2000, capacity: 1, sets: stressBuckets(1), play: func(r *stressRound) (reused bool) {
		turns := make([]int64, each*len(r.keys))
		r.l.Allow("first")
		before := arrayOf(r.l, "first").Len()
		r.race(len(turns), func(i int) {
			if i%67 == 0 {
				r.sweepIdleKey(i)
			}
			res := r.l.Reserve(r.keys[i/each], 1, Never)
			if assert.True(r, res.OK(), "wrong count"); i/each%2 == 1 && i%3 == 1 && res.Delay() > 0 {
				res.Cancel()
			} else {
				turns[i] = res.turn
			}
		})
		for k := range r.keys {
			kept := slices.DeleteFunc(turns[k*each:(k+1)*each], func(turn int64) bool { return turn == 0 })
			slices.Sort(kept)
			for i, turn := range kept[1:] {
				// A first call may charge its buckets some time apart.
				if gap := time.Duration(turn - kept[i]); gap < stressDay-time.Minute || gap > stressDay && k%2 == 0 && len(r.rules) == 1 {
					r.Fatalf("wrong count in round %d: key %q has turns %v apart", r.number, r.keys[k], gap)
				}
			}
			reused = reused || time.Duration(kept[len(kept)-1]-kept[0]) < (each-2)*stressDay
		}
		return reused && r.l.Stats().Swept > 0 && arrayOf(r.l, "first").Len() > before
	}}.run(t)
}

// A bucket refills one unit a day, so waiters leave only as SetRules raises the burst. The
// first key has no reservations, and must end with just what has passed.
func TestStressWaitersShareABucketWithEveryOtherCall(t *testing.T) {
	const capacity, calls, patience = 3, 1200, 45
	sets := stressBuckets(capacity)
	delete(sets, "leaky") // whose waiters would have to wait for the day
	stressScene{keys: 3, maxKeys: 1 << 13, capacity: capacity, sets: sets, play: func(r *stressRound) bool {
		r.takesAll, r.undoes = false, len(r.rules) > 1
		if r.number%3 == 2 {
			_, err := r.l.WithRules(r.rules...)
			require.NoError(r, err)
		}
		c := newStressCrowd(r, calls)
		var finished atomic.Int64
		r.race(calls, func(i int) {
			switch k := i / 2 % len(r.keys); {
			case i%23 == 0:
				c.raiseBurst()
			case i%7 == 0 && i/100%2 == 0: // in bouts, so that queues come and go
				c.wait(i, k)
			case i%11 == 0 && k > 0:
				c.reserve(i, k)
			default:
				c.take(k)
			}
			if i >= patience {
				c.giveUp[i-patience]()
			}
			if finished.Add(1) == calls {
				c.disperse()
			}
		})
		c.requireNoQueue()
		r.requireUsage(0, r.counts[0].passed.Load(), r.counts[0].passed.Load())
		for k := range r.keys {
			c.requireWithinBurst(k)
		}
		return c.served.Load() && c.gaveUp.Load() && c.reservedBehind.Load() && (c.tookFast.Load() || !slots.HasDirectory)
	}}.run(t)
}

// A stressCrowd is the waiters and reservations of a round. Its slices are by call.
type stressCrowd struct {
	*stressRound
	start   int64 // Unix time
	raising sync.Mutex
	waiters sync.WaitGroup
	ctx     []context.Context
	giveUp  []context.CancelFunc
	kept    [][]int64 // for each key, the turns of reservations that have a delay, or 0

	served, gaveUp, reservedBehind, tookFast atomic.Bool
}

func newStressCrowd(r *stressRound, calls int) *stressCrowd {
	c := &stressCrowd{stressRound: r, start: stressNow(r.l)}
	for range calls {
		ctx, giveUp := context.WithCancel(context.Background())
		c.ctx, c.giveUp = append(c.ctx, ctx), append(c.giveUp, giveUp)
	}
	for range r.keys {
		c.kept = append(c.kept, make([]int64, calls))
	}
	return c
}

func (c *stressCrowd) raiseBurst() {
	c.raising.Lock()
	defer c.raising.Unlock()
	rules := c.l.Rules()
	for i := range rules {
		rules[i].Burst++
	}
	assert.NoError(c, c.l.SetRules(rules...))
}

func (c *stressCrowd) take(k int) {
	isFast := lookup(c.l.table, c.keys[k]).rules != nil
	if c.call(k) && isFast && c.served.Load() {
		c.tookFast.Store(true)
	}
}

// A watchedContext records that a call has gone to sleep on it.
type watchedContext struct {
	context.Context
	slept bool
}

func (w *watchedContext) Done() <-chan struct{} {
	w.slept = true
	return w.Context.Done()
}

// wait starts call i as a waiter on key k.
func (c *stressCrowd) wait(i, k int) {
	started := make(chan struct{})
	c.waiters.Go(func() {
		close(started)
		ctx := &watchedContext{Context: c.ctx[i]}
		if err := c.l.Wait(ctx, c.keys[k], 1); err != nil {
			assert.ErrorIs(c, err, context.Canceled, "wrong count")
			c.gaveUp.CompareAndSwap(false, ctx.slept)
			return
		}
		c.counts[k].passed.Add(1)
		c.served.CompareAndSwap(false, ctx.slept)
	})
	<-started
}

// reserve makes call i a reservation on key k. Most that have a delay are cancelled.
func (c *stressCrowd) reserve(i, k int) {
	behind := c.l.backlog(c.l.tag(c.keys[k])).units > 0
	switch res := c.l.Reserve(c.keys[k], 1, Never); {
	case !assert.True(c, res.OK(), "wrong count"):
	case res.Delay() == 0:
		c.counts[k].passed.Add(1)
	case i%4 == 0:
		c.kept[k][i] = res.turn
		c.reservedBehind.CompareAndSwap(false, behind)
	default:
		res.Cancel()
	}
}

// disperse returns once every waiter has left or given up.
func (c *stressCrowd) disperse() {
	for _, giveUp := range c.giveUp {
		giveUp()
	}
	c.waiters.Wait()
}

func (c *stressCrowd) requireNoQueue() {
	for i := range c.l.shards {
		require.Zero(c, c.l.shards[i].queues.Load(), "wrong table: shard %d counts queues", i)
	}
	sets := c.l.queues.existing()
	for i := range sets {
		require.Zero(c, sets[i].count.Load(), "wrong table: set %d counts queues", i)
		for tag := range sets[i].byTag.Range {
			c.Fatalf("wrong table: the queue of tag %x is left", tag)
		}
	}
}

// requireWithinBurst checks that what has passed on key k, and what is to by each turn, fits
// the daily bucket, and that the bucket still holds all of it.
func (c *stressCrowd) requireWithinBurst(k int) {
	usage := c.l.Usage(c.keys[k])
	daily, units := usage[len(usage)-1], c.counts[k].passed.Load()
	require.LessOrEqual(c, units, daily.Limit, "wrong count: key %d passed more than its burst", k)
	turns := slices.DeleteFunc(c.kept[k], func(turn int64) bool { return turn == 0 })
	slices.Sort(turns)
	for _, turn := range turns {
		units++
		refilled := (turn - c.start + tsc.MaxLag) / int64(stressDay)
		require.LessOrEqual(c, units, daily.Limit+refilled, "wrong count: key %d has a turn too soon", k)
	}
	require.Greater(c, daily.ResetAfter, time.Duration(units)*stressDay-time.Hour, "wrong count: key %d has lost a charge", k)
}

// The hold is about a year, and is chosen so that a window ends during the race. No unit
// lapses, so each key must end with just the one that it keeps.
func TestStressReleasesAreExactAcrossAnEdge(t *testing.T) {
	const capacity, held, leastLead = 20, 6, 300 * time.Microsecond
	sets := map[string][]Rule{"concurrent": {Concurrency(capacity, stressDay)}}
	lead := leastLead // for the first calls; it grows if they need more
	stressScene{keys: 32, maxKeys: 2000, capacity: capacity, sets: sets, play: func(r *stressRound) bool {
		r.takesAll, r.undoes = false, false
		windows := stressNow(r.l) / int64(365*stressDay)
		hold := (stressNow(r.l) + int64(lead)) / windows
		require.NoError(r, r.l.SetRules(Concurrency(capacity, time.Duration(hold))))
		taken := make([]Decision, held*len(r.keys))
		for i := range taken {
			taken[i] = r.l.Take(r.keys[i/held], 1)
		}
		inTime := stressNow(r.l) < hold*windows
		if lead = max(lead-lead/8, leastLead); !inTime {
			lead = min(2*lead, time.Second)
		}
		r.startAt = hold*windows - rand.Int64N(20_000)
		var rolled atomic.Bool
		r.race(2*len(taken), func(i int) {
			switch key := r.keys[i/2/held]; {
			case i%2 == 0:
				d := r.l.Take(key, 1)
				assert.True(r, d.Allowed, "wrong count")
				r.l.Settle(key, d, -1)
				rolled.CompareAndSwap(false, d.UnixNano >= hold*windows)
			case i/2%held > 0:
				r.l.Settle(key, taken[i/2], -1)
			case i%5 == 0:
				r.sweepIdleKey(i)
			}
		})
		for k := range r.keys {
			r.requireUsage(k, 1, 1)
		}
		return inTime && rolled.Load()
	}}.run(t)
}

// Windows roll all the time, and a caller that is held up finds that its unit has lapsed.
func TestStressOneUnitHasOneHolder(t *testing.T) {
	const hold = 20_000
	sets := map[string][]Rule{"concurrent": {Concurrency(1, hold)}}
	stressScene{keys: 1, maxKeys: 2000, capacity: 1, sets: sets, play: func(r *stressRound) bool {
		var crossed atomic.Bool
		spans := make([][2]int64, 2000) // in which a caller surely had the unit
		r.race(len(spans), func(i int) {
			if i%97 == 0 {
				r.l.Sweep()
			}
			d := r.l.Take(r.keys[0], 1)
			if !d.Allowed {
				return
			}
			from := stressNow(r.l)
			to := from
			for to < from+int64(i%8)*100 {
				to = stressNow(r.l)
			}
			spans[i] = [2]int64{from, min(to, d.UnixNano+hold)}
			r.l.Settle(r.keys[0], d, -1)
			crossed.CompareAndSwap(false, to/hold == d.UnixNano/hold+1)
		})
		spans = slices.DeleteFunc(spans, func(s [2]int64) bool { return s[0] >= s[1] })
		slices.SortFunc(spans, func(a, b [2]int64) int { return cmp.Compare(a[0], b[0]) })
		for i := 1; i < len(spans); i++ {
			if spans[i][0] < spans[i-1][1] {
				r.Fatalf("wrong count in round %d: the unit was held in %v and in %v", r.number, spans[i-1], spans[i])
			}
		}
		r.takesAll, r.undoes = false, false
		r.requireUsage(0, 0, 0)
		return crossed.Load()
	}}.run(t)
}

// What follows reaches into the limiter.

// A stressClock is a built-in clock that starts at midnight, so that no day ends
// during a test. Limiters share it, as each would take 10 ms to calibrate its own.
type stressClock struct {
	clock
	hasCounter bool
}

func newStressClock() *stressClock {
	c := new(stressClock)
	c.init(nil, false)
	c.startNano -= c.startNano % int64(stressDay)
	// Under an emulator the runtime's clock can be too slow to calibrate against.
	for i := 0; i < 1000 && c.maxLag != 0 && !c.hasCounter; i++ {
		before := tsc.ReadOrdered()
		c.runtime()
		c.hasCounter = tsc.ReadOrdered()-before < tsc.MaxBracket/2
	}
	return c
}

// isReady reports whether l has calibrated the TSC, if there is one.
func (c *stressClock) isReady(l *Limiter) bool {
	return !c.hasCounter || l.clock.tsc.Calibration.Load() != nil
}

func (c *stressClock) limiter(t *testing.T, rules []Rule, maxKeys int) *Limiter {
	l, err := New(Config{Rules: rules, MaxKeys: maxKeys, SweepInterval: -1})
	require.NoError(t, err)
	l.clock.start, l.clock.startNano = c.start, c.startNano
	for start := time.Now(); !c.isReady(l); {
		require.Less(t, time.Since(start), time.Minute, "the TSC was never calibrated")
		c.read()
		l.clock.tsc.Calibration.Store(c.tsc.Calibration.Load())
	}
	return l
}

func stressNow(l *Limiter) int64 { return l.clock.runtime() }

func arrayOf(l *Limiter, key string) *array { return l.shard(l.tag(key)).current.Load() }

func probesFromTheEnd(l *Limiter, key string) bool { return slots.Home(l.tag(key), 64) == 63 }

// endBaseAt gives an unused limiter a base that runs out at a Unix time, and returns it.
func endBaseAt(l *Limiter, end int64) int64 {
	rs, _ := l.ruleSetFor(end - l.ruleSet.Load().rebased(end, 0).span)
	return rs.base
}

// checkTags reports a tag that is in an array twice or out of a probe's reach, or
// is not counted. It returns how many lie beyond the slot where their probe starts.
func checkTags(l *Limiter) (displaced int, err error) {
	for i := range l.shards {
		a, tags := l.shards[i].current.Load(), int64(0)
		for at := 0; at < a.Len()*a.Stride(); at += a.Stride() {
			tag := a.Tag(at)
			if tag == 0 {
				continue
			}
			if tags++; a.Find(tag) != at {
				return 0, fmt.Errorf("shard %d has tag %x at %d, but a probe ends at %d", i, tag, at, a.Find(tag))
			}
			if at != a.Home(tag) {
				displaced++
			}
		}
		if tags != a.Count() {
			return 0, fmt.Errorf("shard %d has %d tags and counts %d", i, tags, a.Count())
		}
	}
	return displaced, nil
}
