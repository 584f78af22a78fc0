package caddylimit

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/policy"
)

// connections has one for all the zones with the same Redis settings, so that one script call
// charges all of a request's zones.
var connections = caddy.NewUsagePool()

// A connection counts the zones that use it.
type connection struct {
	policy.Redis
	settings policy.Store
}

// connect is for [policy.Options].Redis.
func connect(settings policy.Store, clock weir.Clock) (policy.Redis, error) {
	shared, _, err := connections.LoadOrNew(settings, func() (caddy.Destructor, error) {
		redis, err := redislimit.Connect(settings, clock)
		return connection{redis, settings}, err
	})
	if err != nil {
		return nil, err
	}
	return shared.(connection), nil
}

func (c connection) Close() error {
	_, err := connections.Delete(c.settings)
	return err
}

// Destruct is called once the last zone has closed c.
func (c connection) Destruct() error { return c.Redis.Close() }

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

// store returns r as a policy has it. Without Redis, that is the zero Store.
func (r *Redis) store() (policy.Store, error) {
	if r == nil {
		return policy.Store{}, nil
	}
	s := policy.Store{Redis: r.URL, Prefix: r.Prefix, Nodes: r.Nodes, Timeout: time.Duration(r.Timeout), AllowEviction: r.AllowEviction}
	if r.URL == "" {
		return s, errors.New("redis has no URL; write one such as redis://127.0.0.1:6379")
	}
	for _, s.Fallback = range []fleet.Fallback{fleet.FallbackLocal, fleet.FallbackAllow, fleet.FallbackDeny} {
		if s.Fallback.String() == cmp.Or(r.Fallback, "local") {
			return s, nil
		}
	}
	return s, fmt.Errorf("fallback is %q; use local, allow or deny", r.Fallback)
}

// validate tries r with a zone that has no mistake.
func (r *Redis) validate() error {
	_, err := define("zone", &Zone{Rules: []weir.Rule{weir.PerSecond(1, 1)}}, r)
	return err
}
