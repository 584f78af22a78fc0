package caddylimit

import (
	"crypto/sha256"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/statefile"
)

const (
	saveInterval = 10 * time.Second
	// maxFileName leaves room, within the usual 255 bytes, for a temporary file's suffixes.
	maxFileName = 200
)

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
	saved      *weir.Limiter // the backend, if it has a file
	guard      *fleet.Guard  // the backend, if it is on Redis
	connection *connection   // nil without Redis
	requests   atomic.Int64  // those under way that use the guard

	holds  []*hold
	saving func() // nil until a configuration has started; it makes a last save, and stops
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
func acquire(id storeID, c weir.Config) (*hold, error) {
	stores.Lock()
	defer stores.Unlock()
	s := stores.byID[id]
	if s == nil {
		s = &store{id: id, config: c}
		if err := s.open(); err != nil {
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

func (s *store) open() (err error) {
	switch {
	case s.id.redis != Redis{}:
		return s.dial()
	case s.id.concurrent: // its requests end with the process, so it has no file
		s.backend, err = weir.New(s.config)
	default:
		if s.saved, err = statefile.Open(s.config, s.path()); err != nil {
			return fmt.Errorf("%s was left as it is; mend it, or remove it to start afresh: %w", s.path(), err)
		}
		s.backend = s.saved
	}
	return err
}

func (s *store) path() string {
	name := url.QueryEscape(s.id.zone)
	if len(name) > maxFileName {
		name = fmt.Sprintf("%x", sha256.Sum256([]byte(s.id.zone)))
	}
	return filepath.Join(caddy.AppDataDir(), "weir", name+".snapshot")
}

// logger follows the current configuration's default log.
func (s *store) logger() *zap.Logger {
	return caddy.Log().Named("weir").With(zap.String("zone", s.id.zone))
}

// startSaving saves the counts at intervals, if they need a file. It is not part of
// acquire, since "caddy validate" must not write over a running server's file.
func (s *store) startSaving() {
	stores.Lock()
	defer stores.Unlock()
	if s.saving != nil || s.saved == nil {
		return
	}
	statefile.RemoveLeftovers(s.path())
	stop, stopped := make(chan struct{}), make(chan struct{})
	s.saving = func() { close(stop); <-stopped }
	go func() {
		defer close(stopped)
		for tick, wasEmpty, last := time.Tick(saveInterval), false, false; !last; {
			select {
			case <-tick:
			case <-stop:
				last = true
			}
			if empty := s.saved.Len() == 0; !empty || !wasEmpty {
				wasEmpty = s.save() && empty
			}
		}
	}()
}

func (s *store) save() bool {
	err := os.MkdirAll(filepath.Dir(s.path()), 0o700)
	if err == nil {
		err = statefile.Save(s.saved, s.path())
	}
	if err != nil {
		s.logger().Error("cannot save the counts, so a restart will lose them", zap.Error(err))
	}
	return err == nil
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
		h.saving()
	}
	if h.guard != nil {
		retirees.add(h.store)
		return nil
	}
	return h.backend.Close() // it still decides for requests under way
}
