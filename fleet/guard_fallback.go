package fleet

import (
	"context"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// A fallback is the [weir.Backend] that answers a Guard's calls while its own is unavailable. It
// decides by the mirror, if there is one, and records in the journal.
type fallback struct {
	*guardFamily
	backend weir.Backend
	isPlan  bool
	recent  atomic.Pointer[localShare] // the one that currentShare last returned
}

func (s *fallback) Rules() []weir.Rule { return s.backend.Rules() }

// ShareOf returns how many of the units that a claim must leave are to be left on this node.
func (s *fallback) ShareOf(units int64) int64 {
	if s.local == nil || units == 0 {
		return units
	}
	return s.share.ofUnits(units)
}

func (s *fallback) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	return s.decide(ctx, key, n, true)
}

func (s *fallback) PeekContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	return s.decide(ctx, key, n, false)
}

// decide answers a take, or a peek if charge is false.
func (s *fallback) decide(ctx context.Context, key string, n int64, charge bool) (weir.Decision, error) {
	share, err := s.currentShare()
	if err != nil {
		return weir.Decision{}, err
	}
	d := decisionOnUnusedKey(share.rules, n)
	switch {
	case !d.Allowed:
	case s.denies(&d):
		s.deny(&d)
	case s.mode == FallbackLocal:
		shard := s.journal.lock(key)
		defer shard.mu.Unlock()
		switch d = share.decide(ctx, key, n, charge); {
		case d.Reason == weir.ReasonLimited || d.Reason == weir.ReasonImpossible:
			// A cost above this node's share is reported as limited rather than
			// impossible, since the backend can allow it once it is back.
			d.Reason, d.RetryAfter = weir.ReasonLimited, min(d.RetryAfter, s.breaker.interval)
		case d.Allowed && charge && n > 0:
			// A charge that is dropped has been counted, but a place must not be given unrecorded.
			if s.recordCharge(shard, key, share, n, d.UnixNano) != nil && d.Concurrent && !s.journal.closed.Load() {
				share.settle(key, d, -n)
				s.deny(&d)
			}
		}
	case charge:
		d.Remaining -= n
	}
	d.Fallback = true
	return d, nil
}

// denies reports whether FallbackDeny refuses a call that would get d on an unused key.
func (s *fallback) denies(d *weir.Decision) bool {
	return s.mode == FallbackDeny && d.Allowed && d.Limit != weir.Unlimited
}

// deny makes d the answer of FallbackDeny.
func (s *fallback) deny(d *weir.Decision) {
	d.Allowed, d.Reason = false, weir.ReasonLimited
	d.Remaining, d.RetryAfter, d.ResetAfter = 0, s.breaker.interval, s.breaker.interval
}

func (s *fallback) UsageContext(_ context.Context, key string) (usage []weir.Decision, _ error) {
	share, err := s.currentShare()
	if err != nil {
		return nil, err
	}
	if s.local != nil {
		defer s.journal.lock(key).mu.Unlock()
		usage = share.limiter.Usage(key)
		for i := range usage {
			share.rename(&usage[i])
			usage[i].Fallback = true
		}
		return usage, nil
	}
	rules := share.rules
	for i := range rules {
		d := decisionOnUnusedKey(rules[i:i+1], 0)
		if d.RuleIndex, d.Fallback = uint8(i), true; s.denies(&d) {
			s.deny(&d)
		}
		usage = append(usage, d)
	}
	return usage, nil
}

func (s *fallback) ReserveContext(_ context.Context, key string, n int64, maxDelay time.Duration) (*weir.Reservation, error) {
	share, err := s.currentShare()
	if err != nil {
		return nil, err
	}
	if s.local != nil {
		return s.reserve(share, strings.Clone(key), n, maxDelay), nil
	}
	onlyBuckets := !slices.ContainsFunc(share.rules, func(r weir.Rule) bool { return !isBucket(r) })
	if d := decisionOnUnusedKey(share.rules, n); onlyBuckets && maxDelay >= 0 && d.Allowed && !s.denies(&d) {
		return weir.NewReservation(0, nil), nil
	}
	return new(weir.Reservation), nil
}

