package fleet

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/weir/weir"
)

// LeaseConfig tunes [Leases]. The zero value suits most uses.
type LeaseConfig struct {
	// TTL is how long a batch can be spent after it is taken, and so how late
	// this node may notice a Block or Reset made on another. A batch is sized to
	// last half of it. From 10 ms to an hour; 0 means a second.
	TTL time.Duration
	// MaxBatch is the most units in one batch. Lower is more exact, and calls
	// the backend more often. A batch is never more than a sixteenth of what
	// the key had left; 0 means no further cap.
	MaxBatch int64
	// Recheck is the longest that a denial is remembered. So it is how late a
	// denied key may notice a refund, Reset or lifted block on another node. 0 means
	// TTL, and [weir.Never] means until the denial's RetryAfter.
	// With Never and a daily quota, a node can deny a key for the rest of the day after another
	// has reset it.
	Recheck time.Duration
	// Timeout bounds each backend call made in the background: refills and giving
	// back. It is in real time. 0 means a second.
	// Keep a [Guard]'s Timeout below this one, or callers can get errors from a stalled server.
	Timeout time.Duration
	// MaxKeys is the most keys that are tracked; others go straight to the
	// backend. At most 1<<24; 0 means 1<<16.
	MaxKeys int
	// Clock is this node's time; nil means the system's. It need not agree with
	// the backend's. If it has an After method, that times the sweeps for expired
	// batches.
	Clock weir.Clock
}

// resolved checks c and fills in its defaults.
func (c LeaseConfig) resolved() (LeaseConfig, error) {
	switch {
	case c.TTL != 0 && (c.TTL < 10*time.Millisecond || c.TTL > time.Hour):
		return c, fmt.Errorf("fleet: TTL is %v; use 10ms to 1h, or 0 for 1s", c.TTL)
	case c.MaxBatch < 0:
		return c, fmt.Errorf("fleet: MaxBatch is %d; use a positive number, or 0 for no cap", c.MaxBatch)
	case c.Recheck < 0:
		return c, fmt.Errorf("fleet: Recheck is %v; use a positive duration, or 0 for the TTL", c.Recheck)
	case c.Timeout < 0:
		return c, fmt.Errorf("fleet: Timeout is %v; use a positive duration, or 0 for 1s", c.Timeout)
	case c.MaxKeys < 0 || c.MaxKeys > 1<<24:
		return c, fmt.Errorf("fleet: MaxKeys is %d; use 1 to %d, or 0 for %d", c.MaxKeys, 1<<24, 1<<16)
	}
	c.TTL = cmp.Or(c.TTL, time.Second)
	c.MaxBatch = cmp.Or(c.MaxBatch, math.MaxInt64)
	c.Recheck = min(cmp.Or(c.Recheck, c.TTL), weir.Never)
	c.Timeout = cmp.Or(c.Timeout, time.Second)
	c.MaxKeys = cmp.Or(c.MaxKeys, 1<<16)
	return c, nil
}
