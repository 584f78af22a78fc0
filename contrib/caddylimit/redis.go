package caddylimit

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
)

// A connection serves every store that has the same Redis settings, so that one script
// call charges all of a request's zones.
type connection struct {
	owner  *redislimit.Limiter // only makes the stores' limiters
	stores int                 // guarded by the lock of stores
}

// dial gives s a guarded limiter on Redis. The caller holds the lock of stores.
func (s *store) dial() error {
	r := s.id.redis
	if s.connection = stores.connections[r]; s.connection == nil {
		owner, err := redislimit.Dial(r.URL, redislimit.Config{
			Prefix: r.base(), Rules: s.config.Rules, LazyConnect: true, AllowEviction: r.AllowEviction,
		})
		if err != nil {
			return err
		}
		s.connection = &connection{owner: owner}
		stores.connections[r] = s.connection
	}
	s.connection.stores++
	remote, err := s.connection.owner.Sibling(r.prefix(s.id.zone), s.config.Rules...)
	if err == nil {
		fallback, _ := r.fallback()
		s.guard, err = fleet.NewGuard(remote, fleet.GuardConfig{
			Fallback: fallback, Nodes: r.Nodes, MaxKeys: s.config.MaxKeys, Timeout: time.Duration(r.Timeout),
			OnError: s.logError,
		})
	}
	if err != nil {
		s.hangUp()
		return err
	}
	s.backend = s.guard
	return nil
}

const droppedMessage = "some usage, bans or resets will not reach Redis"

// logError logs what a guard reports.
func (s *store) logError(err error) {
	message := "Redis did not answer, so the fallback stands in"
	if errors.Is(err, fleet.ErrDropped) {
		message = droppedMessage
	}
	s.logger().Error(message, zap.Error(err))
}

// hangUp ends a store's use of its connection. The caller holds the lock of stores.
func (s *store) hangUp() {
	if s.connection.stores--; s.connection.stores == 0 {
		delete(stores.connections, s.id.redis)
		_ = s.connection.owner.Close() // it does not fail
	}
}

// expand replaces the placeholders in the URL and the prefix.
func (r *Redis) expand() (err error) {
	if r == nil {
		return nil
	}
	written := r.URL
	if r.URL = caddy.NewReplacer().ReplaceKnown(written, ""); r.URL == "" && written != "" {
		return fmt.Errorf("the Redis URL %s comes out empty; set it where Caddy runs", written)
	}
	if r.Prefix, err = caddy.NewReplacer().ReplaceOrErr(r.Prefix, true, false); err != nil {
		return fmt.Errorf("the Redis prefix: %w; set it where Caddy runs", err)
	}
	return nil
}

// base returns what starts the prefix of every zone.
func (r *Redis) base() string { return cmp.Or(r.Prefix, "weir") }

// prefix returns the prefix of a zone's keys. The name is escaped, so it has no colon.
func (r *Redis) prefix(zone string) string {
	return r.base() + ":" + url.QueryEscape(zone)
}
