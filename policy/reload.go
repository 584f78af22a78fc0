package policy

import (
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/weir/weir"
)

// Reload replaces the Config under live traffic. If it returns an error, nothing has changed.
//
// A limit that keeps its name keeps its usage, bans and open tickets. Its rules pair with the old
// ones as for [weir.Limiter.SetRules]. The Store and a limit's MaxKeys change only with a restart.
//
// If a limit's rules come, go or change shape, its requests wait for the reload, which rebuilds the
// limit's keys. One that is being decided or held at that moment is decided again, and may be held again.
func (p *Policy) Reload(c Config) error {
	t, err := compile(c)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closing.Err() != nil:
		return errors.New("policy: the policy is closed; open another")
	case c.Store != p.stores.Store:
		return errors.New("policy: store: it has changed, and counts cannot move in a reload; restart, or change it back")
	case p.hasIssuer:
		if err := t.checkIssuable(); err != nil {
			return err
		}
	}
	return p.load(t)
}

// load puts next in the place of the table in use, if there is one. Requests go on meanwhile
// under the old table, whose counters next takes over.
func (p *Policy) load(next *table) error {
	old := p.table.Load()
	next.clock = p.options.Clock
	err := next.forEachPart(func(own *part) error { return own.prepare(own.in(old), p.stores) })
	if err == nil {
		// Only Options can make this fail, and they have been tried by the time of a reload.
		err = next.assemble(old, &p.options)
	}
	if err != nil {
		for own := range old.parts() {
			own.isStale.Store(false)
		}
		p.dropCounters(next, old)
		return in("policy", err)
	}
	p.table.Store(next)
	err = next.forEachPart((*part).finish)
	p.dropCounters(old, next)
	p.ageLater(next)
	return in("policy", err)
}

// ageLater arranges for the new rules of t's counters to stop being new, unless t is replaced first.
func (p *Policy) ageLater(t *table) {
	if p.aging != nil {
		p.aging.Stop()
	}
	anyNew := false
	for own := range t.parts() {
		p.grace, anyNew = max(p.grace, min(own.limit.wait, weir.Never)+time.Minute), anyNew || slices.Contains(own.counter.isNew, true)
	}
	if !anyNew {
		return
	}
	p.aging = time.AfterFunc(p.grace, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.table.Load() == t {
			p.options.report(t.forEachPart(func(own *part) error { clear(own.counter.isNew); return own.finish() }))
		}
	})
}

// parts yields every part of t, which may be nil.
func (t *table) parts() iter.Seq[*part] {
	return func(yield func(*part) bool) {
		for i := 0; t != nil && i < len(t.limits); i++ {
			for _, p := range t.limits[i].parts {
				if !yield(p) {
					return
				}
			}
		}
	}
}

// forEachPart calls do for each part in turn, and returns the first error with its limit's name.
func (t *table) forEachPart(do func(*part) error) error {
	for p := range t.parts() {
		if err := do(p); err != nil {
			return in(limitLabel(p.limit.name, 0), err)
		}
	}
	return nil
}

// assemble gives t's plans their backends.
func (t *table) assemble(old *table, o *Options) error {
	if err := t.forEachPart(func(p *part) error { return p.assemble(p.in(old), o) }); err != nil {
		return err
	}
	for _, l := range t.limits {
		if old != nil && old.byName[l.name] != nil {
			l.inheritBans(old.byName[l.name], t)
		}
		for _, plan := range append(slices.Clip(l.plans), l.base) {
			if plan == nil {
				continue
			}
			if err := l.makeBackends(plan); err != nil {
				return in(limitLabel(l.name, 0), err)
			}
		}
	}
	return nil
}

// inheritBans gives l, which is in t, the limiters in memory that old has and l has not, while they have keys.
// On Redis a limit's parts have their bans in common.
func (l *limit) inheritBans(old *limit, t *table) {
	for _, former := range old.formerParts {
		if former.Sweep(); former.Len() > 0 {
			l.formerParts = append(l.formerParts, former)
		}
	}
	for _, p := range old.parts {
		if local, ok := p.counter.store.(*weir.Limiter); ok && p.counter.guard == nil && p.in(t) == nil {
			l.formerParts = append(l.formerParts, local)
		}
	}
}

// dropCounters closes the counters of one table that another lacks. They still decide, for the
// requests and tickets that have them. One in memory is saved at once, so that its limit can come back.
func (p *Policy) dropCounters(from, keep *table) {
	for own := range from.parts() {
		c, label := own.counter, limitLabel(own.limit.name, 0)
		switch {
		case c == nil || own.in(keep) != nil:
		case c.guard == nil:
			p.options.report(in(label, c.close()))
		default:
			p.retiring.Go(func() {
				c.awaitJournal(p.closing)
				p.options.report(in(label, c.close()))
			})
		}
	}
}

// isOutdated reports whether err came from using t while a reload replaced it, so that the caller
// should try again. It waits for that reload.
func (p *Policy) isOutdated(t *table, err error) bool {
	if err == nil || !errors.Is(err, errStale) {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.table.Load() != t
}
