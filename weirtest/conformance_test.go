package weirtest_test

import (
	"context"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

func newLimiter(t *testing.T, rules []weir.Rule, clock weir.Clock) *weir.Limiter {
	t.Helper()
	l, err := weir.New(weir.Config{Rules: rules, Clock: clock, MaxKeys: 1024})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func TestLimiterConforms(t *testing.T) {
	weirtest.TestBackend(t, func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
		return newLimiter(t, rules, clock)
	})
}

func TestLimiterHasConformingPlans(t *testing.T) {
	weirtest.TestPlans(t, func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
		return newLimiter(t, rules, clock)
	})
}

func TestLimiterHasConformingCalendarRules(t *testing.T) {
	weirtest.TestCalendar(t, func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
		return newLimiter(t, rules, clock)
	})
}

func TestLimiterHasConformingConcurrencyRules(t *testing.T) {
	weirtest.TestConcurrency(t, func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
		return newLimiter(t, rules, clock)
	})
}

func TestLimiterHasConformingReservations(t *testing.T) {
	weirtest.TestReservations(t, func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
		return newLimiter(t, rules, clock)
	}, reserve)
}

func reserve(b weir.Backend, key string, n int64, maxDelay time.Duration) (time.Duration, func()) {
	var r weir.Reservation
	if l, ok := b.(interface {
		Reserve(string, int64, time.Duration) weir.Reservation
	}); ok {
		r = l.Reserve(key, n, maxDelay)
	}
	return r.Delay(), r.Cancel
}

// A backend with no optional method, which rounds waits up to microseconds.
func TestPlainBackendConforms(t *testing.T) {
	up := func(d time.Duration) time.Duration {
		return min((d + time.Microsecond - 1).Truncate(time.Microsecond), weir.Never)
	}
	plain := edited(func(d *weir.Decision) { d.RetryAfter, d.ResetAfter = up(d.RetryAfter), up(d.ResetAfter) })
	weirtest.TestBackend(t, func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
		return plain(newLimiter(t, rules, clock))
	})
}

type wrap func(*weir.Limiter) weir.Backend

// withTake replaces TakeContext, and hides the optional methods.
type withTake struct {
	weir.Backend
	take func(key string, n int64) weir.Decision
}

func (b withTake) TakeContext(_ context.Context, key string, n int64) (weir.Decision, error) {
	return b.take(key, n), nil
}

func taking(take func(l *weir.Limiter, key string, n int64) weir.Decision) wrap {
	return func(l *weir.Limiter) weir.Backend {
		return withTake{l, func(key string, n int64) weir.Decision { return take(l, key, n) }}
	}
}

func edited(edit func(*weir.Decision)) wrap {
	return taking(func(l *weir.Limiter, key string, n int64) weir.Decision {
		d := l.Take(key, n)
		edit(&d)
		return d
	})
}

func chargesDenials(l *weir.Limiter, key string, n int64) weir.Decision {
	d := l.Take(key, n)
	if !d.Allowed {
		l.Settle(key, weir.Decision{Allowed: true}, n)
	}
	return d
}

func readsThenWrites(l *weir.Limiter, key string, n int64) weir.Decision {
	d := l.Peek(key, n)
	runtime.Gosched()
	if !d.Allowed {
		return d
	}
	l.Settle(key, d, n)
	return l.Peek(key, 0)
}

// keepsKeys lists the keys it knows by the caller's own string, and starts afresh
// with a spent key that is not on the list.
func keepsKeys(l *weir.Limiter) weir.Backend {
	var listed sync.Map
	return withTake{l, func(key string, n int64) weir.Decision {
		if _, known := listed.LoadOrStore(key, true); !known && l.Peek(key, 0).Remaining == 0 {
			l.Reset(key)
		}
		return l.Take(key, n)
	}}
}

type refundsLate struct{ *weir.Limiter }

func (b refundsLate) SettleContext(ctx context.Context, key string, taken weir.Decision, delta int64) error {
	taken.UnixNano = b.Peek(key, 0).UnixNano
	return b.Limiter.SettleContext(ctx, key, taken, delta)
}

// withSettle replaces SettleContext.
type withSettle struct {
	*weir.Limiter
	settle func(l *weir.Limiter, key string, taken weir.Decision, delta int64)
}

