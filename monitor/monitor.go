package monitor

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/typednil"
)

// A Monitor is a [weir.Backend], [weir.Peeker] and [weir.Waiter] that watches
// the calls it hands on to another backend. Make one with [New]. It is safe for
// concurrent use, starts no goroutine, and needs no closing.
type Monitor struct {
	backend weir.Backend
	local   *weir.Limiter // set if backend is a *weir.Limiter, to avoid copying each Decision
	recent  *recentSeries
	*family
}

// A family is what a Monitor shares with its plans.
type family struct {
	root   weir.Backend // the one given to New
	shadow atomic.Bool
	rules  seriesTable
	events counters
	top    *topKeys // nil if none are kept
	log    *logger  // nil if nothing is logged
	config Config
}

// New returns a Monitor of backend, or an error that names what is wrong with c.
// Only calls made through the Monitor are seen.
func New(backend weir.Backend, c Config) (*Monitor, error) {
	if what := typednil.Describe(reflect.ValueOf(backend)); what != "" {
		return nil, fmt.Errorf("monitor: the backend is %s; give the limiter to watch", what)
	}
	if err := c.complete(); err != nil {
		return nil, err
	}
	log, err := newLogger(c)
	if err != nil {
		return nil, err
	}
	local, _ := backend.(*weir.Limiter)
	m := &Monitor{backend, local, new(recentSeries), &family{root: backend, events: newCounters(), log: log, config: c}}
	m.shadow.Store(c.Shadow)
	if c.TopKeys > 0 {
		m.top = newTopKeys(c.TopWindow)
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
	backend, err := weir.WithRules(m.backend, rules...)
	if err != nil {
		return nil, err
	}
	local, _ := backend.(*weir.Limiter)
	p := &Monitor{backend, local, m.recent, m.family}
	own := m.Rules()
	for i, r := range own {
		m.rules.find(r.Name, uint8(i)) // before the plans' names can fill the table
	}
	// Plans with different names would keep overwriting one cache.
	if !slices.EqualFunc(own, p.Rules(), func(a, b weir.Rule) bool { return a.Name == b.Name }) {
		p.recent = new(recentSeries)
	}
	return p, nil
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
func (m *Monitor) SetShadow(on bool) { m.shadow.Store(on) }

// Shadow reports whether shadow mode is on.
func (m *Monitor) Shadow() bool { return m.shadow.Load() }

// Unwrap returns the backend that m watches.
func (m *Monitor) Unwrap() weir.Backend { return m.backend }

// Rules returns the backend's rules.
func (m *Monitor) Rules() []weir.Rule { return m.backend.Rules() }

// TakeContext takes from the backend, and counts the outcome.
func (m *Monitor) TakeContext(ctx context.Context, key string, n int64) (d weir.Decision, err error) {
	if m.local != nil {
		m.local.TakeInto(&d, key, n)
	} else if d, err = m.backend.TakeContext(ctx, key, n); err != nil {
		return m.unanswered(ctx, d, m.failed(ctx, "take", err))
	}
	if d.Allowed && d.Reason == weir.ReasonNone {
		if s := m.recent.cached(d.Rule, d.RuleIndex); s != nil {
			s.add(countAllowed)
			return d, nil
		}
	}
	if m.Shadow() {
		shadowAllow(&d)
	}
	m.record(ctx, key, n, &d)
	return d, nil
}

// WaitContext waits as [weir.WaitAll] does on the backend, whether or not that is
// a [weir.Waiter], and counts the outcome once. A wait that is refused or
// abandoned is counted as the denial that made it wait.
func (m *Monitor) WaitContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	shadow := m.Shadow()
	if shadow && ctx.Err() == nil {
		// If shadow mode is turned off during this call, TakeContext can deny.
		// The call then waits as usual.
		if d, err := m.TakeContext(ctx, key, n); err != nil || d.Allowed {
			return d, err
		}
	}
	d, err := weir.WaitAll(ctx, weir.Claim{Backend: m.backend, Key: key, N: n})
	if err == nil {
		m.record(ctx, key, n, &d)
		return d, nil
	}
	var refusal *weir.WaitError
	if !errors.As(err, &refusal) {
		return d, m.failed(ctx, "wait", err)
	}
	if refusal.Decision.Reason != weir.ReasonNone && !shadow {
		m.record(ctx, key, n, &refusal.Decision)
	}
	return d, err
}

// PeekContext returns the Decision that TakeContext would, and counts nothing but
// errors. If the backend is not a [weir.Peeker], it takes a cost of 0, and then
// takes n only if that looks sure to be denied. In that case it cannot predict a
// denial for a full table.
func (m *Monitor) PeekContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	d, err := peek(ctx, m.backend, key, n)
	if err != nil {
		return m.unanswered(ctx, d, m.failed(ctx, "peek", err))
	}
	if m.Shadow() {
		shadowAllow(&d)
	}
	return d, nil
}

// SettleContext settles with the backend, unless taken passed only by shadow mode.
func (m *Monitor) SettleContext(ctx context.Context, key string, taken weir.Decision, delta int64) error {
	if isShadowAllowed(&taken) {
		return nil
	}
	err := m.backend.SettleContext(ctx, key, taken, delta)
	if err == nil && taken.Allowed && delta < 0 {
		m.events.add(countRefunds)
	}
	return m.failed(ctx, "settle", err)
}

// BlockContext blocks key in the backend. Shadow mode lets a blocked key through too.
func (m *Monitor) BlockContext(ctx context.Context, key string, d time.Duration) error {
	return m.failed(ctx, "block", m.backend.BlockContext(ctx, key, d))
}

// ResetContext resets key in the backend. The counts stay.
func (m *Monitor) ResetContext(ctx context.Context, key string) error {
	return m.failed(ctx, "reset", m.backend.ResetContext(ctx, key))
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
func (m *Monitor) failed(ctx context.Context, op string, err error) error {
	if err == nil || errors.Is(err, context.Canceled) && ctx.Err() != nil {
		return err
	}
	m.events.add(countErrors)
	if m.log != nil {
		m.log.failure(ctx, op, err)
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
