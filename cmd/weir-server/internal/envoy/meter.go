package envoy

import (
	"cmp"
	"fmt"
	"slices"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

// This file makes the backends through which a limit charges its counter.

// terms are what makes one meter differ from another.
type terms struct {
	counter string
	rule    weir.Rule
	shadow  bool
}

// A meter charges a counter by one rule.
type meter struct {
	own weir.Backend
	// wide has room for debt, and quiet is the same without the monitor.
	wide, quiet weir.Backend
	shown       *rls.RateLimitResponse_RateLimit
}

// shadowMonitors has the monitors of nodes in shadow mode, by the monitor of their counter.
type shadowMonitors map[*monitor.Monitor]*monitor.Monitor

// setMeters gives limits their meters. Those with the same terms get the same one. The caller holds s.mu.
func (s *Service) setMeters(limits []*limit) (_ shadowMonitors, err error) {
	meters, shadows := map[terms]*meter{}, shadowMonitors{}
	for _, l := range limits {
		if meters[l.terms] == nil {
			if meters[l.terms], err = s.newMeter(l.terms, shadows); err != nil {
				return nil, err
			}
		}
		l.meter = meters[l.terms]
	}
	return shadows, nil
}

// newMeter returns the meter of some terms. It adds any monitor for shadow mode to shadows. The caller holds s.mu.
func (s *Service) newMeter(t terms, shadows shadowMonitors) (_ *meter, err error) {
	watcher := s.monitorOf(t.counter)
	if counter := watcher; t.shadow {
		if watcher = cmp.Or(shadows[counter], s.shadows[counter]); watcher == nil {
			watcher, err = monitor.New(counter.Unwrap(), monitor.Config{Name: t.counter + " (shadow)", Shadow: true, TopKeys: -1})
		}
		if shadows[counter] = watcher; err != nil {
			return nil, err
		}
	}
	m := &meter{shown: describe(t.rule)}
	if m.own, err = watcher.WithRules(t.rule); err != nil {
		return nil, fmt.Errorf("rule %q: %w", t.rule, err)
	}
	if m.quiet, err = weir.WithRules(watcher.Unwrap(), withRoomForDebt(t.rule)); err != nil {
		return nil, fmt.Errorf("rule %q: %w", t.rule, err)
	}
	m.wide = watcher.WithBackend(m.quiet)
	return m, nil
}

func (s *Service) monitorOf(counter string) *monitor.Monitor {
	all := s.policy.Monitors()
	return all[slices.IndexFunc(all, func(m *monitor.Monitor) bool { return m.Name() == counter })]
}
