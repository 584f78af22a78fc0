package redislimit

import (
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/policy"
)

// Connect is for [policy.Options].Redis. It makes one connection to a store's URL, as [Dial] does,
// for all the policy's limits. It succeeds while the server is down.
func Connect(store policy.Store, clock weir.Clock) (policy.Redis, error) {
	// This limiter only makes siblings. A policy's prefixes all have a colon, so none is this one.
	owner, err := Dial(store.Redis, Config{
		Prefix: "weir", Rules: []weir.Rule{weir.TokenBucket(1, time.Second, 1)},
		Clock: clock, AllowEviction: store.AllowEviction, LazyConnect: true,
	})
	if err != nil {
		return nil, err
	}
	return siblings{owner}, nil
}

// siblings makes limiters on the connection of its owner.
type siblings struct{ owner *Limiter }

func (s siblings) Limiter(prefix string, rules []weir.Rule) (weir.Backend, error) {
	l, err := s.owner.Sibling(prefix, rules...)
	if err != nil {
		return nil, err // and not a nil *Limiter
	}
	return l, nil
}

func (s siblings) Close() error { return s.owner.Close() }
