package caddylimit

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/savefile"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/policy"
)

// stores outlive configurations, and Caddy has no place for that but a package's variables.
var stores = struct {
	sync.Mutex // also guards each store's holds, and their limiters' saving
	byID       map[storeID]*store
}{byID: map[storeID]*store{}}

type storeID struct {
	zone     string
	settings policy.Store
}

// A store has a zone's policy, and so its counts, for as long as any loaded configuration holds it.
//
// Its definition is that of the oldest hold. Caddy loads a new configuration before it drops
// the old one, and drops the new one instead if that fails. So a reload changes the rules
// only once it has succeeded.
type store struct {
	storeID
	policy   *policy.Policy
	onRedis  bool
	requests atomic.Int64 // those under way, if it is on Redis
	log      atomic.Pointer[slog.Logger]

	// These are as they were when it was opened.
	maxKeys       int
	sweepInterval time.Duration

	holds []*hold
}

// A hold is one configuration's use of a store.
type hold struct {
	store  *store
	config policy.Config
	log    *slog.Logger
	// limiters has those that config needs in memory, by the names of their files. They are read and
	// locked before the policy asks for them, while a failure can still stop Caddy's reload.
	limiters map[string]*savedLimiter
}

// A savedLimiter is a limiter in memory with its files.
type savedLimiter struct {
	*weir.Limiter
	files  *storeFiles
	saving func() error // nil until a configuration has started; it makes a last save, and stops
}

// acquire returns a hold on a zone's store, which it opens if there is none.
func acquire(d definition, sweepInterval time.Duration, storageDir string, log *slog.Logger) (*hold, error) {
	stores.Lock()
	defer stores.Unlock()
	id := storeID{d.Name, d.store}
	s := stores.byID[id]
	if s == nil {
		s = &store{storeID: id, onRedis: d.store.Redis != "", maxKeys: d.MaxKeys, sweepInterval: sweepInterval}
		s.log.Store(log)
	} else if s.maxKeys != d.MaxKeys || s.sweepInterval != sweepInterval {
		s.logger().Warn("a change to max_keys or sweep_interval takes effect at the next restart")
		d.MaxKeys = s.maxKeys
	}
	h := &hold{store: s, config: d.config(), log: log, limiters: map[string]*savedLimiter{}}
	s.holds = append(s.holds, h)
	if err := h.open(d, storageDir); err != nil {
		return nil, errors.Join(err, h.drop())
	}
	stores.byID[id] = s
	return h, nil
}

// open gives h its limiters, and its store a policy if that has none.
func (h *hold) open(d definition, storageDir string) (err error) {
	s, parts := h.store, d.parts
	for i := 0; i < len(parts) && !s.onRedis; i++ {
		name := savefile.Name(s.zone, parts[i].isConcurrent())
		l := s.limiter(name)
		if l == nil {
			l = new(savedLimiter)
			if l.files, err = findFiles(name, storageDir, s.logger()); err != nil {
				return err
			}
			c := weir.Config{Rules: parts[i].rules, MaxKeys: s.maxKeys, SweepInterval: s.sweepInterval, HasPlans: len(d.Plans) > 0}
			if l.Limiter, err = l.files.read(c); err != nil {
				return err
			}
		}
		h.limiters[name] = l
	}
	if s.policy != nil {
		return reworded(s.zone, h.config.Validate()) // the max_keys that stays may not suit it
	}
	s.policy, err = policy.Open(h.config, policy.Options{
		Redis: connect, Local: s.lend, OnError: s.logError, Monitor: monitor.Config{Logger: slog.New(currentLog{store: s})},
	})
	return reworded(s.zone, err)
}

// limiter returns the one that some hold has for a file, or nil.
func (s *store) limiter(file string) *savedLimiter {
	for _, h := range s.holds {
		if l := h.limiters[file]; l != nil {
			return l
		}
	}
	return nil
}

// lend is for [policy.Options].Local. The holds close their limiters themselves.
func (s *store) lend(zone string, c weir.Config) (*weir.Limiter, func() error, error) {
	return s.limiter(savefile.Name(zone, part{rules: c.Rules}.isConcurrent())).Limiter, func() error { return nil }, nil
}

// startSaving locks the files of the limiters that are not being saved yet, and then saves
// them at intervals. If one cannot be locked, none is written, and releasing the holds
// unlocks the rest. It is not part of acquire, since "caddy validate" must work beside a
// running server.
func startSaving(holds []*hold) error {
	stores.Lock()
	defer stores.Unlock()
	unsaved := map[*savedLimiter]*store{}
	for _, h := range holds {
		for _, l := range h.limiters {
			if l.saving != nil {
				continue
			}
			if err := l.files.lock(); err != nil {
				return fmt.Errorf("zone %q: %w", h.store.zone, err)
			}
			unsaved[l] = h.store
		}
	}
	for l, s := range unsaved {
		l.saving = l.files.inUse.Keep(l.Limiter, savefile.DefaultInterval, s.logFailedSave)
	}
	return nil
}

// release ends a hold, and puts the next in force. The last one closes the store, or retires it
// if it is on Redis. A closed store still decides for requests under way.
func (h *hold) release() (err error) {
	stores.Lock()
	defer stores.Unlock()
	switch s := h.store; {
	case len(s.holds) == 1:
		if delete(stores.byID, s.storeID); s.onRedis {
			retirees.add(s)
		} else {
			err = s.policy.Close()
		}
	case s.holds[0] == h:
		s.log.Store(s.holds[1].log)
		err = s.policy.Reload(s.holds[1].config)
	}
	return errors.Join(err, h.drop())
}

// drop takes h from its store, and saves and closes the limiters that no other hold has.
func (h *hold) drop() (err error) {
	s := h.store
	s.holds = slices.DeleteFunc(s.holds, func(o *hold) bool { return o == h })
	for name, l := range h.limiters {
		if s.limiter(name) != nil {
			continue
		}
		if l.saving != nil {
			if err := l.saving(); err != nil {
				s.logFailedSave(err)
			}
		}
		l.files.unlock()
		err = errors.Join(err, l.Close())
	}
	return err
}