func (b withSettle) SettleContext(_ context.Context, key string, taken weir.Decision, delta int64) error {
	b.settle(b.Limiter, key, taken, delta)
	return nil
}

func settling(settle func(l *weir.Limiter, key string, taken weir.Decision, delta int64)) wrap {
	return func(l *weir.Limiter) weir.Backend { return withSettle{l, settle} }
}

func ignoresLevel(l *weir.Limiter, key string, taken weir.Decision, delta int64) {
	taken.Level = 0
	l.Settle(key, taken, delta)
}

func capsDebt(l *weir.Limiter, key string, taken weir.Decision, delta int64) {
	usage := l.Usage(key)[0]
	l.Settle(key, taken, min(delta, usage.Limit+usage.Remaining-usage.Debt))
}

func refundsOnlyThisWindow(l *weir.Limiter, key string, taken weir.Decision, delta int64) {
	if delta > 0 || !taken.Time().Before(l.Peek(key, 0).Time().Truncate(l.Rules()[0].Period)) {
		l.Settle(key, taken, delta)
	}
}

// refundsAsIfUnbooked dates a refund so late that no pending turn holds it back.
func refundsAsIfUnbooked(l *weir.Limiter, key string, taken weir.Decision, delta int64) {
	taken.UnixNano += int64(l.Peek(key, 0).ResetAfter - taken.ResetAfter)
	l.Settle(key, taken, delta)
}

func releasesIntoAnyRule(l *weir.Limiter, key string, _ weir.Decision, delta int64) {
	l.Settle(key, l.Peek(key, 0), delta)
}

type reservesWithoutBound struct{ *weir.Limiter }

func (b reservesWithoutBound) Reserve(key string, n int64, _ time.Duration) weir.Reservation {
	return b.Limiter.Reserve(key, n, weir.Never)
}

type shortensBlocks struct{ *weir.Limiter }

func (b shortensBlocks) BlockContext(_ context.Context, key string, d time.Duration) error {
	_ = b.Block(key, 0)
	return b.Block(key, d)
}

type resetKeepsBlock struct{ *weir.Limiter }

func (b resetKeepsBlock) ResetContext(_ context.Context, key string) error {
	left := b.Peek(key, 0).RetryAfter
	b.Reset(key)
	return b.Block(key, left)
}

type peekCharges struct{ *weir.Limiter }

func (b peekCharges) PeekContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	return b.TakeContext(ctx, key, n)
}

type setRulesForgets struct{ *weir.Limiter }

func (b setRulesForgets) SetRules(rules ...weir.Rule) error {
	_ = b.Limiter.SetRules(weir.SlidingLog(1, time.Nanosecond))
	return b.Limiter.SetRules(rules...)
}

// setRulesByPosition forgets the key if the first rule changes its shape.
type setRulesByPosition struct{ *weir.Limiter }

func (b setRulesByPosition) SetRules(rules ...weir.Rule) error {
	if old := b.Rules()[0]; old.Algorithm != rules[0].Algorithm || old.Period != rules[0].Period || old.Zone != rules[0].Zone {
		b.Reset("key")
	}
	return b.Limiter.SetRules(rules...)
}

func byPosition(l *weir.Limiter) weir.Backend { return setRulesByPosition{l} }

// setRulesCuts keeps no more than twice the new limit.
type setRulesCuts struct{ *weir.Limiter }

func (b setRulesCuts) SetRules(rules ...weir.Rule) error {
	err := b.Limiter.SetRules(rules...)
	usage := b.Usage("key")[0]
	b.Settle("key", b.Peek("key", 0), min(usage.Limit-usage.Debt, 0))
	return err
}

// withPlans makes its plans by a function, which gets the rules that were asked for.
type withPlans struct {
	*weir.Limiter
	plan func(l *weir.Limiter, rules []weir.Rule) (weir.Backend, error)
}

func (b withPlans) WithRules(rules ...weir.Rule) (weir.Backend, error) {
	return b.plan(b.Limiter, rules)
}

func planning(plan func(l *weir.Limiter, rules []weir.Rule) (weir.Backend, error)) wrap {
	return func(l *weir.Limiter) weir.Backend { return withPlans{l, plan} }
}

