package policy

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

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
	// Redis that the fallback answers. It is called concurrently, and must not use
	// the Policy. The default is [slog.Error].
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
	// Limiter returns a backend whose keys have that prefix. It has plans and Reshape, and needs
	// no closing. Making it sends nothing to the server.
	Limiter(prefix string, rules []weir.Rule) (weir.Backend, error)
	Close() error
}

// A Policy applies the limits of a [Config]. Make one with [Open]. Its methods are safe for
// concurrent use.
type Policy struct {
	table   atomic.Pointer[table]
	options Options
	stores  *stores

	mu      sync.Mutex // held for a reload, and for Close
	closing context.Context
	close   context.CancelFunc
	// retiring waits for the counters on Redis that a reload has dropped.
	retiring sync.WaitGroup
	// aging fires once requests from before the last reload have ended. They can take up to grace.
	aging *time.Timer
	grace time.Duration
	// hasIssuer says that other replicas may settle its requests.
	hasIssuer bool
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
	if p.close(); p.aging != nil {
		p.aging.Stop()
	}
	// All at once, since in an outage each takes a second to give up.
	parts := slices.Collect(p.table.Load().parts())
	errs := make([]error, len(parts))
	for i, own := range parts {
		p.retiring.Go(func() { errs[i] = in(limitLabel(own.limit.name, 0), own.counter.close()) })
	}
	p.retiring.Wait()
	return in("policy", errors.Join(append(errs, p.stores.close())...))
}
