package linearize

import (
	"reflect"
	"slices"
	"sort"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/weir/weir"
)

type method uint8

const (
	take method = iota
	peek
	settle
	reset
	setRules
)

// A call is the input of an operation. Its output is a weir.Decision, which is
// zero for the methods that return none.
type call struct {
	method method
	n      int64         // the cost, or Settle's delta
	taken  weir.Decision // of the call that Settle corrects
	rule   weir.Rule     // for SetRules
	// The clock just before the call and just after it. The call takes effect
	// at one of the times between, all of which are multiples of tick.
	first, last int64
	// inRealTime means that the limiter's times are not the model's, so that only
	// verdicts and counts can be compared.
	inRealTime bool
	// besideLateRefund means that the call overlapped a refund to a sliding window's previous
	// count. That count has a word of its own, which the call may have read at another moment
	// than the current one. So all that it promises is that a Take passes only if it fits.
	besideLateRefund bool
}

// usage is one key's state in the sequential model. A bucket's interval must be
// a whole number of nanoseconds.
type usage struct {
	rule weir.Rule

	emptyAt                   int64   // buckets
	window, current, previous int64   // windows
	log                       []int64 // the time of each unit, in order
}

func (u usage) isBucket() bool  { return u.rule.Burst > 0 }
func (u usage) isLog() bool     { return u.rule.Algorithm == weir.AlgorithmSlidingLog }
func (u usage) period() int64   { return int64(u.rule.Period) }
func (u usage) interval() int64 { return u.period() / u.rule.Limit }

func divUp(a, b int64) int64 { return (a + b - 1) / b }

// hasPassed reports whether u has been charged too late for a call at t to
// follow: in a later window, or with a later log entry.
func (u usage) hasPassed(t int64) bool {
	return t/u.period() < u.window || len(u.log) > 0 && t < u.log[len(u.log)-1]
}

// at returns u as it stands at time t.
func (u usage) at(t int64) usage {
	switch window := t / u.period(); {
	case u.isBucket():
		u.emptyAt = max(u.emptyAt, t)
	case u.isLog():
		live, _ := slices.BinarySearch(u.log, t-u.period()+1)
		u.log = u.log[live:]
	case window == u.window+1 && u.rule.Algorithm == weir.AlgorithmSlidingWindow:
		u.window, u.current, u.previous = window, 0, u.current
	case window > u.window:
		u.window, u.current, u.previous = window, 0, 0
	}
	return u
}

// used returns the units in use at time t, rounded up.
func (u usage) used(t int64) int64 {
	if u = u.at(t); u.isBucket() {
		return divUp(u.emptyAt-t, u.interval())
	}
	return int64(len(u.log)) + u.current + divUp(u.previous*(u.period()-t%u.period()), u.period())
}

// wait returns the time from t until n units fit.
func (u usage) wait(t, n int64) time.Duration {
	return time.Duration(sort.Search(1<<30, func(d int) bool { return u.used(t+int64(d))+n <= u.rule.Capacity() }))
}

// charge adds n units at time t, or two capacities of a bucket if that is less.
func (u usage) charge(t, n int64) usage {
	switch u = u.at(t); {
	case u.isBucket():
		u.emptyAt += min(n, 2*u.rule.Capacity()) * u.interval()
	case u.isLog():
		u.log = slices.Concat(u.log, slices.Repeat([]int64{t}, int(n)))
	default:
		u.current += n
	}
	return u
}

// unrefilled returns how much of the level that a charge left still counts at time t, as a
// time to refill, for a refund of n units. ResetAfter gives that level exactly unless the rate
// has changed, and if the rate was faster then, it may have held until now.
func (u usage) unrefilled(t int64, taken weir.Decision, n int64) int64 {
	level, life, elapsed := taken.Level*u.interval(), int64(taken.ResetAfter), t-taken.UnixNano
	capacity := u.rule.Capacity() * u.interval()
	switch {
	case taken.Level == 0:
		return capacity - elapsed
	case level-u.interval() < life && life <= level+1:
		return min(life, level, 2*capacity) - elapsed
	}
	left := max(taken.Level-1, min(n, taken.Level)) * u.interval()
	rest := min(left, 2*capacity) - elapsed
	if life < level {
		rest = min(rest, left*max(life-elapsed, 0)/life)
	}
	return rest
}

