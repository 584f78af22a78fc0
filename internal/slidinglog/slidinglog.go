// Package slidinglog is the immutable list of calls behind a sliding log rule.
// It knows times and costs. The limit, the period and the clock are its caller's.
package slidinglog

import (
	"iter"
	"math"
	"slices"
	"sort"
	"sync/atomic"
)

// A Log is the state of a sliding log: when each call was admitted, in Unix
// nanoseconds and in order, and what it cost. It never changes. An update makes a
// new Log, and the owner swaps its pointer by compare-and-swap (CAS). A nil Log is
// empty.
//
// Successive logs share the array behind the field earlier, so adding a call usually
// copies nothing. That is safe without a lock because the newest call is held apart,
// and enters the array only when another follows it: every writer of an element,
// whether or not it wins the CAS, writes the same values.
type Log struct {
	// earlier is empty, or starts with an element that is not one of the log's calls: the
	// last one dropped, or zero. It has the running total ahead of the oldest call.
	earlier []sharedCall
	newest  call
	rare    *rare // usually nil; apart, to keep the Log that each call allocates at 48 bytes
}

type rare struct {
	// refunds lists what was given back and to which instant, so that a refund
	// need not rewrite every later total.
	refunds []refund
	// dropped is a time up to which Rewrite has dropped calls, if it has.
	dropped    int64
	hasDropped bool
	// frozen is set only in the marker that replaces a log while its array is
	// rebuilt, and points to that log.
	frozen *Log
}

// A call carries the running total of costs up to and including itself.
// Totals may wrap: only their differences are used.
type call struct{ at, total int64 }

// A sharedCall is zero until written, and is then only ever written again with the same
// values. No log has it as a call before it is written. It is accessed atomically, except
// while its array is private.
type sharedCall call

type refund struct{ at, units int64 }

func (s *sharedCall) load() call { return call{atomic.LoadInt64(&s.at), atomic.LoadInt64(&s.total)} }

func (s *sharedCall) store(c call) {
	atomic.StoreInt64(&s.at, c.at)
	atomic.StoreInt64(&s.total, c.total)
}

// longAgo is earlier than any call, and safe to subtract a Unix time from.
const longAgo = -1 << 60

// Empty returns an empty log that no other pointer equals.
func Empty() *Log { return &Log{newest: call{at: longAgo}} }

// Freeze returns the marker that stands for g in a frozen array.
func (g *Log) Freeze() *Log {
	if g == nil {
		return frozenNilLog
	}
	return &Log{rare: &rare{frozen: g}}
}

var frozenNilLog = &Log{rare: &rare{frozen: Empty()}}

// IsFrozen reports whether g is a marker returned by Freeze.
func (g *Log) IsFrozen() bool { return g != nil && g.rare != nil && g.rare.frozen != nil }

// Thawed returns the log that g stands for if g is frozen, and otherwise g.
func (g *Log) Thawed() *Log {
	if g.IsFrozen() {
		return g.rare.frozen
	}
	return g
}

// Serves reports whether g may be read at time t, when the calls up to time expired no longer count:
// no call is later than t, and none that counts has been dropped. g must not be nil.
func (g *Log) Serves(t, expired int64) bool {
	return g.newest.at <= t && (g.rare == nil || g.rare.frozen == nil && (!g.rare.hasDropped || g.rare.dropped <= expired))
}

// Newest returns the time of the last call. g must not be nil.
func (g *Log) Newest() int64 { return g.newest.at }

func (g *Log) len() int { return max(len(g.earlier), 1) }

// call returns the call at a position, from 0 for the oldest.
func (g *Log) call(i int) call {
	if i+1 < len(g.earlier) {
		return g.earlier[i+1].load()
	}
	return g.newest
}

func (g *Log) refunds() []refund {
	if g.rare == nil {
		return nil
	}
	return g.rare.refunds
}

// split returns how many calls were made up to and at time t, and their
// running total.
func (g *Log) split(t int64) (calls int, total int64) {
	switch {
	case g.newest.at <= t:
		return g.len(), g.newest.total
	case len(g.earlier) == 0:
		return 0, 0
	}
	// Usually only a few calls have expired, so the search widens from the front.
	end := 1
	for end < len(g.earlier) && g.earlier[end].load().at <= t {
		calls, end = end, 2*end
	}
	for end = min(end, len(g.earlier)); calls+1 < end; {
		if middle := (calls + end) / 2; g.earlier[middle].load().at <= t {
			calls = middle
		} else {
			end = middle
		}
	}
	return calls, g.earlier[calls].load().total
}

// After returns the units charged later than time t, less refunds.
func (g *Log) After(t int64) int64 {
	if g == nil {
		return 0
	}
	_, total := g.split(t)
	return g.newest.total - total - g.refundedAfter(t)
}

func (g *Log) refundedAfter(t int64) (units int64) {
	for _, r := range g.refunds() {
		if r.at > t {
			units += r.units
		}
	}
	return units
}

// LastOver returns the time of the last call that must expire before at most
// room units are left, and false if there is none.
func (g *Log) LastOver(room int64) (int64, bool) {
	if g == nil || g.After(g.call(0).at-1) <= room {
		return 0, false
	}
	if len(g.refunds()) == 0 {
		return g.call(g.firstWithin(room)).at, true
	}
	i := sort.Search(g.len(), func(i int) bool { return g.After(g.call(i).at) <= room })
	return g.call(i).at, true
}

