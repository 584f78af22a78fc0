// Package fair shares one limit, a ceiling, among keys: an upstream's tokens a minute, say, or
// a database's connections.
//
// The ceiling is never exceeded. A key that is alone may have its whole rate, or four fifths of
// a concurrency rule. When it runs short, keys that ask for less than their share get all that
// they ask, and the others split the rest by weight. One rule does this: the more a key has used
// lately, the more of the ceiling it must leave for the others.
//
// Every key is owed a share, so a flood of invented keys starves the real ones. Use keys that
// are authenticated, and give all anonymous callers the same one.
package fair

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

const (
	defaultMaxKeys = 1 << 16
	maxMaxKeys     = 1 << 24
	minMemory      = time.Millisecond
	maxMemory      = 366 * 24 * time.Hour
	minWeight      = 1e-9
	maxWeight      = 1e9
)

// Config describes a [Limiter]. The zero value suits most ceilings.
type Config struct {
	// Memory is how long a key's usage of a bucket counts, from 1 ms to a year. It fades
	// over that time, and sooner if the key's traffic has clearly changed. 0 means the
	// time in which the bucket refills or gains 200 units, whichever is longer, kept between
	// 20 s and a day. Under a concurrency rule usage is the units out, and Memory is unused.
	Memory time.Duration
	// MaxKeys bounds the keys whose usage is kept, up to 1<<24. 0 means 1<<16. The least used
	// are forgotten first, which costs little, since they have the least to leave anyway.
	// New sets aside 24 bytes for each.
	MaxKeys int
	// Clock is the ceiling's, if that has been given one. Waiters sleep by its After method,
	// and in real time if it has none.
	Clock weir.Clock
}

func (c Config) validate() error {
	switch {
	case c.Memory != 0 && (c.Memory < minMemory || c.Memory > maxMemory):
		return fmt.Errorf("fair: Memory is %v; it must be from 1ms to a year, or 0 for the default", c.Memory)
	case c.MaxKeys < 0 || c.MaxKeys > maxMaxKeys:
		return fmt.Errorf("fair: MaxKeys is %d; it must be from 1 to %d, or 0 for the default", c.MaxKeys, maxMaxKeys)
	}
	return nil
}

// A Limiter is a [weir.Backend] whose keys all draw on one ceiling. Make one with [New]. It is safe
// for concurrent use, and needs no closing. Over a [*weir.Limiter] a take is lock-free, and over
// Redis it is one round trip. Its methods mean what those of a weir.Limiter do, except that:
//
//   - Remaining and ResetAfter say nothing of other keys. A call that passes is described as if
//     the ceiling had been unused. UsageContext gives the key's own recent usage. Level is the
//     ceiling's, since refunds need it, so do not show it to tenants.
//   - RetryAfter is a hint, since other keys may take what comes free.
//   - BlockContext and ResetContext are for one key, in this process. They leave the ceiling alone.
//   - Waiters are served in order within a key, and the least used key goes first. Only the first can
//     tell early that it will miss its deadline. A leaky bucket queues its capacity for each key.
//   - A reservation is met at once or not at all, so that no key can book the ceiling ahead.
//
// Heavier keys leave what the first waiter needs, so even a call for the whole burst gets
// its turn. A call for more places than its key's share waits until the ceiling is quiet. A
// concurrency rule of under five places keeps none back, and is fair only among waiters. On
// a fleet, the line of waiters is each node's own.
type Limiter struct {
	*weir.Wrapper
	*family
	perWeight float64 // 1 / weight
}

// A family is what a Limiter shares with those of other weights.
type family struct {
	ceiling weir.Backend
	local   *weir.Limiter // the ceiling, if it is one
	config  Config

	scale   atomic.Pointer[scale]
	scaling sync.Mutex // one change of scale at a time
	clock   clock

	// Usage of a bucket is in recent, and that of a concurrency rule in keys. Blocks are
	// always in keys.
	recent    *table
	keys      *weir.Limiter
	hasBlocks atomic.Bool

	// isAmple says that the last take left so much of a local bucket that the next is likely to
	// leave the whole reserve. It only chooses which way a take is tried first.
	isAmple atomic.Bool

	line line
}

// New returns a Limiter that shares ceiling, with a weight of 1. It charges ceiling's empty key.
//
// The first of ceiling's rules must be a bucket or a concurrency rule, and none may hold just one
// unit. A limit of 0 denies every call, and under an unlimited bucket or concurrency rule no key has
// to leave anything. Shares are accurate if the bucket holds about a hundred calls or more. A call
// that takes much of it holds back even light keys, until it has partly refilled.
// To survive an outage of a remote ceiling, put a guard round the ceiling, not round the Limiter.
func New(ceiling weir.Backend, c Config) (*Limiter, error) {
	local, isLocal := ceiling.(*weir.Limiter)
	if ceiling == nil || isLocal && local == nil {
		return nil, errors.New("fair: the ceiling is nil; give the limiter to share")
	}
	rules := ceiling.Rules()
	if err := errors.Join(c.validate(), checkShareable(rules)); err != nil {
		return nil, err
	}
	if c.MaxKeys == 0 {
		c.MaxKeys = defaultMaxKeys
	}
	s := newScale(rules, c.Memory, 1, 1)
	keys, err := weir.New(weir.Config{Rules: []weir.Rule{s.placesRule()}, MaxKeys: c.MaxKeys, Clock: c.Clock})
	if err != nil {
		return nil, err
	}
	f := &family{ceiling: ceiling, local: local, config: c, recent: newTable(c.MaxKeys), keys: keys}
	f.scale.Store(s)
	f.clock.init(c.Clock)
	return f.newLimiter(1), nil
}

func (f *family) newLimiter(weight float64) *Limiter {
	l := &Limiter{family: f, perWeight: 1 / weight}
	l.Wrapper = weir.Wrap(f.ceiling, l.intercept)
	l.Adopt(l)
	return l
}

// WithWeight returns a Limiter for the keys that have weight w, from 1e-9 to 1e9. It shares l's
// ceiling and usage. When the ceiling is short, a key of weight 3 gets three times as much as one of
// weight 1, which is that of the Limiter from [New]. On a fleet, make the same weights on every node.
func (l *Limiter) WithWeight(w float64) (*Limiter, error) {
	if !(w >= minWeight && w <= maxWeight) {
		return nil, fmt.Errorf("fair: the weight is %v; it must be positive, from %v to %v", w, minWeight, maxWeight)
	}
	l.scaling.Lock()
	defer l.scaling.Unlock()
	if s := l.scale.Load(); w < s.lightest || w > s.heaviest {
		l.scale.Store(newScale(s.rules, s.memory, min(s.lightest, w), max(s.heaviest, w)))
	}
	return l.newLimiter(w), nil
}

// WithRules returns an error: all keys have the one ceiling. Use [Limiter.WithWeight] for tiers.
func (l *Limiter) WithRules(...weir.Rule) (weir.Backend, error) {
	return nil, fmt.Errorf("fair: a shared ceiling has no plans (%w); give each tier a weight, with WithWeight", errors.ErrUnsupported)
}

// SetRules replaces the ceiling's rules with others that [New] would accept. The Limiter also
// follows rules that are set on the ceiling itself, within a second.
func (l *Limiter) SetRules(rules ...weir.Rule) error {
	if err := (weir.Config{Rules: rules}).Validate(); err != nil {
		return err
	}
	if err := checkShareable(rules); err != nil {
		return err
	}
	if err := l.Wrapper.SetRules(rules...); err != nil {
		return err
	}
	l.scaling.Lock()
	defer l.scaling.Unlock()
	l.rescale()
	return nil
}
