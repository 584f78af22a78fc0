package weirtest

import (
	"math"
	"strings"
	"time"
	"unsafe"

	"github.com/weir/weir"
)

// A profile is a rule of 10 per ten minutes, and how its algorithm answers for
// units charged at the start of a window.
type profile struct {
	rule weir.Rule
	// retry is the wait for one unit once all ten are in use, and debtRetry
	// once twenty-five are.
	retry, debtRetry time.Duration
	// lapse is how long any charge to a window lasts. It is 0 for a bucket.
	lapse time.Duration
}

func profiles() []profile {
	const period = 10 * minute
	return []profile{
		{weir.TokenBucket(10, period, 10).Named("main"), minute, 16 * minute, 0},
		{weir.LeakyBucket(10, period, 10).Named("main"), minute, 16 * minute, 0},
		{weir.FixedWindow(10, period).Named("main"), period, period, period},
		{weir.SlidingWindow(10, period).Named("main"), 11 * minute, 984 * time.Second, 2 * period},
		{weir.SlidingLog(10, period).Named("main"), period, period, period},
	}
}

// resetAfter returns the ResetAfter of a key with that many units in use.
func (p profile) resetAfter(used int64) time.Duration {
	if used == 0 || p.lapse == 0 {
		return time.Duration(used) * minute
	}
	return p.lapse
}

// using returns the outcome of an allowed call that leaves used units in use.
func (p profile) using(used int64) outcome { return passes(max(10-used, 0), p.resetAfter(used)) }

// spent is the denial of one unit when all ten are in use.
func (p profile) spent() outcome { return limited(0, p.retry, p.resetAfter(10)) }

// commonChecks are what every algorithm must do alike.
func commonChecks(profiles ...profile) (checks []check) {
	for _, p := range profiles {
		add := func(name string, run func(*subject)) {
			checks = append(checks, check{p.rule.Algorithm.String() + "/" + name, rules(p.rule), run})
		}
		add("DenialIsFree", p.denialIsFree)
		add("RetryAfter", retryAfter)
		add("OddCosts", p.oddCosts)
		add("ClockStepsBack", p.clockStepsBack)
		add("Peek", p.peek)
		add("Leave", p.leave)
		add("Settle", p.settle)
		add("Debt", p.debt)
		add("Block", p.block)
		add("BlockEnds", p.blockEnds)
		add("Reset", p.reset)
		add("OddKeys", p.oddKeys)
		add("KeyNotKept", p.keyNotKept)
		add("ConcurrentTakes", concurrentTakes)
		add("ConcurrentSettles", p.concurrentSettles)
		add("SetRules", p.setRules)
	}
	return checks
}

func (p profile) denialIsFree(s *subject) {
	s.take(9, p.using(9))
	for range 3 {
		if d := s.try(2); d.Allowed || d.Remaining != 1 {
			s.fail("a cost of 2 got %+v; want a denial with 1 remaining", d)
		}
	}
	s.take(1, p.using(10))
	s.take(1, p.spent())
}

// A claim with Leave passes only if that much is left after it, and is charged only its cost.
func (p profile) leave(s *subject) {
	leaving := func(n, leave int64) weir.Decision {
		d, err := weir.TakeAll(s.t.Context(), weir.Claim{Backend: s.backend, Key: s.key, N: n, Leave: leave})
		s.must("TakeAll", err)
		return d
	}
	s.expect("TakeContext", 6, leaving(6, 4), p.using(6))
	if d := leaving(1, 4); d.Reason != weir.ReasonLimited || d.Remaining != 4 || d.RetryAfter <= 0 {
		s.fail("a cost of 1 that is to leave 4 got %+v; want a denial with 4 remaining", d)
	}
	if d := leaving(1, 10); d.Reason != weir.ReasonImpossible {
		s.fail("a cost of 1 that is to leave 10 got %+v; want it to be impossible", d)
	}
	s.take(1, p.using(7)) // the denial holds for no other call
	s.expect("TakeContext", 1, leaving(1, 2), p.using(8))
	s.take(2, p.using(10))
}

// retryAfter waits out each denial, and tries again one tick too soon and then
// on time. The rules must hold 10.
func retryAfter(s *subject) {
	denials := 0
	for i := range int64(30) {
		n := 1 + i*7%10
		d := s.try(n)
		if d.Allowed {
			s.clock.Advance(61 * time.Second)
			continue
		}
		denials++
		s.clock.Advance((d.RetryAfter - 1).Truncate(tick))
		if s.try(n).Allowed {
			s.fail("a cost of %d passes before its RetryAfter of %v is over", n, d.RetryAfter)
		}
		s.clock.Advance(tick)
		if !s.try(n).Allowed {
			s.fail("a cost of %d is still denied after its RetryAfter of %v", n, d.RetryAfter)
		}
	}
	if denials < 10 {
		s.fail("%d of 30 calls were denied; want at least 10", denials)
	}
}

func (p profile) oddCosts(s *subject) {
	for _, used := range []int64{0, 4} {
		s.take(used, p.using(used))
		for _, n := range []int64{11, 1<<32 + 1, 1<<53 + 1, math.MaxInt64, -1, math.MinInt64} {
			s.take(n, impossible(10-used, p.resetAfter(used)))
		}
	}
	s.take(6, p.using(10))
	s.take(0, p.using(10))
	s.take(1, p.spent())
}