// firstWithin returns the position of the first call that is followed by at most room units,
// in a log with no refunds. That is usually one of the first, so the search widens from there.
func (g *Log) firstWithin(room int64) int {
	first, last := 0, 0
	for g.newest.total-g.call(last).total > room {
		first, last = last+1, min(2*last+1, g.len()-1)
	}
	for first < last {
		if middle := (first + last) / 2; g.newest.total-g.call(middle).total > room {
			first = middle + 1
		} else {
			last = middle
		}
	}
	return first
}

// Add returns g with n units charged at time t, no earlier than its newest
// call, and without the calls made up to and at time expired.
func (g *Log) Add(t, n, expired int64) *Log {
	next, _ := g.AddWithin(math.MaxInt64, t, n, expired)
	return next
}

// AddWithin is Add if that leaves at most limit units after time expired, and then also
// returns those units. Otherwise the log is nil.
func (g *Log) AddWithin(limit, t, n, expired int64) (next *Log, units int64) {
	if n > limit {
		return nil, 0
	}
	if g == nil || g.newest.at <= expired {
		return &Log{newest: call{t, n}}, n
	}
	gone, before := g.split(expired)
	refunded := g.refundedAfter(expired)
	if units = g.newest.total - before - refunded; units > limit-n {
		return nil, 0
	}
	earlier := g.earlier[gone:]
	// Slicing hides the expired calls but keeps their memory, so a log that
	// has mostly expired is copied like one that is full.
	if held := len(earlier); held == cap(earlier) || cap(earlier) > 4*held+8 || gone > held+8 {
		copied := make([]sharedCall, max(held, 1), 2*max(held, 1)+1)
		for i := range earlier {
			copied[i] = sharedCall(earlier[i].load())
		}
		earlier = copied
	}
	earlier = earlier[:len(earlier)+1]
	earlier[len(earlier)-1].store(g.newest)
	next = &Log{earlier: earlier, newest: call{t, g.newest.total + n}}
	if refunded > 0 {
		next.rare = g.rare
	}
	return next, units + n
}

// Nearest returns the time of the call that is closest to t, among those within
// spread of t that have not been refunded in full. If there is none, it returns t.
func (g *Log) Nearest(t, spread int64) int64 {
	if g == nil || spread == 0 {
		return t
	}
	best := t
	calls, _ := g.split(t)
	for _, way := range [...]struct{ from, step int }{{calls - 1, -1}, {calls, 1}} {
		for i := way.from; i >= 0 && i < g.len(); i += way.step {
			at := g.call(i).at
			gap := max(at-t, t-at)
			if gap > spread {
				break
			}
			if g.After(at-1) > g.After(at) {
				best, spread = at, gap
				break
			}
		}
	}
	return best
}

// Refund returns g with up to n units taken off the calls made at time at,
// unless those have expired.
func (g *Log) Refund(at, n, expired int64) *Log {
	if at <= expired {
		return g
	}
	if n = min(n, g.After(at-1)-g.After(at)); n == 0 {
		return g
	}
	next := *g
	next.rare = new(rare)
	if g.rare != nil {
		*next.rare = *g.rare
	}
	next.rare.refunds = append(slices.Clip(g.refunds()), refund{at, n})
	// Rewriting at about √calls refunds balances its cost against theirs.
	if k := len(next.refunds()); k > 4 && k*k > g.len() {
		return next.Rewrite(expired, next.After(expired))
	}
	return &next
}

// Rewrite returns a log that shares no memory with g. It holds the units charged
// after time expired, or the newest maxUnits of them if there are more.
func (g *Log) Rewrite(expired, maxUnits int64) *Log {
	excess, next := g.After(expired)-maxUnits, Empty()
	if next.rare = (&rare{dropped: expired, hasDropped: true}); g == nil || maxUnits == 0 {
		return next
	}
	refunds := slices.Clone(g.refunds())
	sort.Slice(refunds, func(i, j int) bool { return refunds[i].at < refunds[j].at })
	first, total := g.split(expired)
	next.earlier = make([]sharedCall, 1, 1+g.len()-first)
	for i := first; i < g.len(); i++ {
		c := g.call(i)
		if i+1 < g.len() && g.call(i+1).at == c.at {
			continue // calls of one instant merge
		}
		units := c.total - total
		total = c.total
		for ; len(refunds) > 0 && refunds[0].at <= c.at; refunds = refunds[1:] {
			if refunds[0].at == c.at {
				units -= refunds[0].units
			}
		}
		dropped := min(units, max(excess, 0))
		if excess -= dropped; units == dropped {
			continue
		}
		if next.newest.total != 0 {
			next.earlier = append(next.earlier, sharedCall(next.newest))
		}
		next.newest = call{c.at, next.newest.total + units - dropped}
	}
	return next
}

// Calls yields the time and the units, less refunds, of each instant after time
// expired at which units are held, oldest first.
func (g *Log) Calls(expired int64) iter.Seq2[int64, int64] {
	return func(yield func(at, units int64) bool) {
		plain := g.Rewrite(expired, g.After(expired))
		for i, total := 0, int64(0); total != plain.newest.total; i++ {
			c := plain.call(i)
			if !yield(c.at, c.total-total) {
				return
			}
			total = c.total
		}
	}
}
