package fleet

import (
	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/calendar"
)

// This file is what both Leases and a Guard need to know of a rule.

func isBucket(r weir.Rule) bool {
	return r.Algorithm == weir.AlgorithmTokenBucket || r.Algorithm == weir.AlgorithmLeakyBucket
}

// hasRate reports whether r's limit is neither 0 nor unlimited.
func hasRate(r weir.Rule) bool { return r.Limit != 0 && r.Limit != weir.Unlimited }

// windowEnd returns the end of the window that holds the Unix time t, for a rule that has windows.
// If its zone is unknown, that is t itself.
func windowEnd(r weir.Rule, t int64) int64 {
	if r.Algorithm != weir.AlgorithmCalendar {
		return t - arith.FloorMod(t, int64(r.Period)) + int64(r.Period)
	}
	zone, err := calendar.Load(r.Zone)
	if err != nil {
		return t
	}
	_, end := calendar.Window(r.Period, zone, t)
	return end
}
