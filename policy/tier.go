package policy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// A tier is a limit with the numbers of one plan, or of an override on top of one.
type tier struct {
	backends [2]*Backend // for each of the limit's parts
	// An override's tier has the one that it changed, and the next in its exception's list.
	plan, next *tier

	rules  []weir.Rule
	weight float64
}

// An override is an Override that has been checked.
type override struct {
	until time.Time
	*exception
}

// An exception is the numbers of all the overrides that give the same rules. Few of those are
// in use at once, and each with few plans, so their tiers are made when they are first needed.
type exception struct {
	numbers numbers
	tiers   atomic.Pointer[tier] // a list that grows only at its head
}

func (l *limit) setPlans(t *table, c *Limit) error {
	for _, name := range slices.Sorted(maps.Keys(c.Plans)) {
		n, err := newNumbers(l.base.rules, c.Plans[name])
		if err == nil {
			l.vary(n)
			err = l.addPlan(t, name, &tier{rules: n.applyTo(l.base.rules, false), weight: 1})
		}
		if err != nil {
			return in(fmt.Sprintf("plans.%.100s", quoteIfOdd(name)), err)
		}
	}
	return nil
}

func (l *limit) setWeights(t *table, c *Limit) error {
	const least, most = 1e-9, 1e9 // as in package fair
	for _, name := range slices.Sorted(maps.Keys(c.Weights)) {
		weight := c.Weights[name]
		err := l.addPlan(t, name, &tier{rules: l.base.rules, weight: weight})
		if !(weight >= least && weight <= most) {
			err = fmt.Errorf("the weight is %v; use a positive number, from %v to %v", weight, least, most)
		}
		if err != nil {
			return in(fmt.Sprintf("weights.%.100s", quoteIfOdd(name)), err)
		}
	}
	return nil
}

func (l *limit) addPlan(t *table, name string, plan *tier) error {
	if !isName(name) {
		return fmt.Errorf("the plan's name is not valid; use 1 to %d bytes of printable text", maxName)
	}
	number := t.usePlan(name)
	l.plans = append(l.plans, make([]*tier, max(number+1-len(l.plans), 0))...)
	l.plans[number] = plan
	return nil
}

func (l *limit) setOverrides(t *table, c *Limit) error {
	if len(c.Overrides) == 0 {
		return nil
	}
	l.overrides = make(map[string]override, len(c.Overrides))
	exceptions := map[string]*exception{}
	for i := range c.Overrides {
		if err := l.addOverride(t, &c.Overrides[i], exceptions); err != nil {
			return in(fmt.Sprintf("overrides[%d]", i), err)
		}
	}
	return nil
}

// addOverride adds one. exceptions has those made so far, by the text of their rules.
func (l *limit) addOverride(t *table, o *Override, exceptions map[string]*exception) error {
	key, err := l.keyOfOverride(t, o)
	if err != nil {
		return in("key", err)
	}
	if len(o.Rules) == 0 {
		return errors.New("rules: there is none; give those whose numbers differ")
	}
	var text strings.Builder
	for _, r := range o.Rules[:min(len(o.Rules), len(l.base.rules)+1)] { // more are refused below
		text.WriteString(r.String() + "\n")
	}
	e := exceptions[text.String()]
	if e == nil {
		e = new(exception)
		if e.numbers, err = newNumbers(l.base.rules, o.Rules); err != nil {
			return in("rules", err)
		}
		exceptions[text.String()] = e
		l.vary(e.numbers)
	}
	l.overrides[key] = override{o.Until, e}
	return nil
}

// keyOfOverride keeps the key out of its errors, since it may be a credential.
func (l *limit) keyOfOverride(t *table, o *Override) (string, error) {
	if len(o.Key) != len(l.key) {
		return "", fmt.Errorf("there are %d values; give %d, one for each attribute of the limit's key", len(o.Key), len(l.key))
	}
	var v values
	for j, i := range l.key {
		if o.Key[j] == "" || len(o.Key[j]) > maxValue {
			return "", fmt.Errorf("the value of %s has %d bytes; use 1 to %d", t.attributes[i].name, len(o.Key[j]), maxValue)
		}
		v[i] = t.attributes[i].spelt(o.Key[j])
	}
	key, err := t.keyOf(l, &v)
	if _, twice := l.overrides[key]; err == nil && twice {
		return "", errors.New("an earlier override has the same; join the two")
	}
	return key, err
}

// errStale is wrapped by the error for a limit whose rules a reload is changing beneath its table. That
// is also why an override's backends may not be made.
var errStale = errors.New("its rules are being reloaded")

// tierOf returns the tier of a key under a plan.
func (t *table) tierOf(l *limit, key string, plan int) (*tier, error) {
	for _, p := range l.parts {
		if p.isStale.Load() {
			return nil, errStale
		}
	}
	own := l.base
	if plan < len(l.plans) && l.plans[plan] != nil {
		own = l.plans[plan]
	}
	if l.overrides == nil {
		return own, nil
	}
	o, ok := l.overrides[key]
	if !ok || !o.until.IsZero() && !t.now().Before(o.until) {
		return own, nil
	}
	return o.onTopOf(own, l)
}

func (t *table) now() time.Time {
	if t.clock == nil {
		return time.Now()
	}
	return t.clock.Now()
}

func (e *exception) onTopOf(plan *tier, l *limit) (*tier, error) {
	first := e.tiers.Load()
	for t := first; t != nil; t = t.next {
		if t.plan == plan {
			return t, nil
		}
	}
	t := &tier{rules: e.numbers.applyTo(plan.rules, true), weight: 1, plan: plan, next: first}
	if err := l.makeBackends(t); err != nil {
		return nil, fmt.Errorf("%w: %w", errStale, err)
	}
	// If another request has added one meanwhile, the next to need this one makes it again.
	e.tiers.CompareAndSwap(first, t)
	return t, nil
}

func (l *limit) makeBackends(t *tier) (err error) {
	for i := 0; i < len(l.parts) && err == nil; i++ {
		t.backends[i], err = l.parts[i].backendFor(t)
	}
	return err
}
