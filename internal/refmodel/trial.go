package refmodel

import (
	"context"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

// A trial drives a limiter on the general path, one on the fast path and the
// reference model through one sequence of operations, and compares every field
// of every Decision.
type trial struct {
	t        *testing.T
	pick     func(n int) int // the source of every choice, from 0 to n-1
	clock    *weirtest.Clock
	model    *reference
	limiters [2]*weir.Limiter // the caller's
	// plans is empty until the first is made. It then starts with the limiters that New
	// returned, and the caller's are plans[on].
	plans   []plan
	on      int
	mayPlan bool
	// kind is what most of the trial's rule sets are.
	kind    trialKind
	pending []*pending // reservations not yet cancelled
	taken   map[string][]weir.Decision
	history []string
	seen    map[string]int // how often each kind of event has happened
}

type trialKind int

const (
	anyRules trialKind = iota
	onlyBuckets
	concurrency
)

// A plan is one set of numbers, on both paths.
type plan struct {
	rules    []weir.Rule
	limiters [2]*weir.Limiter
}

func oneOf[T any](tr *trial, options ...T) T { return options[tr.pick(len(options))] }

func newTrial(t *testing.T, pick func(int) int, seen map[string]int) *trial {
	tr := &trial{t: t, pick: pick, seen: seen, taken: map[string][]weir.Decision{}}
	tr.kind = oneOf(tr, anyRules, anyRules, anyRules, onlyBuckets, onlyBuckets, concurrency)
	start := time.Unix(1_700_000_000, int64(pick(250))*3_999_999)
	tr.clock = weirtest.NewClock(start)
	tr.model = &reference{now: start.UnixNano(), rules: tr.rules(), keys: map[string]*refKey{}}
	tr.mayPlan = pick(2) == 0
	tr.note("rules %v", tr.model.rules)
	tr.limiters = tr.newLimiters(tr.model.rules)
	return tr
}

func (tr *trial) newLimiters(rules []weir.Rule) (pair [2]*weir.Limiter) {
	for i, build := range []func(weir.Config) (*weir.Limiter, error){weir.New, testrig.NewFast} {
		var err error
		pair[i], err = build(weir.Config{Rules: rules, Clock: tr.clock, MaxKeys: 1000, SweepInterval: -1})
		require.NoError(tr.t, err)
	}
	return pair
}

func (tr *trial) note(format string, args ...any) {
	tr.history = append(tr.history, fmt.Sprintf(format, args...))
}

// resized returns r with a new limit and burst.
func (tr *trial) resized(r weir.Rule) weir.Rule {
	r.Limit = oneOf[int64](tr, 1, 2, 3, 5, 7, 10, 60, 4093)
	if r.Period >= time.Second && tr.pick(5) == 0 {
		r.Limit = oneOf[int64](tr, 600_000_000, 1e9, 1e10)
	}
	if r.Algorithm <= weir.AlgorithmLeakyBucket {
		r.Burst = oneOf(tr, 1, 2, 5, r.Limit, 3*r.Limit)
	}
	return r
}

func (tr *trial) period() time.Duration {
	return oneOf(tr, time.Microsecond, time.Second, time.Second, 13*time.Second, time.Minute, day)
}

func (tr *trial) rules() []weir.Rule {
	kind := oneOf(tr, tr.kind, tr.kind, tr.kind, tr.kind, anyRules)
	if kind == concurrency {
		return []weir.Rule{tr.resized(weir.Concurrency(1, tr.period()))}
	}
	rules := make([]weir.Rule, oneOf(tr, 1, 1, 1, 1, 2, 2, 3, 4, 8))
	for i := range rules {
		r := weir.Rule{Algorithm: weir.Algorithm(tr.pick(6)), Period: tr.period()}
		if kind == onlyBuckets {
			r.Algorithm = oneOf(tr, weir.AlgorithmTokenBucket, weir.AlgorithmTokenBucket, weir.AlgorithmLeakyBucket)
		}
		if r.Algorithm == weir.AlgorithmCalendar {
			r = weir.Calendar(1, oneOf(tr, weir.Day, weir.Day, weir.Week, weir.Month), zones()[oneOf(tr, zoneNames...)])
		}
		if rules[i] = tr.resized(r); tr.pick(2) == 0 {
			rules[i].Name = fmt.Sprint("r", i)
		}
	}
	return rules
}

// changedRules mostly keeps enough of the rules for them to match.
func (tr *trial) changedRules() []weir.Rule {
	if tr.pick(5) == 0 {
		return tr.rules()
	}
	rules := slices.Clone(tr.model.rules)
	for i, r := range rules {
		if tr.pick(2) == 0 {
			rules[i] = tr.resized(r)
		}
	}
	if tr.pick(3) == 0 {
		slices.Reverse(rules)
	}
	return rules
}

func (tr *trial) key() string {
	if tr.pick(8) == 0 {
		return fmt.Sprint(tr.pick(24))
	}
	return oneOf(tr, "a", "a", "b", "")
}

func (tr *trial) cost() int64 {
	most := oneOf(tr, tr.model.rules...).Capacity()
	return oneOf(tr, 1, 1, 1, 1, 1, 1, 1, 2, 3, most/3, most/2, most, most+1, 0, -1)
}

func (tr *trial) advance(d time.Duration) {
	tr.note("advance %d", d)
	tr.clock.Advance(d)
	tr.model.now += int64(d)
	tr.forgetEmptied()
}

func (tr *trial) same(want weir.Decision, got func(l *weir.Limiter) weir.Decision) {
	tr.seen[want.Reason.String()]++
	for i, l := range tr.limiters {
		if d := got(l); d != want {
			tr.t.Fatalf("limiter %d:\n got %+v\nwant %+v\nafter %q", i, d, want, tr.history)
		}
	}
}

func (tr *trial) take(key string, n int64) weir.Decision {
	tr.note("take %q %d", key, n)
	tr.countPlanEvents(key)
	d := tr.model.take(key, n)
	tr.same(d, func(l *weir.Limiter) weir.Decision { return l.Take(key, n) })
	tr.taken[key] = append(tr.taken[key], d)
	return d
}

func (tr *trial) step() {
	if tr.mayPlan {
		tr.planStep()
	}
	if tr.kind == onlyBuckets || tr.pick(20) == 0 {
		tr.reserveStep()
	}
	if tr.kind == concurrency && tr.pick(8) == 0 {
		tr.releaseStep()
	}
	defer tr.forgetEmptied()
	key, m := tr.key(), tr.model
	switch op := tr.pick(40); {
	case op < 11:
		tr.take(key, tr.cost())
	case op < 15:
		tr.note("allow %q", key)
		want := m.take(key, 1).Allowed
		for _, l := range tr.limiters {
			require.Equal(tr.t, want, l.Allow(key), tr.history)
		}
	case op < 17:
		n := tr.cost()
		tr.note("peek %q %d", key, n)
		tr.same(m.peek(key, n), func(l *weir.Limiter) weir.Decision { return l.Peek(key, n) })
	case op < 20:
		tr.retry(key, tr.cost())
	case op < 26:
		r := oneOf(tr, m.rules...)
		period, edge := r.Period, toEdge(r, m.now)
		d := oneOf(tr, 1, period/100, period/10, period/7, period/2, period-1, period, edge-1, edge, 2*period)
		if tr.advance(d); d == edge && r.Algorithm == weir.AlgorithmCalendar {
			tr.seen["calendar edge"]++
		}
	case op < 31:
		tr.settle(key)
	case op < 33:
		tr.takeAll()
	case op < 35:
		tr.note("sweep")
		for _, l := range tr.limiters {
			before := l.Len()
			l.Sweep()
			require.Equal(tr.t, m.live(), l.Len(), tr.history)
			tr.seen["swept"] += before - l.Len()
		}
	case op < 37:
		tr.usage(key)
	default:
		tr.rareStep(key)
	}
}

func (tr *trial) usage(key string) {
	tr.note("usage %q", key)
	for i, want := range tr.model.usage(key) {
		tr.same(want, func(l *weir.Limiter) weir.Decision { return l.Usage(key)[i] })
	}
}

func (tr *trial) reset(key string) {
	tr.note("reset %q", key)
	delete(tr.model.keys, key)
	for _, l := range tr.limiters {
		l.Reset(key)
	}
}

func (tr *trial) rareStep(key string) {
	m := tr.model
	switch op := tr.pick(12); {
	case op < 4:
		d := oneOf(tr, 0, -1, 1, time.Second, m.rules[0].Period/3)
		tr.note("block %q %d", key, d)
		m.block(key, d)
		for _, l := range tr.limiters {
			require.NoError(tr.t, l.Block(key, d))
		}
	case op < 7:
		tr.reset(key)
	case op < 10 && len(tr.plans) > 0:
		tr.setNumbers()
	case op < 10:
		rules := tr.changedRules()
		if tr.note("rules %v", rules); !slices.Equal(rules, m.rules) {
			m.setRules(rules)
		}
		for _, l := range tr.limiters {
			require.NoError(tr.t, l.SetRules(rules...))
		}
	case op < 11:
		// Every key moves to another limiter, and the trial goes on there.
		rules := tr.changedRules()
		tr.note("move to %v", rules)
		for _, k := range m.keys {
			k.booked = 0 // reservations stay behind
		}
		m.setRules(rules)
		next := tr.newLimiters(rules)
		var plans []plan
		if tr.mayPlan && tr.pick(2) == 0 {
			tr.note("which has had a plan")
			tr.withRules(next, rules)
			plans = []plan{{rules, next}}
		}
		for i, l := range tr.limiters {
			for key := range m.keys {
				l.Move(key, next[i])
			}
			require.Zero(tr.t, l.Len(), tr.history)
		}
		tr.limiters, tr.plans, tr.on = next, plans, 0
		tr.pending, m.books, m.planned = nil, false, len(plans) > 0
	default:
		base := testrig.Base(tr.limiters[0])
		tr.advance(oneOf[time.Duration](tr, 30, 400, 4000) * 24 * time.Hour)
		if tr.take(key, 1); testrig.Base(tr.limiters[0]) != base {
			tr.seen["rebased"]++
		}
	}
}

// retry shows that a denial's RetryAfter is neither early nor late.
func (tr *trial) retry(key string, n int64) {
	d := tr.take(key, n)
	if d.Allowed || d.RetryAfter == weir.Never {
		return
	}
	tr.advance(d.RetryAfter - 1)
	require.False(tr.t, tr.take(key, n).Allowed, tr.history)
	tr.advance(1)
	isHint := tr.model.rules[0].Algorithm == weir.AlgorithmConcurrency && d.RetryAfter >= time.Second
	require.True(tr.t, tr.take(key, n).Allowed || isHint, tr.history)
	tr.seen["retried"]++
}

func (tr *trial) settle(key string) {
	past := tr.taken[key]
	if len(past) == 0 {
		return
	}
	taken := past[len(past)-1-tr.pick(min(len(past), 6))]
	delta := oneOf(tr, -1, -1, -1, -tr.cost(), tr.cost(), math.MaxInt64, -1<<62)
	tr.note("settle %q %d by %d", key, taken.UnixNano, delta)
	r, u, now := tr.model.rules[0], tr.model.key(key).usage[0], tr.model.now
	before := u.used(r, now)
	tr.model.settle(key, taken, delta)
	for _, l := range tr.limiters {
		l.Settle(key, taken, delta)
	}
	if r.Algorithm == weir.AlgorithmConcurrency && taken.Allowed && delta < 0 {
		switch age := windowOf(r, now) - windowOf(r, taken.UnixNano); {
		case age == 1 && u.used(r, now).Cmp(before) != 0:
			tr.seen["released across an edge"]++
		case age > 1 && before.Sign() > 0:
			tr.seen["released too late"]++
		}
	}
	tr.forgetEmptied()
}

func (tr *trial) takeAll() {
	claims := make([]weir.Claim, 1+tr.pick(4))
	for i := range claims {
		claims[i] = weir.Claim{Key: tr.key(), N: oneOf(tr, 1, 1, tr.cost())}
	}
	// Each key is claimed under one plan, since only claims on one backend are summed.
	rulesOf, limitersOf := map[string][]weir.Rule{}, map[string][2]*weir.Limiter{}
	for _, c := range claims {
		p := plan{tr.model.rules, tr.limiters}
		if len(tr.plans) > 0 {
			p = oneOf(tr, tr.plans...)
		}
		rulesOf[c.Key], limitersOf[c.Key] = p.rules, p.limiters
	}
	tr.note("take all %v under %v", claims, rulesOf)
	tr.same(tr.model.takeAll(claims, rulesOf), func(l *weir.Limiter) weir.Decision {
		for i := range claims {
			claims[i].Backend = limitersOf[claims[i].Key][slices.Index(tr.limiters[:], l)]
		}
		d, err := weir.TakeAll(context.Background(), claims...)
		require.NoError(tr.t, err)
		return d
	})
}

// run takes steps while more says so, and while the times suit the model.
func (tr *trial) run(more func() bool) {
	for more() && tr.clock.Now().Year() < 2150 {
		tr.step()
	}
}

// Run drives limiters and the model through the operations that pick chooses,
// while more says so. Pick returns a number from 0 to n-1.
func Run(t *testing.T, pick func(n int) int, more func() bool) {
	newTrial(t, pick, map[string]int{}).run(more)
}
