package monitor

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/weir/weir"
)

// A Monitor is a [weir.Backend] that watches the calls it hands on to another, and can do
// all that the other can. Make one with [New]. It is safe for concurrent use, starts no
// goroutine, and needs no closing.
//
// It counts each take, wait and reservation once. A claim counts as allowed only if its whole
// request is. A wait that is refused or abandoned counts as the denial that made it wait.
type Monitor struct {
	*weir.Wrapper
	recent *recentSeries
	*family
}

func newMonitor(backend weir.Backend, recent *recentSeries, f *family) *Monitor {
	m := &Monitor{recent: recent, family: f}
	m.Wrapper = weir.Wrap(backend, m.observe)
	m.Adopt(m)
	m.Observe((*observer)(m))
	return m
}

// An observer is a Monitor as a [weir.Observer]. Shadow mode changes nothing for the calls that it sees.
type observer Monitor

func (o *observer) Refunded() { o.events.add(countRefunds) }

func (o *observer) Passed(rule string, index uint8) {
	o.recent.find(&o.rules, rule, index).add(countAllowed)
}

// A family is what a Monitor shares with its plans.
type family struct {
	root   weir.Backend // the one given to New
	shadow atomic.Bool
	rules  seriesTable
	events counters
	names  *namer
	top    *topKeys // nil if none are kept
	log    *logger  // nil if nothing is logged
	config Config
}

// New returns a Monitor of backend, or an error that names what is wrong with c.
// Only calls made through the Monitor are seen.
func New(backend weir.Backend, c Config) (*Monitor, error) {
	if backend == nil || backend == (*weir.Limiter)(nil) {
		return nil, errors.New("monitor: the backend is nil; give the limiter to watch")
	}
	if err := c.complete(); err != nil {
		return nil, err
	}
	names := newNamer(c)
	log, err := newLogger(c, names)
	if err != nil {
		return nil, err
	}
	m := newMonitor(backend, new(recentSeries), &family{root: backend, events: newCounters(), names: names, log: log, config: c})
	m.shadow.Store(c.Shadow)
	if c.TopKeys > 0 {
		m.top = newTopKeys(c.TopWindow, names)
	}
	return m, nil
}

// WithRules returns a *Monitor of a plan of m's backend, as made by
// [weir.WithRules]. It is m with other numbers: the two have the same name, counts,
// most-denied keys, log and shadow mode, and give the same [Snapshot]. So only m
// needs to be served or exported, and a plan that is dropped is collected.
//
// A plan's calls count under its rules' names. Leave those out to count with m's
// rules, or name them after a tier. Only 64 names are kept apart.
func (m *Monitor) WithRules(rules ...weir.Rule) (weir.Backend, error) {
	backend, err := weir.WithRules(m.Unwrap(), rules...)
	if err != nil {
		return nil, err
	}
	return m.WithBackend(backend), nil
}

// WithBackend is [Monitor.WithRules] for a backend that is m's with other numbers by some other
// means, such as another weight of a fair limiter. It must not be nil.
func (m *Monitor) WithBackend(backend weir.Backend) *Monitor {
	p := newMonitor(backend, m.recent, m.family)
	own := m.Rules()
	for i, r := range own {
		m.rules.find(r.Name, uint8(i)) // before the plans' names can fill the table
	}
	// Plans with different names would keep overwriting one cache.
	if !slices.EqualFunc(own, p.Rules(), func(a, b weir.Rule) bool { return a.Name == b.Name }) {
		p.recent = new(recentSeries)
	}
	return p
}

// Name returns the monitor's [Config].Name, or "default".
func (m *Monitor) Name() string { return m.config.Name }

// SetShadow turns shadow mode on or off, under live traffic. Callers already
// asleep in a wait go on waiting.
//
// In shadow mode no call is denied and none waits. A call that the backend denies
// is counted as shadowed, and its Decision comes back with Allowed true, no
// RetryAfter, and its Reason kept. A call that the backend fails to answer counts
// as an error and is allowed too, with a Limit of 0, unless its context has
// ended. Both are treated as uncharged, so settling their Decisions does nothing.
// A wait returns at once, and counts as shadowed if it would have slept.
func (m *Monitor) SetShadow(on bool) { m.shadow.Store(on) }

// Shadow reports whether shadow mode is on.
func (m *Monitor) Shadow() bool { return m.shadow.Load() }

// TakeContext takes from the backend, and counts the outcome.
func (m *Monitor) TakeContext(ctx context.Context, key string, n int64) (d weir.Decision, err error) {
	// This is observe written out for a lone take, which is the hot path.
	if d, err = m.Unwrap().TakeContext(ctx, key, n); err != nil {
		return m.unanswered(ctx, d, m.failed(ctx, "take", key, err))
	}
	if m.Shadow() {
		shadowAllow(&d)
	}
	m.record(ctx, key, n, &d)
	return d, nil
}

