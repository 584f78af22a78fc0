package redislimit_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/weirtest"
)

func rules(t testing.TB, texts ...string) []weir.Rule {
	t.Helper()
	parsed := make([]weir.Rule, len(texts))
	for i, text := range texts {
		require.NoError(t, parsed[i].UnmarshalText([]byte(text)))
	}
	return parsed
}

func planOf(t testing.TB, parent *redislimit.Limiter, rules ...weir.Rule) *redislimit.Limiter {
	t.Helper()
	backend, err := parent.WithRules(rules...)
	require.NoError(t, err)
	plan, _ := backend.(*redislimit.Limiter)
	return plan
}

// A site is the nodes of one limiter, and the key "k" on them.
type site struct {
	t      *testing.T
	open   opener
	prefix string
	clock  *weirtest.Clock
}

// sites returns a function that runs a subtest on a site of its own.
func sites(t *testing.T) func(name string, test func(*testing.T, site)) {
	open := clients["valkey-go"](t, startRedis(t).addr, false)
	return func(name string, test func(*testing.T, site)) {
		t.Run(name, func(t *testing.T) { test(t, site{t, open, newPrefix(), new(weirtest.Clock)}) })
	}
}

// deploy starts a node, which knows nothing of the others.
func (s site) deploy(texts ...string) *redislimit.Limiter {
	return s.open.must(s.t, redislimit.Config{Prefix: s.prefix, Rules: rules(s.t, texts...), Clock: s.clock})
}

func (s site) plan(parent *redislimit.Limiter, texts ...string) *redislimit.Limiter {
	return planOf(s.t, parent, rules(s.t, texts...)...)
}

func (s site) setRules(l *redislimit.Limiter, texts ...string) *redislimit.Limiter {
	require.NoError(s.t, l.SetRules(rules(s.t, texts...)...))
	return l
}

func (s site) spend(l *redislimit.Limiter, n int64) weir.Decision {
	s.t.Helper()
	d := take(s.t, l, "k", n)
	require.True(s.t, d.Allowed)
	return d
}

func (s site) settle(l *redislimit.Limiter, taken weir.Decision, delta int64) {
	require.NoError(s.t, l.SettleContext(s.t.Context(), "k", taken, delta))
}

// inUse expects so many units in use under each rule.
func (s site) inUse(l *redislimit.Limiter, want ...int64) {
	s.t.Helper()
	usage, err := l.UsageContext(s.t.Context(), "k")
	require.NoError(s.t, err)
	var used []int64
	for _, d := range usage {
		used = append(used, d.Limit-d.Remaining+d.Debt)
	}
	require.Equal(s.t, want, used, "under %v", l.Rules())
}

// changes are the two ways in which a limiter gets other rules.
var changes = map[string]func(site, *redislimit.Limiter, ...string) *redislimit.Limiter{
	"deploy":   func(s site, _ *redislimit.Limiter, texts ...string) *redislimit.Limiter { return s.deploy(texts...) },
	"SetRules": site.setRules,
}

func TestUsageSurvivesAChangeOfRules(t *testing.T) {
	t.Parallel()
	run := sites(t)
	for name, c := range map[string]struct {
		before, after []string
		spent         int64
		want          []int64
	}{
		"higher limit":     {[]string{"1000/month"}, []string{"1200/month"}, 1000, []int64{1000}},
		"much lower limit": {[]string{"1000000/month"}, []string{"1000/month"}, 900_000, []int64{900_000}},
		"name given":       {[]string{"1000/month"}, []string{"quota=1000/month"}, 1000, []int64{1000}},
		"name removed":     {[]string{"quota=1000/month"}, []string{"1200/month"}, 1000, []int64{1000}},
		"rule added":       {[]string{"1000/month"}, []string{"10/s", "1200/month"}, 1000, []int64{0, 1000}},
		"to calendar":      {[]string{"q=10/day fixed"}, []string{"q=10/day calendar"}, 9, []int64{9}},
		"zone given":       {[]string{"10/day calendar"}, []string{"10/day calendar Europe/Paris"}, 9, []int64{9}},
		"to log":           {[]string{"10/day sliding"}, []string{"10/day log"}, 9, []int64{9}},
		"log to bucket":    {[]string{"10/day log"}, []string{"10/day token"}, 9, []int64{9}},
		"bucket to window": {[]string{"10/day leaky"}, []string{"10/day fixed"}, 9, []int64{9}},
		"longer window":    {[]string{"q=10/hour fixed"}, []string{"q=10/day fixed"}, 9, []int64{9}},
		"shorter window":   {[]string{"q=10/day fixed"}, []string{"q=10/hour fixed"}, 9, []int64{0}},
		"longer hold":      {[]string{"20/10m concurrent"}, []string{"20/1h concurrent"}, 20, []int64{20}},
		"nearest period":   {[]string{"10/hour", "10/s"}, []string{"10/2s", "10/2h"}, 9, []int64{0, 9}},
	} {
		for way, change := range changes {
			run(name+" by "+way, func(_ *testing.T, s site) {
				l := s.deploy(c.before...)
				s.spend(l, c.spent)
				s.clock.Advance(time.Minute)
				l = change(s, l, c.after...)
				s.inUse(l, c.want...)
				s.spend(l, 0) // which saves what was carried over
				s.inUse(l, c.want...)
			})
		}
	}
}

