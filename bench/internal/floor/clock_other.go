//go:build purego || !linux || !amd64

package floor

import "time"

type clock struct{ start time.Time }

func newClock() clock { return clock{time.Now()} }

func (c *clock) nanos() uint64 { return uint64(time.Since(c.start)) }