func (p profile) clockStepsBack(s *subject) {
	s.at(time.Hour)
	s.take(10, p.using(10))
	for _, at := range []time.Duration{55 * minute, 0, time.Hour} {
		s.at(at)
		if d, err := s.backend.TakeContext(s.t.Context(), s.key, 1); err != nil || d.Allowed {
			s.fail("a key spent at 1h got %+v, %v; want a denial", d, err)
		}
	}
	s.take(1, p.spent())
}

func (p profile) peek(s *subject) {
	s.expect("PeekContext", 10, s.peek(10), p.using(0))
	s.take(4, p.using(4))
	s.expect("PeekContext", 6, s.peek(6), p.using(4))
	s.take(6, p.using(10))
	s.expect("PeekContext", 1, s.peek(1), p.spent())
}

func (p profile) settle(s *subject) {
	taken := s.take(6, p.using(6))
	s.settle(taken, 0)
	s.settle(taken, -2)
	s.take(0, p.using(4))
	s.settle(taken, 3)
	s.take(3, p.using(10))

	denied := s.take(1, p.spent())
	for _, delta := range []int64{-1, 5} {
		s.settle(denied, delta)
		s.take(0, p.using(10))
	}

	other := s.on("other")
	for _, delta := range []int64{-25, math.MinInt64} { // never beyond unused
		taken = other.take(10, p.using(10))
		other.take(1, p.spent())
		other.settle(taken, delta)
		other.take(0, p.using(0))
	}
	other.take(10, p.using(10))
	other.take(1, p.spent())
}

func (p profile) debt(s *subject) {
	taken := s.take(10, p.using(10))
	s.settle(taken, 15)
	s.take(1, limited(0, p.debtRetry, p.resetAfter(25)))
	s.take(0, p.using(25))
	if isBucket(p.rule) {
		s.settle(taken, math.MaxInt64) // one Settle adds at most two capacities
		s.take(1, limited(0, 36*minute, 45*minute))
		return
	}
	s.settle(taken, -16) // the whole count was kept
	s.take(1, p.using(10))
	for range 2 { // the count stops at a ceiling, and ends with its window
		s.settle(taken, math.MaxInt64)
		s.take(0, p.using(10))
	}
	s.at(p.lapse)
	if d := s.try(10); !d.Allowed {
		s.fail("got %+v; want a pass, since the debt has ended", d)
	}
}

func (p profile) block(s *subject) {
	taken := s.take(4, p.using(4))
	s.block(time.Hour)
	s.on("other").take(1, p.using(1))
	for _, n := range []int64{0, 1, 10} {
		s.take(n, blocked(6, time.Hour, p.resetAfter(4)))
	}
	s.take(11, impossible(6, p.resetAfter(4)))
	s.block(minute) // shortens nothing
	s.settle(taken, -1)
	s.take(1, blocked(7, time.Hour, p.resetAfter(3)))
	s.block(2 * time.Hour) // extends, and does not add
	s.take(1, blocked(7, 2*time.Hour, p.resetAfter(3)))

	for _, lift := range []time.Duration{0, -minute} {
		s.block(time.Hour)
		s.block(lift)
		s.take(0, p.using(3))
	}

	s.take(7, p.using(10))
	s.block(30 * time.Second) // the rule's wait is the longer
	s.take(1, blocked(0, p.retry, p.resetAfter(10)))
}

func (p profile) blockEnds(s *subject) {
	s.block(time.Hour) // on a new key, and for longer than the rule remembers
	s.at(time.Hour - tick)
	s.take(1, blocked(10, tick, 0))
	s.at(time.Hour)
	s.take(10, p.using(10))
}

func (p profile) reset(s *subject) {
	s.reset() // an unknown key is no error
	s.on("other").take(3, p.using(3))
	s.settle(s.take(10, p.using(10)), 5)
	s.block(time.Hour)
	s.reset()
	s.take(10, p.using(10))
	s.take(1, p.spent())
	s.on("other").take(0, p.using(3))
}

func (p profile) oddKeys(s *subject) {
	long := strings.Repeat("k", 1<<16)
	keys := []string{
		"", " ", "a", "A", "a ", "a\x00", "a\x00b", "a\r\n", "a:", "a:0", "a:main", "a/b", "*", "%61",
		"{a}", "{a}b", "}a", "{}", "\xff", "\xfe", "\ufffd", "\u00e9", "e\u0301", "1", "1.0",
		long, long + "a", long + "b", "a" + long,
	}
	for _, key := range keys {
		s.on(key).take(10, p.using(10))
	}
	for _, key := range keys {
		odd := s.on(key)
		odd.take(1, p.spent())
		odd.block(time.Hour)
		odd.take(1, blocked(0, time.Hour, p.resetAfter(10)))
		odd.reset() // and no other key with it
		odd.take(0, p.using(0))
	}
}

// keyNotKept passes keys over one buffer. A backend that kept such a string
// would find it changed.
func (p profile) keyNotKept(s *subject) {
	buffer := make([]byte, 5)
	lend := func(key string) *subject {
		copy(buffer, key)
		return s.on(unsafe.String(&buffer[0], len(buffer)))
	}
	lend("taken").take(10, p.using(10))
	lend("block").block(time.Hour)
	taken := lend("owing").take(0, p.using(0))
	lend("owing").settle(taken, 3)
	lend("fresh").take(0, p.using(0))

	s.on("taken").take(1, p.spent())
	s.on("block").take(1, blocked(10, time.Hour, 0))
	s.on("owing").take(0, p.using(3))
}