func planForgets(l *weir.Limiter, rules []weir.Rule) (weir.Backend, error) {
	l.Reset("key")
	return weir.WithRules(l, rules...)
}

func planIsParent(l *weir.Limiter, rules []weir.Rule) (weir.Backend, error) {
	return l, l.SetRules(rules...)
}

func planKeepsRate(l *weir.Limiter, rules []weir.Rule) (weir.Backend, error) {
	kept := l.Rules()[0]
	kept.Burst = rules[0].Burst
	plan, err := weir.WithRules(l, kept)
	return withRules{plan, rules}, err
}

// planWaitsOutOldRate lets only a call that passes move its key to the plan's rate.
func planWaitsOutOldRate(l *weir.Limiter, rules []weir.Rule) (weir.Backend, error) {
	plan, err := l.WithRules(rules...)
	return withTake{plan, func(key string, n int64) weir.Decision {
		if d := plan.Peek(key, n); !d.Allowed {
			return d
		}
		return plan.Take(key, n)
	}}, err
}

func planPairsByPosition(l *weir.Limiter, rules []weir.Rule) (weir.Backend, error) {
	for i := range rules {
		rules[i].Name = l.Rules()[i].Name
	}
	return weir.WithRules(l, rules...)
}

// planFreezesParent gives the parent's present numbers for the rules that it was not asked for.
func planFreezesParent(l *weir.Limiter, rules []weir.Rule) (weir.Backend, error) {
	plan, err := l.WithRules(rules...)
	if err != nil {
		return nil, err
	}
	return weir.WithRules(l, plan.Rules()...)
}

func planKeepsItsRules(l *weir.Limiter, rules []weir.Rule) (weir.Backend, error) {
	plan, err := weir.WithRules(l, rules...)
	return withRules{plan, rules}, err
}

// withRules claims to have other rules than it does.
type withRules struct {
	weir.Backend
	rules []weir.Rule
}

func (b withRules) Rules() []weir.Rule { return b.rules }

func editedRule(edit func(r *weir.Rule)) wrap {
	return func(l *weir.Limiter) weir.Backend {
		asked := l.Rules()
		r := asked[0]
		edit(&r)
		_ = l.SetRules(r)
		return withRules{l, asked}
	}
}

