package weir

import (
	"fmt"
	"math/bits"
	"time"
)

// Never is the RetryAfter of a call that no wait can help. It leaves room to
// be rounded up or added to without overflow.
const Never = time.Duration(1 << 62)

// Reason says why a call was denied.
type Reason uint8

const (
	// ReasonNone is the Reason of an allowed call.
	ReasonNone Reason = iota
	// ReasonLimited means that a rule has too little left for the cost.
	ReasonLimited
	// ReasonBlocked means that the key is blocked; see [Limiter.Block].
	ReasonBlocked
	// ReasonFull means that the key is new and there is no room for it; see
	// [DenyNewKeys].
	ReasonFull
	// ReasonImpossible means that the cost is negative or more than a rule
	// can ever hold, or that a rule's limit is 0.
	ReasonImpossible
)

// String returns one lower-case word, fit for a log field or a metric label.
func (r Reason) String() string {
	if r > ReasonImpossible {
		return fmt.Sprintf("Reason(%d)", uint8(r))
	}
	return [...]string{"none", "limited", "blocked", "full", "impossible"}[r]
}

// A Decision is the answer to one call. With several rules or claims, a denial
// describes the refusing rule with the longest wait, and a pass the rule with
// the least remaining. Ties go to the first.
type Decision struct {
	Allowed bool
	Reason  Reason
	// RuleIndex is the position of the rule described in its backend's Rules.
	RuleIndex uint8
	// Claim is the position of the claim described among those given to
	// [TakeAll] or [WaitAll], and otherwise 0.
	Claim uint8
	// Fallback is set if something stood in for a backend that could not answer,
	// as package fleet's Guard does. A Limiter never sets it.
	Fallback bool
	// Spread says that the other claims of the same call were charged less than
	// 1<<Spread nanoseconds from UnixNano, so that this Decision settles them too.
	// To settle later, store Allowed, UnixNano and Spread, or the whole Decision.
	Spread uint8 `json:",omitempty"`
	// Concurrent says that the rule described is a [Concurrency] rule. The units of an
	// allowed call are then out until Settle releases them.
	Concurrent bool `json:",omitempty"`
	// Rule is the name of the rule described.
	Rule string
	// Limit is the rule's [Rule.Capacity], and Remaining the whole units left
	// after the call. It is never negative.
	Limit, Remaining int64
	// Debt is the units in use beyond Limit, as after a Settle or a change to a smaller
	// plan. Only [Limiter.Usage] sets it.
	Debt int64 `json:",omitempty"`
	// Level is the units, rounded up, that an allowed charge left in use in the bucket
	// described. A refund gives back no more than that, less what has refilled since. If it
	// is 0, as for other rules and in the combined Decision of [TakeAll], the capacity
	// stands in.
	Level int64 `json:",omitempty"`
	// RetryAfter is 0 for an allowed call. Otherwise it is the shortest wait
	// after which the same call passes, absent other calls, or [Never].
	RetryAfter time.Duration
	// ResetAfter is the time until the rule is wholly unused, 0 if it is.
	ResetAfter time.Duration
	// UnixNano is when the decision was made, by the backend's clock. Settle uses it
	// to find the window or log entry that was charged.
	UnixNano int64
}

// Time returns when the decision was made, by the backend's clock.
func (d Decision) Time() time.Time { return time.Unix(0, d.UnixNano) }

// maxSpread is the largest Spread, which covers about four seconds.
const maxSpread = 32

// cover sets Spread so that d settles charges made at any Unix time from first to
// last.
func (d *Decision) cover(first, last int64) {
	d.Spread = spreadFrom(d.UnixNano, first, last)
}

func spreadFrom(unixNano, first, last int64) uint8 {
	return uint8(min(bits.Len64(uint64(unixNano-first)|uint64(last-unixNano)), maxSpread))
}

// tolerance returns how far from UnixNano a charge that d settles may lie.
func (d *Decision) tolerance() int64 { return toleranceOf(d.Spread) }

func toleranceOf(spread uint8) int64 { return 1<<min(spread, maxSpread) - 1 }

// outranks reports whether d rather than o, which came first, should describe
// a call that both are part of.
func (d *Decision) outranks(o *Decision) bool {
	switch {
	case d.Allowed != o.Allowed:
		return o.Allowed
	case d.Allowed:
		return d.Remaining < o.Remaining
	default:
		return d.RetryAfter > o.RetryAfter
	}
}

// A joint combines the decisions on several claims into one.
type joint struct {
	best        Decision
	first, last int64 // Unix times
}

func (j *joint) add(i int, d *Decision, each []Decision) {
	d.Claim = uint8(i)
	if i < len(each) {
		each[i] = *d
	}
	if i == 0 {
		j.best, j.first, j.last = *d, d.UnixNano, d.UnixNano
		return
	}
	if d.outranks(&j.best) {
		j.best = *d
	}
	j.first, j.last = min(j.first, d.UnixNano), max(j.last, d.UnixNano)
}

func (j *joint) decision() Decision {
	if j.best.Level = 0; j.best.Allowed {
		j.best.cover(j.first, j.last)
	}
	return j.best
}