// reserve makes a reservation in the mirror. Cancelling it takes out of the journal what that
// gives back to the mirror.
func (s *fallback) reserve(share *localShare, key string, n int64, maxDelay time.Duration) *weir.Reservation {
	shard := s.journal.lock(key)
	defer shard.mu.Unlock()
	r, taken := share.limiter.Reserve(key, n, maxDelay), weir.Decision{Allowed: true, Fallback: true, UnixNano: s.now()}
	if !r.OK() || n == 0 {
		return &r
	}
	_ = s.recordCharge(shard, key, share, n, taken.UnixNano) // a drop has been counted
	return weir.NewReservation(r.Delay(), func(context.Context) error {
		shard.mu.Lock()
		defer shard.mu.Unlock()
		before := share.limiter.Peek(key, 0)
		r.Cancel()
		sooner, now := before.ResetAfter-share.limiter.Peek(key, 0).ResetAfter, s.now()
		described := share.rules[min(int(before.RuleIndex), len(share.rules)-1)]
		units := min(n, int64(math.Round(float64(sooner)/refill(described, s.share.nodes))))
		if units <= 0 {
			return nil
		}
		return s.recordSettle(shard, key, share, taken, -units, now)
	})
}

func (s *fallback) BlockContext(_ context.Context, key string, d time.Duration) error {
	return s.correct(&action{op: weir.OpBlock, key: key, duration: d})
}

func (s *fallback) ResetContext(_ context.Context, key string) error {
	return s.correct(&action{op: weir.OpReset, key: key})
}

func (s *fallback) SettleContext(_ context.Context, key string, taken weir.Decision, delta int64) error {
	if s.local == nil { // so it has counted nothing
		return nil
	}
	return s.correct(&action{op: weir.OpSettle, key: key, n: delta, taken: taken})
}

// correct does a settlement, a renewal, a block or a reset to the mirror, and records it. A
// renewal's Decision gets the new time.
func (s *fallback) correct(a *action) error {
	share, err := s.currentShare()
	if err != nil {
		return err
	}
	shard := s.journal.lock(a.key)
	defer shard.mu.Unlock()
	if s.local != nil {
		s.apply(share, a)
	}
	switch now := s.now(); a.op {
	case weir.OpBlock:
		return s.recordBlock(shard, a.key, a.duration, now)
	case weir.OpReset:
		return s.recordReset(shard, a.key, now)
	case weir.OpRenew:
		old := a.taken
		if err := s.recordCharge(shard, a.key, share, a.n, now); err != nil {
			return err
		}
		a.taken.UnixNano, a.taken.Spread = now, 0
		return s.recordSettle(shard, a.key, share, old, -a.n, now)
	default:
		return s.recordSettle(shard, a.key, share, a.taken, a.n, now)
	}
}

// await does to the mirror a correction that the backend has failed to answer. It records the step
// that completes it, if there is one.
func (s *fallback) await(a *action, rest step) {
	share, err := s.currentShare()
	shard := s.journal.lock(a.key)
	defer shard.mu.Unlock()
	if s.local != nil && err == nil {
		s.apply(share, a)
	}
	if rest != nil {
		_ = s.recordStep(shard, a.key, rest) // the backend's client sends it anyway
	}
}

// currentShare returns this node's share of the backend's rules.
func (s *fallback) currentShare() (share *localShare, err error) {
	share, rules := s.recent.Load(), s.backend.Rules()
	isCurrent := share != nil && slices.Equal(rules, share.rules)
	if isCurrent && s.local != nil {
		root := s.local.current.Load()
		isCurrent = share == root || share.parent == root
	}
	switch {
	case isCurrent:
		return share, nil
	case s.local == nil:
		share = &localShare{rules: rules}
	case s.isPlan:
		share, err = s.local.followPlan(s.backend)
	default:
		share, err = s.local.follow()
	}
	s.recent.Store(share)
	return share, err
}

// decisionOnUnusedKey returns what a peek would for a key with no usage. The
// Decision describes the first rule that cannot hold n, or else the rule with the
// smallest capacity.
func decisionOnUnusedKey(rules []weir.Rule, n int64) weir.Decision {
	d := weir.Decision{Allowed: true, UnixNano: time.Now().UnixNano()}
	for i, r := range rules {
		if i == 0 || r.Capacity() < d.Limit {
			d.RuleIndex, d.Rule, d.Limit, d.Remaining = uint8(i), r.Name, r.Capacity(), r.Capacity()
			d.Concurrent = r.Algorithm == weir.AlgorithmConcurrency
		}
		if n < 0 || n > d.Limit || d.Limit == 0 {
			d.Allowed, d.Reason, d.RetryAfter = false, weir.ReasonImpossible, weir.Never
			break
		}
	}
	return d
}
