package fleet

import (
	"cmp"
	"fmt"
	"time"
)

// A Fallback is how a [Guard] answers while its backend does not. Under each,
// a cost that the backend's rules can never hold is still impossible.
type Fallback uint8

const (
	// FallbackLocal limits each key in this process, to this node's share of what
	// the backend last said was left. The backend is charged afterwards.
	FallbackLocal Fallback = iota
	// FallbackAllow passes every call that the rules could ever hold, and counts nothing.
	FallbackAllow
	// FallbackDeny denies every call, even of cost 0, unless all its rules are unlimited.
	FallbackDeny
)

// String returns "local", "allow" or "deny".
func (f Fallback) String() string {
	if f > FallbackDeny {
		return fmt.Sprintf("Fallback(%d)", uint8(f))
	}
	return [...]string{"local", "allow", "deny"}[f]
}

const (
	guardTimeout       = 100 * time.Millisecond
	guardFailures      = 5
	guardProbeInterval = time.Second
	guardMaxJournal    = 64 << 20
	guardMaxDuration   = time.Hour
	guardMaxCount      = 1_000_000
)

// GuardConfig describes a [Guard]. With the zero value, each node may admit
// all that is left of every rule during an outage.
type GuardConfig struct {
	// Fallback answers the calls that the backend does not.
	Fallback Fallback

	// Nodes is how many processes share the backend, up to a million; 0 means
	// 1. [FallbackLocal] divides each rule among them. A bucket's rate is
	// divided exactly. Its burst, and a window's limit, are rounded down, but
	// never to zero.
	Nodes int
	// Node is this process's number, from 1 to Nodes, or 0 if it has none. The
	// lowest numbers get one each of the units lost by rounding down, so that
	// the shares add up to the rule.
	Node int
	// MaxKeys bounds the keys that FallbackLocal holds; 0 means the default of [weir.Config].
	// It holds each key that the backend answers for, in about 30 bytes for each rule, also
	// outside outages.
	MaxKeys int
	// MaxJournal bounds the bytes of what waits to be sent to the backend, at about
	// 400 for a key; 0 means 64 MiB. Beyond it the smallest charges are dropped.
	MaxJournal int64

	// Timeout bounds each call to the backend, up to an hour; 0 means 100 ms.
	// Keep it below the callers' own deadlines: a call that its caller gives
	// up on says nothing about the backend.
	Timeout time.Duration
	// Failures is how many failed calls in a row begin an outage, up to a
	// million; 0 means 5.
	Failures int
	// ProbeInterval is how often a call tries the backend during an outage, up
	// to an hour; 0 means 1 s. It is also the longest RetryAfter that the
	// fallback gives to a rule's denial, since the backend may be back by then.
	ProbeInterval time.Duration

	// OnError, if set, is told why each call to the backend failed, and with
	// [ErrDropped] of what will never reach it. It runs on the caller's goroutine or
	// on one of the Guard's, so it must be quick and safe for concurrent use.
	OnError func(error)
}

// complete checks c and fills in its defaults.
func (c GuardConfig) complete() (GuardConfig, error) {
	switch {
	case c.Fallback > FallbackDeny:
		return c, fmt.Errorf("fleet: Fallback is %d; use FallbackLocal, FallbackAllow or FallbackDeny", uint8(c.Fallback))
	case c.Nodes < 0 || c.Nodes > guardMaxCount:
		return c, fmt.Errorf("fleet: Nodes is %d; it must be from 1 to %d, or 0 for 1", c.Nodes, guardMaxCount)
	case c.Node < 0 || c.Node > max(c.Nodes, 1):
		return c, fmt.Errorf("fleet: Node is %d; it must be from 1 to Nodes (%d), or 0 for none", c.Node, max(c.Nodes, 1))
	case c.MaxJournal < 0:
		return c, fmt.Errorf("fleet: MaxJournal is %d; it must be a number of bytes, or 0 for %d", c.MaxJournal, guardMaxJournal)
	case c.Timeout < 0 || c.Timeout > guardMaxDuration:
		return c, fmt.Errorf("fleet: Timeout is %v; it must be positive and at most %v, or 0 for %v", c.Timeout, guardMaxDuration, guardTimeout)
	case c.Failures < 0 || c.Failures > guardMaxCount:
		return c, fmt.Errorf("fleet: Failures is %d; it must be from 1 to %d, or 0 for %d", c.Failures, guardMaxCount, guardFailures)
	case c.ProbeInterval < 0 || c.ProbeInterval > guardMaxDuration:
		return c, fmt.Errorf("fleet: ProbeInterval is %v; it must be positive and at most %v, or 0 for %v",
			c.ProbeInterval, guardMaxDuration, guardProbeInterval)
	}
	c.Nodes = max(c.Nodes, 1)
	c.MaxJournal = cmp.Or(c.MaxJournal, guardMaxJournal)
	c.Timeout = cmp.Or(c.Timeout, guardTimeout)
	c.Failures = cmp.Or(c.Failures, guardFailures)
	c.ProbeInterval = cmp.Or(c.ProbeInterval, guardProbeInterval)
	return c, nil
}
