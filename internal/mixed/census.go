package mixed

import (
	"slices"
	"testing"
)

// An event is something that a run has to see, or it has shown too little.
type event string

const (
	fullSpan          event = "a span in which all that the bucket allows left"
	pacedClosely      event = "two callers as close as a leaky bucket allows"
	waited            event = "a wait that slept and passed"
	waitedForAll      event = "a WaitAll that slept and passed"
	waitedByWindow    event = "a wait that slept and passed beside a window"
	gaveUp            event = "a wait that was given up"
	reservedBehind    event = "a reservation behind a waiter"
	cancelledLast     event = "a Cancel of the last turn"
	cancelledEarlier  event = "a Cancel of a turn before the last"
	cancelledLate     event = "a Cancel after its turn"
	refundedExactly   event = "a refund that is allowed no excess"
	refundedUnderTurn event = "a refund while a turn was pending"
	fasterUnderTurn   event = "a call under a faster rate while a turn was pending"
	slowerUnderTurn   event = "a call under a slower rate while a turn was pending"
	planUnderTurn     event = "a plan made while a turn was pending"
	rulesUnderTurn    event = "a change of rules while a turn was pending"
	lowered           event = "a bucket that was lowered"
	raced             event = "two calls under way at once that do not sleep"
)

var (
	commonEvents   = []event{fullSpan, pacedClosely, waited, gaveUp, reservedBehind, cancelledLast, cancelledEarlier, refundedExactly, refundedUnderTurn}
	changeEvents   = []event{fasterUnderTurn, slowerUnderTurn, rulesUnderTurn}
	fakeTimeEvents = []event{waitedForAll, waitedByWindow, cancelledLate, planUnderTurn, lowered}
)

// A census counts events.
type census map[event]int

func (c census) addIf(happened bool, e event) {
	if happened {
		c[e]++
	}
}

func (c census) require(t *testing.T, events []event) {
	t.Helper()
	for _, e := range events {
		if c[e] == 0 {
			t.Errorf("no scene had %s; play more seeds", e)
		}
	}
}

func (c census) addHistory(h *history) {
	onlyBuckets := h.hadOnlyBuckets()
	for _, one := range h.calls {
		slept := one.passed && one.ended.at > one.began.at
		c.addIf(slept && one.op == opWait && one.latest > one.began.at+h.slack(), waited)
		c.addIf(slept && one.op == opWait && !onlyBuckets, waitedByWindow)
		c.addIf(slept && one.op == opWaitAll, waitedForAll)
		c.addIf(one.gaveUp, gaveUp)
	}
}

func (c census) addLedger(l *ledger) {
	c.addIf(len(l.restarts) > 0, lowered)
	made := map[int]bool{}
	for _, v := range l.history.versions {
		pending := len(l.turnsAt(v.began)) > 0
		c.addIf(pending && made[v.limiter], rulesUnderTurn)
		c.addIf(pending && !made[v.limiter], planUnderTurn)
		made[v.limiter] = true
	}
	var previous *entry // the last that does not sleep
	for _, e := range l.entries {
		if turns := l.turnsAt(e.began); len(turns) > 0 {
			ahead := turns[len(turns)-1]
			c.addIf(e.op == opReserve && e.passed && ahead.op == opWait, reservedBehind)
			c.addIf(e.rate > ahead.rate, fasterUnderTurn)
			c.addIf(e.rate < ahead.rate, slowerUnderTurn)
		}
		if e.undone != nil {
			c.addUndoing(l, e)
		}
		if e.op != opWait && e.op != opWaitAll {
			c.addIf(previous != nil && e.began.before(previous.ended), raced)
			previous = e
		}
	}
}

func (c census) addUndoing(l *ledger, e *entry) {
	turns := l.turnsAt(e.undone.began)
	if e.isRefunded() {
		c.addIf(e.excess == 0, refundedExactly)
		c.addIf(len(turns) > 0, refundedUnderTurn)
		return
	}
	followed := slices.ContainsFunc(turns, func(other *entry) bool { return other.pendingUntil > e.latest })
	c.addIf(e.undone.units == 0, cancelledLate)
	c.addIf(e.earliest > e.undone.ended.at && followed, cancelledEarlier)
	c.addIf(e.earliest > e.undone.ended.at && !followed, cancelledLast)
}

// turnsAt returns the waits and reservations whose turns were still to come at a moment.
func (l *ledger) turnsAt(m moment) (turns []*entry) {
	for _, e := range l.entries {
		waiting := e.op == opWait && m.before(e.ended)
		reserved := e.op == opReserve && e.passed && e.earliest > m.at && (e.undone == nil || m.before(e.undone.began))
		if e.began.before(m) && (waiting || reserved) {
			turns = append(turns, e)
		}
	}
	return turns
}
