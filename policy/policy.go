package policy

import (
	"context"
	"errors"
	"iter"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

// Options are what a program gives a policy besides its Config. The zero value suits most uses.
type Options struct {
	// Redis connects to the server of a Store that has one. Set it to redislimit.Connect. The
	// clock is Clock.
	Redis func(Store, weir.Clock) (Redis, error)
	// Local, if set, makes each limiter that is in memory, in place of the Store's Dir. A limit
	// has one for its rate limits, and one for its concurrency rule. The policy calls done once
	// it has no more use for the limiter. [statefile.Open] returns the same three things.
	Local func(limit string, c weir.Config) (l *weir.Limiter, done func() error, err error)
	// Monitor describes the limits' monitors, apart from their Name and Shadow.
	Monitor monitor.Config
	// Clock replaces the built-in clock, and that of Redis.
	Clock weir.Clock
	// OnError is told of what fails with no caller to return it to, such as a save, or a call to
	// Redis that the fallback answers. It is called concurrently. The default is [slog.Error].
	OnError func(error)
}

func (o *Options) report(err error) {
	switch {
	case err == nil:
	case o.OnError != nil:
		o.OnError(in("policy", err))
	default:
		slog.Error("weir: " + in("policy", err).Error())
	}
}

// Redis is a connection to a server that nodes share.
type Redis interface {
	// Limiter returns a backend whose keys have that prefix. It has plans and SetRules, and needs
	// no closing. Making it sends nothing to the server.
	Limiter(prefix string, rules []weir.Rule) (weir.Backend, error)
	Close() error
}

// A Policy applies the limits of a [Config]. Make one with [Open]. Its methods are safe for
// concurrent use, and no request waits for a reload.
type Policy struct {
	table   atomic.Pointer[table]
	options Options
	stores  *stores

	mu      sync.Mutex // held for a reload, and for Close
	closing context.Context
	close   context.CancelFunc
	// retiring waits for the counters on Redis that a reload has dropped.
	retiring sync.WaitGroup
}

// Open returns a Policy with the usage that its store has, or an error that names the limit, the
// field and the remedy. It succeeds while Redis is down. Close it when done.
func Open(c Config, o Options) (*Policy, error) {
	t, err := compile(c)
	if err != nil {
		return nil, err
	}
	p := &Policy{options: o}
	if p.stores, err = openStores(c.Store, &p.options); err != nil {
		return nil, in("policy", err)
	}
	p.closing, p.close = context.WithCancel(context.Background())
	if err := p.load(t); err != nil {
		p.close()
		p.retiring.Wait()
		return nil, errors.Join(err, p.stores.close())
	}
	return p, nil
}

// Reload replaces the Config under live traffic. If it returns an error, nothing has changed.
//
// A limit that keeps its name keeps its usage, bans and open tickets. Its rules pair with the old
// ones as for [weir.Limiter.SetRules]. The Store and a limit's MaxKeys change only with a restart.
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
		p.dropCounters(next, old)
		return in("policy", err)
	}
	p.table.Store(next)
	err = next.forEachPart((*part).finish)
	p.dropCounters(old, next)
	return in("policy", err)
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
		for _, plan := range append(slices.Collect(maps.Values(l.plans)), l.base) {
			if err := l.makeBackends(plan); err != nil {
				return in(limitLabel(l.name, 0), err)
			}
		}
	}
	return nil
}

// dropCounters closes the counters of one table that another lacks. They still decide, for the
// requests and tickets that have them. One in memory is saved at once, so that its limit can come back.
func (p *Policy) dropCounters(from, keep *table) {
	for own := range from.parts() {
		c, label := own.counter, limitLabel(own.limit.name, 0)
		switch kept := own.in(keep); {
		case c == nil || kept != nil && kept.counter == c:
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

// Monitors returns one for each limit, with its name, in order. A concurrency rule beside other
// rules has its own, "NAME (concurrent)". They keep their counts through a reload, which may also add
// and replace some, so call this for each page or scrape.
func (p *Policy) Monitors() []*monitor.Monitor {
	var monitors []*monitor.Monitor
	for own := range p.table.Load().parts() {
		monitors = append(monitors, own.monitor)
	}
	return monitors
}

// Close saves the counts, or sends Redis what it has missed, and returns what could not be. Call
// it once the last request has been settled. Later requests are still decided, but by this process
// alone, and nothing of them is kept. It may be called twice.
func (p *Policy) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closing.Err() != nil {
		return nil
	}
	p.close()
	// All at once, since in an outage each takes a second to give up.
	parts := slices.Collect(p.table.Load().parts())
	errs := make([]error, len(parts))
	for i, own := range parts {
		p.retiring.Go(func() { errs[i] = in(limitLabel(own.limit.name, 0), own.counter.close()) })
	}
	p.retiring.Wait()
	return in("policy", errors.Join(append(errs, p.stores.close())...))
}

// isOutdated reports whether err came from using t while a reload replaced it, so that the caller
// should try again. It waits for that reload.
func (p *Policy) isOutdated(t *table, err error) bool {
	if err == nil || !errors.Is(err, errUnmade) {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.table.Load() != t
}
