package weir

import (
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/internal/calendar"
)

// FullPolicy says what happens to a new key when the table has no room for it.
type FullPolicy uint8

const (
	// EvictLeastUsed makes room by forgetting the least used keys. A key that
	// has been refused or is blocked stays, while such keys hold no more than
	// three quarters of their shard. Beyond that share the least used of them go,
	// and blocked keys only if they fill it alone. A full shard frees a sixteenth
	// of its places at a time. Newcomers are never locked out.
	EvictLeastUsed FullPolicy = iota
	// DenyNewKeys forgets nothing, and denies a new key with [ReasonFull]
	// until another key's usage has run out.
	DenyNewKeys
)

const (
	defaultMaxKeys       = 1 << 20
	defaultQuotaMaxKeys  = 1 << 24 // which gives as many shards, so that a table can grow to it
	maxMaxKeys           = 1 << 30
	defaultSweepInterval = 10 * time.Second
	minSweepInterval     = time.Millisecond
)

// Config describes a [Limiter]. Only Rules is required.
type Config struct {
	// Rules, from 1 to 16 of them, apply to each key. A call passes only if
	// every rule lets it.
	Rules []Rule
	// MaxKeys bounds the keys held, up to 1<<30. 0 means 1<<20, or 1<<24 once the
	// limiter or a plan has had a quota rule: one whose period is a day or more,
	// other than a concurrency rule.
	//
	// Memory is taken as keys arrive. The bound is shared out among shards, so one
	// may fill a little before the table does, but never while it is half full.
	//
	// A lower bound makes a limiter cheap: with one key it takes about 90 kB by
	// default, and under 3 kB if MaxKeys is 2,000 or less.
	MaxKeys int
	// WhenFull says what happens to a new key at that bound.
	WhenFull FullPolicy
	// SweepInterval is the real time between background sweeps, at least
	// 1 ms; 0 means 10 s. A negative value turns them off, leaving
	// [Limiter.Sweep] and MaxKeys to bound memory.
	SweepInterval time.Duration
	// Clock replaces the built-in clock, which reads wall time once and is
	// monotonic from there.
	Clock Clock
	// DisableTSC makes the built-in clock use only the Go runtime's clock, as it does
	// anyway outside linux/amd64. That is slower, but does not rely on the processor's
	// time-stamp counter. [Stats] says which is in use.
	DisableTSC bool
	// HasPlans tells [Restore] that plans will be made, so that it cuts no usage that is beyond
	// these rules but may be within a plan's. A snapshot of a limiter with plans says so itself.
	HasPlans bool
}

// Validate returns the error that [New] would.
func (c Config) Validate() error {
	switch {
	case c.MaxKeys < 0 || c.MaxKeys > maxMaxKeys:
		return fmt.Errorf("weir: MaxKeys is %d; it must be from 1 to %d, or 0 for the default", c.MaxKeys, maxMaxKeys)
	case c.WhenFull > DenyNewKeys:
		return fmt.Errorf("weir: WhenFull is %d; use EvictLeastUsed or DenyNewKeys", c.WhenFull)
	case c.SweepInterval > 0 && c.SweepInterval < minSweepInterval:
		return fmt.Errorf("weir: SweepInterval is %v; it must be at least %v, 0 for %v, or negative for no sweeps",
			c.SweepInterval, minSweepInterval, defaultSweepInterval)
	}
	return validateRules(c.Rules)
}

// defaultMaxKeysFor returns what a MaxKeys of 0 means under rules. A quota must remember
// every visitor of its period, since one that is evicted gets a new quota.
func defaultMaxKeysFor(rules []Rule) int {
	if slices.ContainsFunc(rules, Rule.isQuota) {
		return defaultQuotaMaxKeys
	}
	return defaultMaxKeys
}

// isQuota reports whether r counts over a day or more.
func (r Rule) isQuota() bool { return r.Period >= calendar.Day && r.Algorithm != AlgorithmConcurrency }