func TestNodesWithOtherRules(t *testing.T) {
	t.Parallel()
	run := sites(t)
	run("one shape has one usage", func(t *testing.T, s site) {
		for a := range weir.AlgorithmSlidingLog + 1 {
			s.prefix = newPrefix()
			old, next := s.deploy(hourly(a, 10).String()), s.deploy(hourly(a, 20).String())
			for range 5 {
				s.spend(old, 1)
				s.spend(next, 1)
			}
			require.Zero(t, drain(t, old, "k"), a)
			require.EqualValues(t, 10, drain(t, next, "k"), a)
		}
	})
	run("another shape seeds once and is kept", func(_ *testing.T, s site) {
		old, next := s.deploy("q=10/day fixed"), s.deploy("q=10/day log")
		s.spend(old, 4)
		s.spend(next, 1)
		s.spend(old, 3)
		s.inUse(next, 5)
		s.inUse(old, 7)
	})
	run("a denial seeds for good", func(t *testing.T, s site) {
		s.spend(s.deploy("10/day fixed"), 10)
		next := s.deploy("10/day token")
		s.clock.Advance(take(t, next, "k", 1).RetryAfter)
		s.spend(next, 1)
	})
	run("two names never pair", func(_ *testing.T, s site) {
		s.spend(s.deploy("a=10/hour"), 4)
		s.inUse(s.deploy("b=10/hour"), 0)
	})
	run("a lower bucket cuts nothing", func(_ *testing.T, s site) {
		large, small := s.deploy("1000/hour"), s.deploy("10/hour")
		s.settle(small, s.spend(large, 900), 1)
		s.inUse(large, 901)
	})
	run("a dropped bucket goes to no other period", func(_ *testing.T, s site) {
		s.spend(s.deploy("100/s", "1000/hour"), 100)
		s.clock.Advance(time.Second)
		s.spend(s.deploy("100/s"), 1)
		s.inUse(s.deploy("100/s", "5/min"), 1, 0)
		s.inUse(s.deploy("100/s", "1000/hour"), 1, 100)
	})
	run("a release reaches both holds", func(_ *testing.T, s site) {
		old, next := s.deploy("20/10m concurrent"), s.deploy("20/1h concurrent")
		taken := s.spend(old, 15)
		s.clock.Advance(time.Second)
		s.spend(next, 1)
		s.settle(old, taken, -10)
		s.settle(next, taken, -5)
		s.inUse(old, 0)
		s.inUse(next, 1)
	})
}

func TestSetRulesReachesAnIdleKey(t *testing.T) {
	t.Parallel()
	run := sites(t)
	run("renamed twice", func(_ *testing.T, s site) {
		for _, rule := range []string{"=10/hour", "=10/hour log"} {
			s.prefix = newPrefix()
			l := s.deploy("a" + rule)
			s.spend(l, 4)
			s.setRules(l, "b"+rule)
			s.spend(s.setRules(l, "c"+rule), 1)
			s.inUse(l, 5)
			s.inUse(s.deploy("a"+rule), 4)
			s.inUse(s.setRules(l, "a"+rule), 5)
		}
	})
	run("back to an earlier shape", func(_ *testing.T, s site) {
		l := s.deploy("10/day fixed")
		s.spend(l, 1)
		s.spend(s.setRules(l, "10/day log"), 8)
		s.spend(s.setRules(l, "10/day fixed"), 1)
		s.inUse(l, 10)
	})
	run("a slower bucket is converted as of the change", func(_ *testing.T, s site) {
		l := s.deploy("60/min")
		s.spend(l, 60)
		s.setRules(l, "10/hour burst 10")
		s.clock.Advance(30 * time.Minute)
		s.inUse(l, 15)
	})
	run("another node's plan is not cut", func(_ *testing.T, s site) {
		s.spend(s.plan(s.deploy("100/hour"), "1000/hour"), 900)
		s.inUse(s.setRules(s.deploy("100/hour"), "10/hour"), 900)
	})
}

