package monitor

import (
	"context"
	"errors"
	"slices"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/joint"
)

var errNotJoined = errors.New("monitor: the claims are not all on monitors of one Redis client, with a decision for each; use weir.TakeAll or weir.SettleEach")

// Joins reports whether b is a Monitor whose backend can share a call with m's, as Redis
// limiters on one client can. [weir.TakeAll] and [weir.SettleEach] use it.
func (m *Monitor) Joins(b weir.Backend) bool {
	o, ok := b.(*Monitor)
	return ok && o != nil && joint.Joins(m.backend, o.backend)
}

// TakeJointly is for [weir.TakeAll], which is the function to call. It hands the claims on
// in one call, unless a monitor is in shadow mode. It counts those that are charged or denied.
func (m *Monitor) TakeJointly(ctx context.Context, each []weir.Decision, claims []weir.Claim, charge bool) error {
	inner, monitors, ok := joint.Unwrap[*Monitor](m, each, claims)
	if !ok {
		return errNotJoined
	}
	if slices.ContainsFunc(monitors, (*Monitor).Shadow) {
		return takeInTurn(ctx, each, inner, monitors, charge)
	}
	backend, _ := m.backend.(joint.Backend) // since it joins the others
	if err := backend.TakeJointly(ctx, each, inner, charge); err != nil {
		return failedAll(ctx, monitors, "take", err)
	}
	denied := slices.ContainsFunc(each[:len(claims)], func(d weir.Decision) bool { return !d.Allowed })
	for i, c := range claims {
		if charge && each[i].Allowed != denied {
			monitors[i].record(ctx, c.Key, c.N, &each[i])
		}
	}
	return nil
}

// takeInTurn asks the monitors one after another, so that a denial which shadow mode
// lets through keeps no other claim from being charged. It overwrites the claims' backends.
func takeInTurn(ctx context.Context, each []weir.Decision, claims []weir.Claim, monitors []*Monitor, charge bool) (err error) {
	type unjoined struct {
		weir.Backend
		weir.Peeker
	}
	for i, m := range monitors {
		if claims[i].Backend = (unjoined{m, m}); !charge && err == nil {
			each[i], err = m.PeekContext(ctx, claims[i].Key, claims[i].N)
		}
	}
	if charge {
		_, err = weir.TakeEach(ctx, each, claims...)
	}
	return err
}

// SettleJointly is for [weir.SettleEach], which is the function to call. It settles in one
// call the claims that did not pass only by shadow mode.
func (m *Monitor) SettleJointly(ctx context.Context, each []weir.Decision, claims []weir.Claim) error {
	inner, monitors, ok := joint.Unwrap[*Monitor](m, each, claims)
	if !ok {
		return errNotJoined
	}
	for i := range inner {
		if isShadowAllowed(&each[i]) {
			inner[i].N = 0
		}
	}
	backend, _ := m.backend.(joint.Backend) // since it joins the others
	if err := backend.SettleJointly(ctx, each, inner); err != nil {
		return failedAll(ctx, monitors, "settle", err)
	}
	for i, c := range inner {
		if each[i].Allowed && c.N < 0 {
			monitors[i].events.add(countRefunds)
		}
	}
	return nil
}

// failedAll counts one failure for each monitor and its plans, and returns err.
func failedAll(ctx context.Context, monitors []*Monitor, op string, err error) error {
	for i, m := range monitors {
		if !slices.ContainsFunc(monitors[:i], func(o *Monitor) bool { return o.family == m.family }) {
			_ = m.failed(ctx, op, err)
		}
	}
	return err
}