// observe is m's [weir.Interceptor].
func (m *Monitor) observe(ctx context.Context, c *weir.Call) {
	switch op, key, refund := c.Op, c.Key, c.Op == weir.OpSettle && c.N < 0; op {
	case weir.OpTake, weir.OpWait, weir.OpPeek:
		m.observeDecision(ctx, c, m.Shadow())
	case weir.OpReserve:
		m.observeReservation(ctx, c)
	default:
		if isShadowAllowed(&c.Decision) { // so nothing was charged
			return
		}
		if c.Next(ctx); m.failed(ctx, op.String(), key, c.Err) == nil && refund {
			m.events.add(countRefunds)
		}
	}
}

func (m *Monitor) observeDecision(ctx context.Context, c *weir.Call, shadow bool) {
	op, key, n := c.Op, c.Key, c.N
	if c.Paced {
		op = weir.OpWait
	}
	c.Shadow = c.Shadow || shadow
	c.Next(ctx)
	if c.Err != nil {
		var refusal *weir.WaitError
		if !errors.As(c.Err, &refusal) {
			_ = m.failed(ctx, op.String(), key, c.Err)
			if shadow {
				c.Decision, c.Err = m.unanswered(ctx, c.Decision, c.Err)
			}
		} else if refusal.Decision.Reason != weir.ReasonNone && !shadow {
			m.record(ctx, key, n, &refusal.Decision)
		}
		return
	}
	isCounted := c.Passed || !c.Decision.Allowed || isShadowAllowed(&c.Decision)
	if shadow {
		shadowAllow(&c.Decision)
	}
	if isCounted && !c.Retry && op != weir.OpPeek {
		m.record(ctx, key, n, &c.Decision)
	}
}

// observeReservation counts a reservation under the first rule, as it has no Decision to name
// another. In shadow mode it is a take, and has no delay.
func (m *Monitor) observeReservation(ctx context.Context, c *weir.Call) {
	if m.Shadow() {
		c.Op = weir.OpTake
		if m.observeDecision(ctx, c, true); c.Err == nil {
			c.Reservation = weir.NewReservation(0, nil)
		}
		return
	}
	key, n := c.Key, c.N
	if c.Next(ctx); m.failed(ctx, "reserve", key, c.Err) != nil {
		return
	}
	d := weir.Decision{Allowed: c.Reservation != nil && c.Reservation.OK()}
	if rules := m.Rules(); len(rules) > 0 {
		d.Rule = rules[0].Name
	}
	if !d.Allowed {
		d.Reason = weir.ReasonLimited
	}
	m.record(ctx, key, n, &d)
}

// record counts the Decision that a caller is about to get.
func (m *Monitor) record(ctx context.Context, key string, n int64, d *weir.Decision) {
	counter := counterOf(d)
	s := m.recent.find(&m.rules, d.Rule, d.RuleIndex)
	s.add(counter)
	if counter == countAllowed {
		return
	}
	if m.top != nil {
		m.top.add(key)
	}
	if m.log != nil {
		m.log.denial(ctx, key, n, s.label, d)
	}
}

// failed counts and logs err, if any, and returns it. An error caused by the
// caller cancelling ctx is not the backend's failure, and is not counted.
func (m *Monitor) failed(ctx context.Context, op, key string, err error) error {
	if err == nil || errors.Is(err, context.Canceled) && ctx.Err() != nil {
		return err
	}
	m.events.add(countErrors)
	if m.log != nil {
		m.log.failure(ctx, op, key, err)
	}
	return err
}

// unansweredAt is the UnixNano that marks a Decision returned by shadow mode in
// place of a backend error.
const unansweredAt = -1

// unanswered returns the result of a call on which the backend failed: an allowed
// Decision in shadow mode, unless ctx has ended, and otherwise the error.
func (m *Monitor) unanswered(ctx context.Context, d weir.Decision, err error) (weir.Decision, error) {
	if m.Shadow() && ctx.Err() == nil {
		return weir.Decision{Allowed: true, UnixNano: unansweredAt}, nil
	}
	return d, err
}

// shadowAllow turns a denial into an allowed Decision. It leaves a Reason set,
// which is how isShadowAllowed recognizes it.
func shadowAllow(d *weir.Decision) {
	if !d.Allowed {
		d.Allowed, d.Reason, d.RetryAfter = true, max(d.Reason, weir.ReasonLimited), 0
	}
}

// isShadowAllowed reports whether d was allowed only because of shadow mode, and
// so charged nothing.
func isShadowAllowed(d *weir.Decision) bool {
	return d.Allowed && (d.Reason != weir.ReasonNone || d.Limit == 0 && d.UnixNano == unansweredAt)
}
