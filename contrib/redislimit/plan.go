package redislimit

import (
	"slices"
	"time"

	"github.com/weir/weir"
)

// Rules returns a copy of the rules in force.
func (l *Limiter) Rules() []weir.Rule { return l.ruleSet().rules() }

// ruleSet returns the rules in force. Those of a plan may have to catch up with its parent's.
func (l *Limiter) ruleSet() *ruleSet {
	if s := l.cached.Load(); s.version == l.version.Load() {
		return s
	}
	l.setting.Lock()
	defer l.setting.Unlock()
	return l.refresh()
}

// refresh is ruleSet for a caller that holds l.setting.
func (l *Limiter) refresh() *ruleSet {
	if s, version := l.cached.Load(), l.version.Load(); s == nil || s.version != version {
		l.cached.Store(newRuleSet(l.local.Rules(), l.stored, version))
	}
	return l.cached.Load()
}

// SetRules is [weir.Limiter.SetRules], for this process alone. It does not talk to the
// server: a key's usage is converted when the key is next used. So a rule that is dropped
// and later restored still has its earlier usage.
func (l *Limiter) SetRules(rules ...weir.Rule) error {
	return l.setRules(rules, (*weir.Limiter).SetRules)
}

// Reshape is [weir.Limiter.Reshape], as [Limiter.SetRules] is that of a weir.Limiter.
func (l *Limiter) Reshape(rules ...weir.Rule) error {
	return l.setRules(rules, (*weir.Limiter).Reshape)
}

// setRules changes the rules. If there are plans, set does so for the local limiter that has their numbers.
func (l *Limiter) setRules(rules []weir.Rule, set func(*weir.Limiter, ...weir.Rule) error) error {
	if err := validateRules(rules); err != nil {
		return err
	}
	l.setting.Lock()
	defer l.setting.Unlock()
	if l.local != nil {
		if err := set(l.local, rules...); err != nil {
			return err
		}
		rules = l.local.Rules()
	}
	if !l.isPlan {
		l.stored = l.replace(rules)
	}
	l.cached.Store(newRuleSet(rules, l.stored, l.version.Add(1)))
	l.wakeShutOut()
	return nil
}

// WithRules is [weir.Limiter.WithRules]. The plan shares l's connection and batches,
// and is a *Limiter. It does not talk to the server.
func (l *Limiter) WithRules(rules ...weir.Rule) (weir.Backend, error) {
	if err := validateRules(rules); err != nil {
		return nil, err
	}
	l.setting.Lock()
	defer l.setting.Unlock()
	local, err := l.local, error(nil)
	if local == nil {
		local, err = weir.New(weir.Config{Rules: l.cached.Load().rules(), MaxKeys: 1, SweepInterval: -1, Clock: stoppedClock{}})
		if err != nil {
			return nil, err
		}
	}
	plan := &Limiter{family: l.family, isPlan: true}
	if plan.local, err = local.WithRules(rules...); err != nil {
		return nil, err
	}
	if l.local == nil {
		// From now on records say that their usage may be a plan's, so that no node cuts it.
		l.local, l.stored = local, slices.Clone(l.stored)
		for i := range l.stored {
			l.stored[i].shape[0] |= hasPlans
		}
		l.version.Add(1)
	}
	plan.refresh()
	return plan, nil
}

// stoppedClock spares a local limiter the timer that would follow the wall clock.
type stoppedClock struct{}

func (stoppedClock) Now() time.Time { return time.Unix(0, 0) }
