package policy

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/savefile"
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
	for _, n := range append([]numbers{p.rules()}, p.varied...) {
		if _, err := s.redis.Limiter(s.prefixOf(p.limit.name), n.applyTo(p.rules(), false)); err != nil {
			return in("rules", err)
		}
	}
	return nil
}

// open returns a new counter for p.
func (s *stores) open(p *part) (*counter, error) {
	report := func(err error) { s.options.report(in(limitLabel(p.limit.name, 0), err)) }
	if s.redis != nil {
		return s.openRemote(p, report)
	}
	return s.openLocal(p, report)
}

func (s *stores) openLocal(p *part, report func(error)) (*counter, error) {
	config := weir.Config{Rules: p.rules(), MaxKeys: p.limit.maxKeys, Clock: s.options.Clock, HasPlans: len(p.varied) > 0}
	switch {
	case s.options.Local != nil:
		local, done, err := s.options.Local(p.limit.name, config)
		return &counter{store: local, close: done}, err
	case s.Dir == "":
		local, err := weir.New(config)
		return &counter{store: local, close: local.Close}, err
	}
	kept, err := savefile.Open(filepath.Join(s.Dir, savefile.Name(p.limit.name, p.concurrent)), config)
	if err != nil {
		return nil, err
	}
	return &counter{store: kept.Limiter, close: kept.Close, startSaving: func() { kept.Start(s.SaveInterval, report) }}, nil
}

func (s *stores) openRemote(p *part, report func(error)) (*counter, error) {
	backend, err := s.redis.Limiter(s.prefixOf(p.limit.name), p.rules())
	if err != nil {
		return nil, err
	}
	remote, ok := backend.(reshaper)
	if !ok {
		return nil, fmt.Errorf("the Redis of the Options makes a %T, which has no Reshape; use redislimit.Connect", backend)
	}
	guard, err := fleet.NewGuard(remote, fleet.GuardConfig{
		Fallback: s.Fallback, Nodes: s.Nodes, Timeout: s.Timeout, MaxKeys: p.limit.maxKeys, OnError: report,
	})
	if err != nil {
		return nil, err
	}
	return &counter{store: remote, guard: guard, close: guard.Close}, nil
}
