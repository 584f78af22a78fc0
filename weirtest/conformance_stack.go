package weirtest

import (
	"time"

	"github.com/weir/weir"
)

// stackChecks are about several rules on one key.
func stackChecks() []check {
	short, long := weir.FixedWindow(2, minute).Named("short"), weir.FixedWindow(5, time.Hour).Named("long")
	mix := rules(
		weir.TokenBucket(1, minute, 14),
		weir.LeakyBucket(1, 2*minute, 13),
		weir.FixedWindow(12, 30*minute),
		weir.SlidingWindow(11, 10*minute),
		weir.SlidingLog(10, 5*minute),
	)
	return []check{
		{"stacked/Rules", rules(long, short), listsRules},
		{"stacked/ShortFirst", rules(short, long), func(s *subject) { allOrNothing(s, 0, 1) }},
		{"stacked/LongFirst", rules(long, short), func(s *subject) { allOrNothing(s, 1, 0) }},
		{"stacked/Ties", rules(weir.SlidingLog(3, time.Hour), weir.FixedWindow(3, time.Hour), weir.FixedWindow(3, time.Hour)), ties},
		{"stacked/EveryAlgorithm", mix, everyAlgorithm},
		{"stacked/RetryAfter", mix, retryAfter},
		{"stacked/ConcurrentTakes", mix, concurrentStack},
	}
}

func listsRules(s *subject) {
	s.expectRules()
	clear(s.backend.Rules()) // the caller's own copy
	s.expectRules()
}

// Neither rule is charged for a call that the other refuses.
func allOrNothing(s *subject, short, long uint8) {
	for i := range time.Duration(2) {
		s.at(i * minute)
		s.take(2, passes(0, minute).by(short))
		for range 5 {
			s.take(1, limited(0, minute, minute).by(short))
		}
	}
	s.take(2, limited(1, 59*minute, 59*minute).by(long)) // both refuse: the longer wait
	s.at(2 * minute)
	s.take(3, impossible(2, 0).by(short))
	s.take(2, limited(1, 58*minute, 58*minute).by(long))
	s.take(1, passes(0, 58*minute).by(long))
}

func ties(s *subject) {
	s.take(3, passes(0, time.Hour))
	s.take(1, limited(0, time.Hour, time.Hour))
	s.take(4, impossible(0, time.Hour))
}

// Take, Settle, Block and Reset reach every rule.
func everyAlgorithm(s *subject) {
	const leaky, fixed, sliding, log = 1, 2, 3, 4
	taken := s.take(10, passes(0, 5*minute).by(log))
	s.settle(taken, -10)
	taken = s.take(8, passes(2, 5*minute).by(log))
	s.settle(taken, 2)
	s.take(1, limited(0, 5*minute, 5*minute).by(log))
	s.take(2, limited(1, 11*minute, 20*minute).by(sliding))
	s.take(3, limited(2, 30*minute, 30*minute).by(fixed))
	s.at(29 * minute)
	s.take(2, passes(0, minute).by(fixed))

	s.at(time.Hour)
	s.settle(s.take(10, passes(0, 5*minute).by(log)), 100)
	s.take(10, limited(0, 66*minute, 72*minute).by(leaky)) // it was charged twice its 13
	s.block(time.Hour)
	if d := s.try(1); d.Reason != weir.ReasonBlocked || d.RetryAfter != time.Hour {
		s.fail("got %+v; want a block of an hour", d)
	}
	s.reset()
	s.take(10, passes(0, 5*minute).by(log))
}
