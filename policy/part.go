package policy

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/weir/weir"
	"github.com/weir/weir/fair"
	"github.com/weir/weir/monitor"
)

// A part is a limit's rate limits, or its concurrency rule, which cannot share their limiter. A
// request has one claim on each. Its backend is a monitor, round the fair shares if there are any,
// round the counter.
type part struct {
	limit       *limit
	concurrent  bool
	from, to    int // its place among the limit's rules
	monitorName string
	// varied has its share of each plan and override that gives any of its rules.
	varied []numbers

	// These are set when its table is loaded, and are the last table's where they can be.
	counter *counter
	fair    *fair.Limiter
	monitor *monitor.Monitor
	// hasPlans says that every tier is a plan of the counter.
	hasPlans bool
	// isStale is set once a reload has begun to change which rules the counter has. The parts of all
	// the tables since the last such reload have the same one.
	isStale *atomic.Bool
}

// split gives l its parts. That of the concurrency rule is first: on a Cluster a claim is undone if
// a later one is denied, and a release always succeeds, where a refund can miss its window.
func (l *limit) split(concurrent int) {
	if concurrent > 0 {
		l.parts = append(l.parts, &part{limit: l, concurrent: true, to: concurrent, monitorName: l.name})
	}
	if all := len(l.base.rules); all > concurrent {
		l.parts = append(l.parts, &part{limit: l, from: concurrent, to: all, monitorName: l.name})
	}
	if len(l.parts) > 1 {
		l.parts[0].monitorName += " (concurrent)"
	}
}

// rules returns p's rules without a plan.
func (p *part) rules() []weir.Rule { return p.limit.base.rules[p.from:p.to] }

// vary notes the numbers of a plan or an override in the parts whose rules they give.
func (l *limit) vary(n numbers) {
	for _, p := range l.parts {
		if own := n[p.from:p.to]; slices.ContainsFunc(own, func(r weir.Rule) bool { return r != weir.Rule{} }) {
			p.varied = append(p.varied, own)
		}
	}
}

// in returns the part of t that p replaces or is replaced by, or nil. t may be nil.
func (p *part) in(t *table) *part {
	if t == nil || t.byName[p.limit.name] == nil {
		return nil
	}
	for _, other := range t.byName[p.limit.name].parts {
		if other.concurrent == p.concurrent {
			return other
		}
	}
	return nil
}

// prepare gives p a counter: that of old, which may be nil, or else a new one. It does all that
// can fail in a reload, and changes nothing that is in use.
func (p *part) prepare(old *part, s *stores) error {
	if old != nil && old.limit.maxKeys != p.limit.maxKeys {
		return fmt.Errorf("max_keys is %d, and was %d; a reload cannot change that, so restart", p.limit.maxKeys, old.limit.maxKeys)
	}
	if err := s.check(p); err != nil {
		return err
	}
	if old != nil {
		p.counter = old.counter
		return nil
	}
	c, err := s.open(p)
	if err == nil {
		p.counter = c
	}
	return err
}

// assemble gives the counter rules under which both old and p can be used, and makes p's wrappers.
func (p *part) assemble(old *part, o *Options) (err error) {
	if p.isStale = new(atomic.Bool); old != nil && haveSameShapes(old.rules(), p.rules()) {
		p.isStale = old.isStale
	} else if old != nil {
		old.isStale.Store(true)
	}
	if p.hasPlans = len(p.varied) > 0 || p.counter.hasPlans && !p.limit.shares; p.hasPlans {
		err = p.counter.begin(p.rules(), p.varied)
	} else if old != nil {
		p.counter.isNew, err = nil, p.counter.store.Reshape(p.rules()...)
	}
	if err != nil {
		return err
	}
	inner := p.counter.backend()
	if p.limit.shares {
		if old != nil && old.fair != nil {
			p.fair, err = old.fair, old.fair.SetRules(p.rules()...)
		} else {
			p.fair, err = fair.New(inner, fair.Config{MaxKeys: p.limit.maxKeys, Clock: o.Clock})
		}
		if inner = p.fair; err != nil {
			return err
		}
	}
	if old != nil && old.fair == p.fair && old.monitorName == p.monitorName && old.limit.showKeys == p.limit.showKeys {
		p.monitor = old.monitor
		return nil
	}
	c := o.Monitor
	c.Name, c.Shadow, c.ShowKeys = p.monitorName, p.limit.shadow, c.ShowKeys || p.limit.showKeys
	p.monitor, err = monitor.New(inner, c)
	return err
}

// finish completes what assemble began, once p's table is the one in use.
func (p *part) finish() error {
	p.monitor.SetShadow(p.limit.shadow)
	if c := p.counter; c.startSaving != nil {
		c.startSaving()
		c.startSaving = nil
	}
	if !p.hasPlans {
		return nil
	}
	return p.counter.finish(p.rules())
}

// backendFor returns p's backend with a tier's numbers.
func (p *part) backendFor(t *tier) (*Backend, error) {
	inner, err := p.monitor.Unwrap(), error(nil)
	if t.weight != 1 {
		inner, err = p.fair.WithWeight(t.weight)
	} else if p.hasPlans {
		inner, err = weir.WithRules(inner, t.rules[p.from:p.to]...)
	}
	if err != nil {
		return nil, err
	}
	b := &Backend{p.monitor.WithBackend(inner), p}
	b.Adopt(b)
	return b, nil
}
