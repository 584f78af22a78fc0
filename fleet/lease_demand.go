package fleet

import (
	"time"

	"github.com/weir/weir"
)

const (
	// A batch takes at most 1/batchShare of the units that the key has left.
	batchShare = 16
	// batchCalls is the fewest calls that a batch must cover to be worth taking.
	batchCalls = 4
	// busyStreak is how many calls the backend must allow, with no gap longer
	// than the TTL, before a key counts as busy and gets batches.
	busyStreak = 8
)

// demand holds what is needed to size a key's batches: how fast this node uses
// the key, and the backend's last answer. In its methods, horizon is how long a
// batch should last.
type demand struct {
	units  float64       // moving average of the units used per horizon
	at     time.Duration // when units was brought up to date
	streak int

	terms     uint64 // the id of the terms that remaining was reported on
	remaining int64
	offset    int64 // upper bound on the backend's Unix time minus this node's time
	latency   time.Duration
}

// add records the units used since the last call to add. At a steady rate,
// d.units converges on the units used in one horizon; in a burst it is their sum.
func (d *demand) add(units int64, now, horizon time.Duration) {
	gap := max(now-d.at, 0)
	if gap > 2*horizon {
		d.units, d.streak = 0, 0
	}
	d.units = max(d.units+float64(units), 0) * float64(horizon) / float64(horizon+gap)
	d.at = max(d.at, now)
}

// observe records an answer from the backend.
func (d *demand) observe(answer *weir.Decision, t *terms, trip roundTrip) {
	d.terms, d.remaining = t.id, answer.Remaining
	d.offset, d.latency = answer.UnixNano-int64(trip.sent), trip.received-trip.sent
	if answer.Allowed {
		d.streak = min(d.streak+1, busyStreak)
	} else if answer.Reason != weir.ReasonLimited {
		d.remaining = 0
	}
}

// size returns how many units to take as a batch for calls that cost n, or 0 if
// each call should go to the backend.
func (d *demand) size(n, maxBatch int64, now, horizon time.Duration, t *terms) int64 {
	if d.streak < busyStreak || n <= 0 || d.terms != t.id {
		return 0
	}
	// A batch ends with its window, so take only what can be spent before then.
	usable := min(windowLeft(t.rules, d.offset+int64(now))-d.latency, horizon)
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