// Each fault is listed with the subtest that is there to catch it.
var faults = []struct {
	name, caughtBy string
	wrap           wrap
}{
	{"RetryEarly", "token/RetryAfter", edited(func(d *weir.Decision) { d.RetryAfter -= time.Microsecond })},
	{"RetryLate", "sliding/RetryAfter", edited(func(d *weir.Decision) { d.RetryAfter += time.Microsecond })},
	{"NoResetAfter", "log/Timeline", edited(func(d *weir.Decision) { d.ResetAfter = 0 })},
	{"NoRuleIndex", "stacked/LongFirst", edited(func(d *weir.Decision) { d.RuleIndex = 0 })},
	{"ChargesDenials", "fixed/DenialIsFree", taking(chargesDenials)},
	{"ReadsThenWrites", "token/ConcurrentTakes", taking(readsThenWrites)},
	{"NegativeIsFree", "leaky/OddCosts", taking(func(l *weir.Limiter, key string, n int64) weir.Decision {
		return l.Take(key, max(n, 0))
	})},
	{"CutsKeys", "token/OddKeys", taking(func(l *weir.Limiter, key string, n int64) weir.Decision {
		return l.Take(key[:min(len(key), 1024)], n)
	})},
	{"KeepsKeys", "token/KeyNotKept", keepsKeys},
	{"RefundsLate", "fixed/SettleLate", func(l *weir.Limiter) weir.Backend { return refundsLate{l} }},
	{"NoLevel", "token/Timeline", edited(func(d *weir.Decision) { d.Level = 0 })},
	{"RefundsWhatRefilled", "token/RefundAfterRefill", func(l *weir.Limiter) weir.Backend { return refundsLate{l} }},
	{"IgnoresLevel", "leaky/RefundByLevel", settling(ignoresLevel)},
	{"CapsDebt", "token/DebtsAddUp", settling(capsDebt)},
	{"CapsCount", "fixed/Debt", settling(capsDebt)},
	{"RefundsOnlyThisWindow", "sliding/RefundAcrossEdge", settling(refundsOnlyThisWindow)},
	{"ShortensBlocks", "token/Block", func(l *weir.Limiter) weir.Backend { return shortensBlocks{l} }},
	{"ResetKeepsBlock", "token/Reset", func(l *weir.Limiter) weir.Backend { return resetKeepsBlock{l} }},
	{"Nil", "token/Reset", func(*weir.Limiter) weir.Backend { return nil }},
	{"PeekCharges", "token/Peek", func(l *weir.Limiter) weir.Backend { return peekCharges{l} }},
	{"SetRulesForgets", "SetRules/ByName", func(l *weir.Limiter) weir.Backend { return setRulesForgets{l} }},
	{"PairsByPosition", "calendar/RuleAddedInFront", byPosition},
	{"NewShapeForgets", "calendar/FromFixed", byPosition},
	{"NewHoldForgets", "concurrent/LongerHold", byPosition},
	{"SetRulesCuts", "SetRules/LoweredAndRaised", func(l *weir.Limiter) weir.Backend { return setRulesCuts{l} }},
	{"NoPlans", "plan/token/Timeline", edited(func(*weir.Decision) {})},
	{"PlanForgets", "plan/fixed/OneUsage", planning(planForgets)},
	{"PlanIsParent", "plan/log/OneUsage", planning(planIsParent)},
	{"PlanKeepsRate", "plan/token/LastRate", planning(planKeepsRate)},
	{"PlanNeedNotPair", "plan/Pairing", planning(planIsParent)},
	{"PlanWaitsOutOldRate", "plan/token/Upgrade", planning(planWaitsOutOldRate)},
	{"PlanPairsByPosition", "plan/NamesInAnyOrder", planning(planPairsByPosition)},
	{"PlanFreezesParent", "plan/Partial", planning(planFreezesParent)},
	{"PlanKeepsItsRules", "plan/ParentAddsRule", planning(planKeepsItsRules)},
	{"NoZone", "calendar/ShortDay", editedRule(func(r *weir.Rule) { r.Zone = "" })},
	{"NoSummerTime", "calendar/LongDay", editedRule(func(r *weir.Rule) { r.Zone = "UTC+01:00" })},
	{"EpochWeeks", "calendar/Week", editedRule(func(r *weir.Rule) { *r = weir.FixedWindow(r.Limit, r.Period) })},
	{"UnitsFade", "concurrent/ReleaseInNextWindow", editedRule(func(r *weir.Rule) { *r = weir.SlidingWindow(r.Limit, r.Period).Named(r.Name) })},
	{"ReleasesLate", "concurrent/Lapse", func(l *weir.Limiter) weir.Backend { return refundsLate{l} }},
	{"ReleasesIntoBucket", "concurrent/ReplacedByBucket", settling(releasesIntoAnyRule)},
	{"RefundFreesTurn", "reserve/RefundKeepsTurns", settling(refundsAsIfUnbooked)},
	{"NoReservations", "reserve/Queue", edited(func(*weir.Decision) {})},
	{"NoMaxDelay", "reserve/RefusalIsFree", func(l *weir.Limiter) weir.Backend { return reservesWithoutBound{l} }},
}

// A failure cannot be taken back, so the suite meets each fault in a child process.
func TestFaultsAreCaught(t *testing.T) {
	const inChild = "WEIRTEST_FAULT"
	for _, f := range faults {
		t.Run(f.name, func(t *testing.T) {
			if os.Getenv(inChild) != "" {
				factory := func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
					return f.wrap(newLimiter(t, rules, clock))
				}
				weirtest.TestBackend(t, factory)
				weirtest.TestPlans(t, factory)
				weirtest.TestCalendar(t, factory)
				weirtest.TestConcurrency(t, factory)
				weirtest.TestReservations(t, factory, reserve)
				return
			}
			subtest := t.Name() + "/" + f.caughtBy
			child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+strings.ReplaceAll(subtest, "/", "$/^")+"$")
			child.Env = append(os.Environ(), inChild+"=1")
			out, err := child.CombinedOutput()
			if text := string(out); !strings.Contains(text, "--- FAIL: "+subtest+" ") || strings.Contains(text, "panic:") {
				t.Fatalf("%s did not report the fault (%v):\n%s", f.caughtBy, err, out)
			}
		})
	}
}