func TestPlansAreStoredAsTheirParents(t *testing.T) {
	t.Parallel()
	run := sites(t)
	run("the parent's limit changes", func(_ *testing.T, s site) {
		s.spend(s.plan(s.deploy("1000/month"), "5000/month"), 5000)
		s.inUse(s.plan(s.deploy("1200/month"), "5000/month"), 5000)
	})
	run("the plan lists its rules in another order", func(_ *testing.T, s site) {
		parent := s.deploy("second=10/s", "hour=1000/hour")
		s.spend(parent, 10)
		s.clock.Advance(time.Second)
		s.inUse(s.plan(parent, "hour=2000/hour", "second=20/s"), 0, 10)
	})
	run("the plan has the other rule's period", func(_ *testing.T, s site) {
		plan := s.plan(s.deploy("10/s", "1000/hour"), "1000/hour", "2000/day token")
		s.spend(plan, 500)
		s.clock.Advance(30 * time.Minute)
		s.inUse(s.deploy("10/s", "1000/hour"), 0, 459)
	})
	run("the plan follows its parent", func(t *testing.T, s site) {
		parent := s.deploy("10/min", "1000/month")
		plan := s.plan(s.plan(parent, "5000/month"), "20/min")
		s.spend(plan, 15)
		s.setRules(parent, "1200/month", "50/hour fixed", "10/min")
		require.Equal(t, rules(t, "5000/month", "50/hour fixed", "20/min"), plan.Rules())
		s.inUse(plan, 15, 0, 15)
	})
	run("a smaller plan's Settle forgives nothing", func(_ *testing.T, s site) {
		small := s.deploy("100/hour")
		large, taken := s.plan(small, "10000/hour"), s.spend(small, 1)
		s.spend(large, 9000)
		s.settle(small, taken, 1)
		s.inUse(large, 9002)
	})
	run("a denial moves the key to a faster rate", func(t *testing.T, s site) {
		slow := s.deploy("100/hour")
		fast := s.plan(slow, "100/s burst 100")
		s.spend(slow, 100)
		require.Equal(t, 500*time.Millisecond, take(t, fast, "k", 50).RetryAfter)
		s.clock.Advance(500 * time.Millisecond)
		s.spend(fast, 50)
	})
	run("so does the check of a joint call", func(t *testing.T, s site) {
		slow := s.deploy("100/hour")
		fast := s.plan(slow, "100/s burst 100")
		s.spend(slow, 100)
		take(t, slow, "other", 100)
		d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: slow, Key: "other", N: 1}, weir.Claim{Backend: fast, Key: "k", N: 50})
		require.NoError(t, err)
		require.False(t, d.Allowed)
		s.clock.Advance(time.Second)
		s.inUse(slow, 0)
	})
}

func TestSettleCorrectsOnlyItsOwnCharge(t *testing.T) {
	t.Parallel()
	run := sites(t)
	run("debts add up", func(t *testing.T, s site) {
		l := s.deploy("10000/hour")
		var taken []weir.Decision
		for range 20 {
			taken = append(taken, s.spend(l, 500))
		}
		for _, d := range taken {
			s.settle(l, d, 4500)
		}
		require.Equal(t, 10*time.Hour, s.spend(l, 0).ResetAfter)
	})
	run("a late refund gives nothing", func(t *testing.T, s site) {
		l := s.deploy("1000/min")
		early := s.spend(l, 900)
		require.EqualValues(t, 900, early.Level)
		s.clock.Advance(2 * time.Minute)
		s.spend(l, 1000)
		s.settle(l, early, -900)
		s.inUse(l, 1000)
	})
	run("a refund reaches the window before", func(_ *testing.T, s site) {
		l := s.deploy("10000/hour sliding")
		s.clock.Advance(time.Hour - time.Second)
		taken := s.spend(l, 8000)
		s.clock.Advance(2 * time.Second)
		s.settle(l, taken, -7900)
		s.inUse(l, 100)
	})
	run("the Decision of claims that were charged apart finds a log's entry", func(_ *testing.T, s site) {
		l := s.deploy("10/hour log")
		combined := s.spend(l, 6)
		combined.UnixNano, combined.Spread = combined.UnixNano+int64(time.Millisecond), 19
		s.settle(l, combined, -4)
		s.inUse(l, 6)
		combined.Spread = 20
		s.settle(l, combined, -4)
		s.inUse(l, 2)
	})
	for way, change := range changes {
		for _, pause := range []time.Duration{0, time.Second} {
			run("a release does not refund the bucket that came by "+way, func(_ *testing.T, s site) {
				l := s.deploy("5/1h concurrent")
				out := s.spend(l, 1)
				s.clock.Advance(pause)
				l = change(s, l, "10/hour")
				s.spend(l, 10)
				s.settle(l, out, -1)
				s.inUse(l, 10)
			})
		}
		for _, after := range []string{"10/day log", "10/day token", "10/day calendar Asia/Tokyo"} {
			run("a refund reaches the units carried by "+way, func(_ *testing.T, s site) {
				l := s.deploy("10/day fixed")
				taken := s.spend(l, 6)
				s.clock.Advance(time.Second)
				l = change(s, l, after)
				s.spend(l, 1)
				s.settle(l, taken, -4)
				s.inUse(l, 3)
			})
		}
	}
}
