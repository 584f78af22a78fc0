package fleet

import (
	"time"

	"github.com/weir/weir"
)

const (
	// batchShare is the most of what remains that a batch takes, as a divisor.
	batchShare = 16
	// batchCalls is the fewest calls that a batch must cover to be worth taking.
	batchCalls = 4
	// busyStreak is how many calls the backend must pass, with no pause of a
	// TTL, before a key is busy.
	busyStreak = 8
)

// demand is what sizes a key's batches: how fast this node uses it, and what
// the backend last said. A horizon is how long a batch should last.
type demand struct {
	units  float64       // per horizon, lately
	at     time.Duration // when units was brought up to date
	streak int

	remaining int64
	offset    int64 // the backend's Unix time less this node's time, at most
	latency   time.Duration
}

// add counts units that were used since the last call. At a steady rate,
// d.units tends to what is used in a horizon; in a burst it is their sum.
func (d *demand) add(units int64, now, horizon time.Duration) {
	gap := max(now-d.at, 0)
	if gap > 2*horizon {
		d.units, d.streak = 0, 0
	}
	d.units = max(d.units+float64(units), 0) * float64(horizon) / float64(horizon+gap)
	d.at = max(d.at, now)
}

// observe notes the backend's answer.
func (d *demand) observe(answer *weir.Decision, trip roundTrip) {
	d.remaining = answer.Remaining
	d.offset, d.latency = answer.UnixNano-int64(trip.sent), trip.received-trip.sent
	if answer.Allowed {
		d.streak = min(d.streak+1, busyStreak)
	} else if answer.Reason != weir.ReasonLimited {
		d.remaining = 0
	}
}

// size returns the batch to take for calls that cost n, or 0 if they should
// each take their own cost.
func (d *demand) size(n, maxBatch int64, now, horizon time.Duration, rules []weir.Rule) int64 {
	if d.streak < busyStreak || n <= 0 {
		return 0
	}
	// What is unspent when a window ends cannot be given back.
	usable := min(windowLeft(rules, d.offset+int64(now))-d.latency, horizon)
	wanted := max(d.units*float64(usable)/float64(horizon), 0)
	units := min(maxBatch, d.remaining/batchShare)
	if wanted < float64(units) {
		units = int64(wanted)
	}
	if units/batchCalls < n {
		return 0
	}
	return units
}
