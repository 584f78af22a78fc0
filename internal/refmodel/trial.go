package refmodel

import (
	"context"
	"fmt"
	"math/rand/v2"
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
	// plans starts with the limiters that New returned. The caller's are plans[on].
	plans   []plan
	on      int
	mayPlan bool
	// kind is what most of the trial's rule sets are.
	kind    trialKind
	pending []*pending // reservations not yet cancelled
	taken   map[string][]weir.Decision
	history []string
	seen    map[string]int // how often each kind of event has happened
	// aroundLeap runs leap, which makes a call on l after months or years.
	aroundLeap func(l *weir.Limiter, leap func())
}

type trialKind int

const (
	anyRules trialKind = iota
	onlyBuckets
	concurrency
)

// A plan is one set of numbers, on both paths.
type plan struct {
	*refPlan
	limiters [2]*weir.Limiter
}

func oneOf[T any](tr *trial, options ...T) T { return options[tr.pick(len(options))] }

func newTrial(t *testing.T, pick func(int) int, seen map[string]int) *trial {
	tr := &trial{t: t, pick: pick, seen: seen, taken: map[string][]weir.Decision{}}
	tr.aroundLeap = func(_ *weir.Limiter, leap func()) { leap() }
	tr.kind = oneOf(tr, anyRules, anyRules, anyRules, onlyBuckets, onlyBuckets, concurrency)
	start := time.Unix(1_700_000_000, int64(pick(250))*3_999_999)
	tr.clock = weirtest.NewClock(start)
	tr.model = newReference(start.UnixNano(), tr.rules())
	tr.mayPlan = pick(2) == 0
	tr.note("rules %v", tr.model.rules)
	tr.useNewLimiters(tr.model.rules)
	return tr
}

func (tr *trial) useNewLimiters(rules []weir.Rule) {
	for i, build := range []func(weir.Config) (*weir.Limiter, error){weir.New, testrig.NewFast} {
		var err error
		tr.limiters[i], err = build(weir.Config{Rules: rules, Clock: tr.clock, MaxKeys: 1000, SweepInterval: -1})
		require.NoError(tr.t, err)
	}
	tr.plans, tr.on, tr.pending = []plan{{&refPlan{given: rules}, tr.limiters}}, 0, nil
}

// count records that an event has happened, if it has.
func (tr *trial) count(event string, happened bool) {
	if happened {
		tr.seen[event]++
	}
}

func (tr *trial) note(format string, args ...any) {
	tr.history = append(tr.history, fmt.Sprintf(format, args...))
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
	before := slices.Clone(tr.model.key(key).usage)
	d := tr.model.take(key, n)
	tr.countRateEvents(key, before, d.Allowed && n > 0)
	tr.same(d, func(l *weir.Limiter) weir.Decision { return l.Take(key, n) })
	tr.remember(key, n, d)
	return d
}

// remember keeps the Decision on a cost for a later Settle, unless there is no charge to correct.
func (tr *trial) remember(key string, n int64, d weir.Decision) {
	if n != 0 {
		tr.taken[key] = append(tr.taken[key], d)
	}
}

func (tr *trial) step() {
	if tr.mayPlan {
		tr.planStep()
	}
	if tr.kind == onlyBuckets || tr.pick(20) == 0 {
		tr.reserveStep()
	}
	if tr.pick(12) == 0 {
		tr.lateRefundStep()
	}
	defer tr.forgetEmptied()
	key, m := tr.key(), tr.model
	switch op := tr.pick(40); {
	case op < 11:
		tr.take(key, tr.cost())
	case op < 15:
		tr.allow(key)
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

func (tr *trial) allow(key string) {
	tr.note("allow %q", key)
	want := tr.model.take(key, 1).Allowed
	for _, l := range tr.limiters {
		require.Equal(tr.t, want, l.Allow(key), tr.history)
	}
}

func (tr *trial) usage(key string) {
	tr.note("usage %q", key)
	for i, want := range tr.model.usage(key) {
		tr.count("debts added up", isBucket(tr.model.rules[i]) && !tr.model.planned && want.Debt > 2*want.Limit)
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
	case op < 10 && tr.on > 0:
		tr.setPlanRules()
	case op < 10:
		tr.setRules()
	case op < 11:
		tr.move()
	default:
		tr.aroundLeap(tr.limiters[0], func() {
			tr.advance(oneOf[time.Duration](tr, 30, 400, 4000) * 24 * time.Hour)
			tr.take(key, 1)
		})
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

func (tr *trial) takeAll() {
	claims := make([]weir.Claim, 1+tr.pick(4))
	for i := range claims {
		claims[i] = weir.Claim{Key: tr.key(), N: oneOf(tr, 1, 1, tr.cost())}
	}
	// Each key is claimed under one plan, since only claims on one backend are summed.
	rulesOf, limitersOf := map[string][]weir.Rule{}, map[string][2]*weir.Limiter{}
	for _, c := range claims {
		p := oneOf(tr, tr.plans...)
		rulesOf[c.Key], limitersOf[c.Key] = p.rules(), p.limiters
	}
	tr.note("take all %v under %v", claims, rulesOf)
	d := tr.model.takeAll(claims, rulesOf)
	tr.remember(claims[0].Key, claims[0].N, d)
	tr.same(d, func(l *weir.Limiter) weir.Decision {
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

// seededTrial returns the trial of one seed, and a function that runs it.
func seededTrial(t *testing.T, seed int, seen map[string]int) (tr *trial, run func()) {
	tr, steps := newTrial(t, rand.New(rand.NewPCG(uint64(seed), 1)).IntN, seen), 0
	tr.note("seed %d", seed)
	return tr, func() { tr.run(func() bool { steps++; return steps <= 150 }) }
}

// WatchLeaps runs the trial of one seed. Each call that the trial makes on a limiter after
// months or years goes through around, which must call leap.
func WatchLeaps(t *testing.T, seed int, around func(l *weir.Limiter, leap func())) {
	tr, run := seededTrial(t, seed, map[string]int{})
	tr.aroundLeap = around
	run()
}