// refund gives back, at time t, what still counts of n units of an earlier charge.
func (u usage) refund(t int64, taken weir.Decision, n int64) usage {
	charged := taken.UnixNano
	window, windowsAgo := charged/u.period(), t/u.period()-charged/u.period()
	switch {
	case u.isBucket():
		u.emptyAt -= max(min(n*u.interval(), u.unrefilled(t, taken, n), u.emptyAt-t), 0)
	case u.isLog() && charged > t-u.period():
		u.log = slices.DeleteFunc(slices.Clone(u.log), func(at int64) bool {
			if at == charged {
				n--
			}
			return at == charged && n >= 0
		})
	case windowsAgo > 1, windowsAgo == 1 && u.rule.Algorithm != weir.AlgorithmSlidingWindow:
	case window == u.window:
		u.current = max(u.current-n, 0)
	case window == u.window-1:
		u.previous = max(u.previous-n, 0)
	}
	return u
}

// under returns u after a change of rule at time t. A bucket that is lowered keeps at most
// twice its new capacity.
func (u usage) under(r weir.Rule, t int64) usage {
	if u.used(t) == 0 {
		return usage{rule: r}
	}
	next := u.at(t)
	next.rule = r
	if u.isBucket() {
		level := divUp((next.emptyAt-t)*next.interval(), u.interval())
		if r.Burst < u.rule.Burst || r.Limit < u.rule.Limit {
			level = min(level, 2*r.Capacity()*next.interval())
		}
		next.emptyAt = t + level
	}
	return next
}

// decide returns the outcome of a Take or Peek at time t.
func (u usage) decide(c call, t int64) (usage, weir.Decision) {
	d := weir.Decision{Limit: u.rule.Capacity(), RetryAfter: u.wait(t, c.n), UnixNano: t}
	if d.Allowed = d.RetryAfter == 0; !d.Allowed {
		d.Reason = weir.ReasonLimited
	} else if c.method == take {
		u = u.charge(t, c.n)
	}
	d.Remaining, d.ResetAfter = max(d.Limit-u.used(t), 0), u.wait(t, d.Limit)
	if d.Allowed && c.method == take && u.isBucket() {
		d.Level = u.used(t)
	}
	return u, d
}

// countsAgree compares two decisions apart from their times. A bucket's Remaining
// may be one lower, if the call read the clock before the last charge did.
func (u usage) countsAgree(got, want weir.Decision) bool {
	if u.isBucket() && got.Remaining == want.Remaining-1 {
		got.Remaining, got.Level = got.Remaining+1, max(got.Level-1, 0)
	}
	got.UnixNano, got.RetryAfter, got.ResetAfter = want.UnixNano, want.RetryAfter, want.ResetAfter
	return got == want
}

// step returns every state in which a call with that outcome can leave u.
func (u usage) step(c call, got weir.Decision) (states []usage) {
	if c.inRealTime {
		c.taken.UnixNano = c.first
	}
	for t := c.first; t <= c.last; t += int64(tick) {
		switch {
		case c.method == reset:
			return []usage{{rule: u.rule}}
		case u.hasPassed(t):
		case c.method == setRules:
			states = append(states, u.under(c.rule, t))
		case c.method == settle && c.n > 0:
			states = append(states, u.charge(t, c.n))
		case c.method == settle:
			states = append(states, u.refund(t, c.taken, -c.n))
		case c.besideLateRefund && (c.method == peek || !got.Allowed):
			return []usage{u}
		case c.inRealTime:
			if next, want := u.decide(c, t); u.countsAgree(got, want) {
				states = append(states, next)
			}
		case t == got.UnixNano:
			if next, want := u.decide(c, t); got == want || c.besideLateRefund && want.Allowed {
				states = append(states, next)
			}
		}
	}
	return states
}

// markLateRefunds returns a copy of a sliding window's history with besideLateRefund set.
func markLateRefunds(history []porcupine.Operation) []porcupine.Operation {
	marked := slices.Clone(history)
	for _, refund := range history {
		r := refund.Input.(call)
		if r.method != settle || r.n > 0 || r.inRealTime || r.taken.UnixNano/int64(period) == r.last/int64(period) {
			continue
		}
		for i, op := range marked {
			if op.Call < refund.Return && refund.Call < op.Return {
				c := op.Input.(call)
				c.besideLateRefund = true
				marked[i].Input = c
			}
		}
	}
	return marked
}

// check judges the history of one key that starts unused under a rule.
func check(r weir.Rule, history []porcupine.Operation) porcupine.CheckResult {
	if r.Algorithm == weir.AlgorithmSlidingWindow {
		history = markLateRefunds(history)
	}
	model := porcupine.NondeterministicModel{
		Init: func() []any { return []any{usage{rule: r}} },
		Step: func(state, input, output any) (states []any) {
			for _, u := range state.(usage).step(input.(call), output.(weir.Decision)) {
				states = append(states, u)
			}
			return states
		},
		Equal: reflect.DeepEqual,
	}
	return porcupine.CheckOperationsTimeout(model.ToModel(), history, time.Minute)
}
