package caddylimit

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

const saveInterval = 10 * time.Second

// stores outlive configurations, and Caddy has no place for that but a package's variables.
var stores = struct {
	sync.Mutex  // also guards each store's holds and saving
	byID        map[storeID]*store
	connections map[Redis]*connection
}{byID: map[storeID]*store{}, connections: map[Redis]*connection{}}

type storeID struct {
	zone       string
	concurrent bool
	redis      Redis
}

// A store has the counts of a zone's rate limits, or of its concurrency rule, for as long
// as any loaded configuration holds it.
//
// Its rules are those of the oldest hold. Caddy loads a new configuration before it drops
// the old one, and drops the new one instead if that fails. So a reload changes the rules
// only once it has succeeded.
type store struct {
	id         storeID
	config     weir.Config // that it was opened with
	backend    backend
	saved      *weir.Limiter // the backend, if it is in memory
	files      *storeFiles   // where that is saved
	guard      *fleet.Guard  // the backend, if it is on Redis
	connection *connection   // nil without Redis
	requests   atomic.Int64  // those under way that use the guard

	holds  []*hold
	saving func() error // nil until a configuration has started; it makes a last save, and stops
}

// A backend is a limiter in memory, or a guard of one on Redis.
type backend interface {
	weir.Backend
	SetRules(...weir.Rule) error
	Close() error
}

// A hold is one configuration's use of a store.
type hold struct {
	*store
	rules []weir.Rule
}

// acquire returns a hold on a store, which it opens if there is none.
func acquire(id storeID, c weir.Config, storageDir string) (*hold, error) {
	stores.Lock()
	defer stores.Unlock()
	s := stores.byID[id]
	if s == nil {
		s = &store{id: id, config: c}
		if err := s.open(storageDir); err != nil {
			return nil, err
		}
		stores.byID[id] = s
	} else if s.config.MaxKeys != c.MaxKeys || s.config.SweepInterval != c.SweepInterval {
		s.logger().Warn("a change to max_keys or sweep_interval takes effect at the next restart")
	}
	h := &hold{s, c.Rules}
	s.holds = append(s.holds, h)
	return h, nil
}

func (s *store) open(storageDir string) (err error) {
	if s.id.redis != (Redis{}) {
		return s.dial()
	}
	if s.files, err = findFiles(s.id, storageDir, s.logger()); err != nil {
		return err
	}
	s.saved, err = s.files.read(s.config)
	s.backend = s.saved
	return err
}

// logger follows the current configuration's default log.
func (s *store) logger() *zap.Logger {
	return caddy.Log().Named("weir").With(zap.String("zone", s.id.zone))
}

// startSaving locks the files of the stores that are not being saved yet, and then saves
// them at intervals. If one cannot be locked, none is written, and releasing the holds
// unlocks the rest. It is not part of acquire, since "caddy validate" must work beside a
// running server.
func startSaving(holds []*hold) error {
	stores.Lock()
	defer stores.Unlock()
	unsaved := slices.DeleteFunc(slices.Clone(holds), func(h *hold) bool { return h.files == nil || h.saving != nil })
	for _, h := range unsaved {
		if err := h.files.lock(); err != nil {
			return fmt.Errorf("zone %q: %w", h.id.zone, err)
		}
	}
	for _, h := range unsaved {
		h.saving = h.files.inUse.Keep(h.saved, saveInterval, h.logFailedSave)
	}
	return nil
}

func (s *store) logFailedSave(err error) {
	s.logger().Error("cannot save the counts, so a restart will lose them", zap.Error(err))
}

// release ends a hold. The last one saves and closes the store, or retires it if it is on Redis.
func (h *hold) release() error {
	stores.Lock()
	defer stores.Unlock()
	if h.holds = slices.DeleteFunc(h.holds, func(o *hold) bool { return o == h }); len(h.holds) > 0 {
		return h.backend.SetRules(h.holds[0].rules...)
	}
	delete(stores.byID, h.id)
	if h.saving != nil {
		if err := h.saving(); err != nil {
			h.logFailedSave(err)
		}
	}
	if h.files != nil {
		h.files.unlock()
	}
	if h.guard != nil {
		retirees.add(h.store)
		return nil
	}
	return h.backend.Close() // it still decides for requests under way
}
