package policy

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/savefile"
	"github.com/weir/weir/statefile"
)

// stores opens counters where a policy's Store says.
type stores struct {
	Store
	options *Options
	redis   Redis // nil if the counts are in memory
}

func openStores(s Store, o *Options) (*stores, error) {
	all := &stores{Store: s, options: o}
	var err error
	switch {
	case s.Redis != "" && o.Redis == nil:
		err = errors.New("redis is given, but this program has no client for it; remove it, or set Options.Redis to redislimit.Connect")
	case s.Redis != "":
		all.redis, err = o.Redis(s, o.Clock)
	case s.Dir != "" && o.Local == nil:
		if err = os.MkdirAll(s.Dir, 0o700); err != nil {
			err = fmt.Errorf("dir: %w; name a directory that this program can write to", err)
		}
	}
	return all, in("store", err)
}

func (s *stores) close() error {
	if s.redis == nil {
		return nil
	}
	return s.redis.Close()
}

// check reports the first rule of p, or of its plans, that the store cannot keep.
func (s *stores) check(p *part) error {
	if s.redis == nil {
		return nil
	}
	for _, n := range append([]numbers{p.rules()}, p.varied()...) {
		if _, err := s.redis.Limiter(s.prefixOf(p.limit.name), n.applyTo(p.rules(), false)); err != nil {
			return in("rules", err)
		}
	}
	return nil
}

// open returns a new counter for p.
func (s *stores) open(p *part) (*counter, error) {
	name := p.limit.name
	report := func(err error) { s.options.report(in(limitLabel(name, 0), err)) }
	if s.redis != nil {
		remote, err := s.redis.Limiter(s.prefixOf(name), p.rules())
		if err != nil {
			return nil, err
		}
		guard, err := fleet.NewGuard(remote, fleet.GuardConfig{
			Fallback: s.Fallback, Nodes: s.Nodes, Timeout: s.Timeout, MaxKeys: p.limit.maxKeys, OnError: report,
		})
		if err != nil {
			return nil, err
		}
		return &counter{backend: guard, guard: guard, close: guard.Close}, nil
	}
	c, config := new(counter), weir.Config{Rules: p.rules(), MaxKeys: p.limit.maxKeys, Clock: s.options.Clock}
	var err error
	switch {
	case s.options.Local != nil:
		c.local, c.close, err = s.options.Local(name, config)
	case s.Dir != "":
		path := filepath.Join(s.Dir, savefile.Name(name, p.concurrent))
		c.local, c.close, err = statefile.Open(path, config, statefile.Options{Interval: s.SaveInterval, OnError: report})
	default:
		c.local, err = weir.New(config)
		c.close = c.local.Close
	}
	if err != nil {
		return nil, err
	}
	c.backend = c.local
	return c, nil
}
