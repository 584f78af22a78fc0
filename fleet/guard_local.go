package fleet

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/pairing"
)

// A localShare is a limiter with this node's share of some rules. It is immutable.
//
// A bucket's share can have another period than the bucket, so shares might not pair as their
// rules do. Each share therefore has a name of its own, which it hands on to the share of
// the rule that replaces its rule, and which its plans' shares have too.
type localShare struct {
	limiter *weir.Limiter // nil unless the fallback is FallbackLocal
	rules   []weir.Rule   // the backend's
	shares  []weir.Rule   // the limiter's
	names   []string      // of the shares, in the order of rules
	parent  *localShare   // the one that a plan's was made from, and otherwise nil
}

// decide answers a take, or a peek if charge is false.
func (l *localShare) decide(ctx context.Context, key string, n int64, charge bool) (d weir.Decision) {
	if charge {
		d, _ = l.limiter.TakeContext(ctx, key, n) // it does not fail, and ctx says whether to pace
	} else {
		d = l.limiter.Peek(key, n)
	}
	l.rename(&d)
	return d
}

// rename makes d, which describes a share, name its rule as the backend would.
func (l *localShare) rename(d *weir.Decision) {
	i := slices.Index(l.names, d.Rule)
	if d.Rule = ""; i >= 0 { // it is not there if the rules have just changed
		d.RuleIndex, d.Rule = uint8(i), l.rules[i].Name
	}
}

// settle corrects a call that decide allowed.
func (l *localShare) settle(key string, taken weir.Decision, delta int64) {
	if i := int(taken.RuleIndex); i < len(l.rules) && l.rules[i].Name == taken.Rule {
		taken.Rule = l.names[i]
	}
	l.limiter.Settle(key, taken, delta)
}

// A localLimiter keeps the counts of FallbackLocal for a Guard and its plans, and follows
// the rules of the Guard's backend.
type localLimiter struct {
	backend   weir.Backend
	share     nodeShare
	config    weir.Config // apart from its Rules
	current   atomic.Pointer[localShare]
	hasBlocks atomic.Bool // some key has been blocked

	mu    sync.Mutex // held to change current, and guards the rest
	named int        // how many names shares have been given
}

func newLocalLimiter(backend weir.Backend, share nodeShare, c weir.Config) (*localLimiter, error) {
	l := &localLimiter{backend: backend, share: share, config: c}
	first := l.successor(new(localShare), backend.Rules())
	var err error
	if first.limiter, err = weir.New(l.configOf(first)); err != nil {
		return nil, err
	}
	l.current.Store(first)
	return l, nil
}

// follow returns the share of the rules that the backend has now.
func (l *localLimiter) follow() (*localShare, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	old, rules := l.current.Load(), l.backend.Rules()
	if slices.Equal(rules, old.rules) {
		return old, nil
	}
	next := l.successor(old, rules)
	// The backend may have changed several times since the last call here, and SetRules
	// refuses some of those changes as one if there are plans.
	if err := next.limiter.Reshape(l.configOf(next).Rules...); err != nil {
		return nil, fmt.Errorf("fleet: the fallback cannot follow the backend's rules: %w", err)
	}
	l.current.Store(next)
	return next, nil
}

// followPlan returns the share of the rules that a plan of the backend has now.
func (l *localLimiter) followPlan(plan weir.Backend) (*localShare, error) {
	for {
		parent, err := l.follow()
		if err != nil {
			return nil, err
		}
		next := &localShare{rules: plan.Rules(), names: parent.names, parent: parent}
		if len(next.rules) == len(parent.rules) {
			next.limiter, err = parent.limiter.WithRules(l.configOf(next).Rules...)
		} else {
			err = fmt.Errorf("the plan has %d rules and its parent %d; its Rules must list one for each of its parent's", len(next.rules), len(parent.rules))
		}
		if !slices.Equal(l.backend.Rules(), parent.rules) || l.current.Load() != parent {
			continue // the parent's rules changed meanwhile
		}
		if err != nil {
			return nil, fmt.Errorf("fleet: making the plan's fallback: %w", err)
		}
		return next, nil
	}
}

// successor returns what takes over from old under new rules. It has old's limiter.
func (l *localLimiter) successor(old *localShare, rules []weir.Rule) *localShare {
	next := &localShare{limiter: old.limiter, rules: rules}
	for _, i := range pairing.Pair(forPairing(old.rules), forPairing(rules), nil) {
		if i >= 0 {
			next.names = append(next.names, old.names[i])
			continue
		}
		l.named++
		next.names = append(next.names, strconv.Itoa(l.named))
	}
	return next
}

// configOf sets the shares of s, and returns the Config of a limiter for them.
func (l *localLimiter) configOf(s *localShare) weir.Config {
	s.shares = l.share.ofRules(s.rules)
	for i, name := range s.names {
		s.shares[i].Name = name
	}
	c := l.config
	c.Rules = s.shares
	return c
}

func (l *localLimiter) block(s *localShare, key string, d time.Duration) {
	if d > 0 {
		l.hasBlocks.Store(true)
	}
	_ = s.limiter.Block(key, d) // it evicts to make room
}

func (l *localLimiter) close() error {
	return l.current.Load().limiter.Close()
}

func forPairing(rules []weir.Rule) []pairing.Rule {
	converted := make([]pairing.Rule, len(rules))
	for i, r := range rules {
		converted[i] = pairing.Rule{Name: r.Name, Algorithm: r.Algorithm.String(), Limit: r.Limit, Period: r.Period, Burst: r.Burst, Zone: r.Zone}
	}
	return converted
}
