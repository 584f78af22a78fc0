package weirtest

import (
	"time"

	"github.com/weir/weir"
)

// algorithmChecks are the timelines that tell one algorithm from another.
func algorithmChecks() []check {
	return []check{
		{"token/Timeline", rules(weir.TokenBucket(2, 4*minute, 5)), bucketTimeline},
		{"token/UnevenRate", rules(weir.TokenBucket(7, time.Hour, 7)), unevenRate},
		{"token/SettleLate", rules(weir.TokenBucket(1, minute, 10)), bucketSettleLate},
		{"leaky/Timeline", rules(weir.LeakyBucket(2, 4*minute, 5)), bucketTimeline},
		{"leaky/UnevenRate", rules(weir.LeakyBucket(7, time.Hour, 7)), unevenRate},
		{"leaky/SettleLate", rules(weir.LeakyBucket(1, minute, 10)), bucketSettleLate},
		{"fixed/Timeline", rules(weir.FixedWindow(10, 10*minute)), fixedTimeline},
		{"fixed/Epoch", rules(weir.FixedWindow(1, 11*time.Hour)), fixedEpoch},
		{"fixed/LargeLimit", rules(weir.FixedWindow(1e12, 24*time.Hour)), fixedLargeLimit},
		{"fixed/SettleLate", rules(weir.FixedWindow(10, 10*minute)), fixedSettleLate},
		{"sliding/Timeline", rules(weir.SlidingWindow(10, 10*minute)), slidingTimeline},
		{"sliding/SettleLate", rules(weir.SlidingWindow(10, 10*minute)), slidingSettleLate},
		{"log/Timeline", rules(weir.SlidingLog(10, 10*minute)), logTimeline},
		{"log/SettleLate", rules(weir.SlidingLog(10, 10*minute)), logSettleLate},
	}
}

// The bucket holds 5 and gains one every two minutes. Starting one tick late
// needs all 16 digits of a time in microseconds.
func bucketTimeline(s *subject) {
	s.at(tick)
	s.take(2, passes(3, 4*minute))
	s.take(4, limited(3, 2*minute, 4*minute))
	s.take(3, passes(0, 10*minute))
	s.at(tick + 90*time.Second) // three quarters of a token are none
	s.take(1, limited(0, 30*time.Second, 510*time.Second))
	s.at(2 * minute)
	s.take(1, limited(0, tick, 8*minute+tick))
	s.at(tick + 5*minute) // the half token left over is kept
	s.take(2, passes(0, 9*minute))
	s.take(1, limited(0, minute, 9*minute))
	s.at(1000 * time.Hour) // idling saves up no more than the burst
	s.take(5, passes(0, 10*minute))
	s.take(1, limited(0, 2*minute, 10*minute))
}

// A seventh of an hour is not a whole number of nanoseconds, but seven units must
// take exactly an hour.
func unevenRate(s *subject) {
	for hour := range time.Duration(3) {
		s.at(hour * time.Hour)
		for range 6 {
			s.try(1)
		}
		s.take(1, passes(0, time.Hour))
		s.at((hour+1)*time.Hour - tick)
		s.take(7, limited(6, tick, tick))
	}
}

func bucketSettleLate(s *subject) {
	taken := s.take(8, passes(2, 8*minute))
	s.at(3 * minute)
	s.settle(taken, -2)
	s.take(0, passes(7, 3*minute))
	s.settle(taken, -6) // only three are still in use
	s.take(10, passes(0, 10*minute))
	s.at(time.Hour)
	s.settle(taken, 4) // charged now, not then
	s.take(0, passes(6, 4*minute))
}

func fixedTimeline(s *subject) {
	s.at(3 * minute) // the first call does not start the window
	s.take(4, passes(6, 7*minute))
	s.at(8 * minute)
	s.take(7, limited(6, 2*minute, 2*minute))
	s.take(6, passes(0, 2*minute))
	s.at(10*minute - tick)
	s.take(1, limited(0, tick, tick))
	s.at(10 * minute)
	s.take(0, passes(10, 0))
	s.take(10, passes(0, 10*minute))
	s.take(1, limited(0, 10*minute, 10*minute))
}

// The clock starts 490,896 hours after the Unix epoch: 10 past a multiple of 11.
func fixedEpoch(s *subject) {
	s.take(1, passes(0, time.Hour))
	s.at(time.Hour)
	s.take(1, passes(0, 11*time.Hour))
}

func fixedLargeLimit(s *subject) {
	s.take(1e12-1, passes(1, day))
	s.take(2, limited(1, day, day))
	s.take(1, passes(0, day))
}

func fixedSettleLate(s *subject) {
	old := s.take(6, passes(4, 10*minute))
	s.at(5 * minute)
	s.settle(old, -1)
	s.take(0, passes(5, 5*minute))
	s.settle(old, 15)
	s.at(10 * minute) // the debt has ended
	s.take(3, passes(7, 10*minute))
	s.settle(old, -3) // its window has passed
	s.take(0, passes(7, 10*minute))
	s.settle(old, 2)
	s.take(0, passes(5, 10*minute))
}

func slidingTimeline(s *subject) {
	s.at(3 * minute)
	s.take(10, passes(0, 17*minute))
	s.take(1, limited(0, 8*minute, 17*minute))
	s.at(10 * minute)
	s.take(1, limited(0, minute, 10*minute))
	s.at(11*minute - tick)
	s.take(1, limited(0, tick, 9*minute+tick))
	s.at(750 * time.Second) // the ten weigh 7.5, which is not rounded down
	s.take(3, limited(2, 30*time.Second, 450*time.Second))
	s.take(2, passes(0, 1050*time.Second))
	s.take(9, limited(0, 750*time.Second, 1050*time.Second)) // until the two weigh one
	s.at(25 * minute)
	s.take(9, passes(0, 15*minute))
	s.at(40 * minute) // two windows on, nothing is left
	s.take(10, passes(0, 20*minute))
}

func slidingSettleLate(s *subject) {
	old := s.take(10, passes(0, 20*minute))
	s.settle(old, 4)
	s.at(15 * minute) // the debt weighs too, so the fourteen weigh seven
	fresh := s.take(2, passes(1, 15*minute))
	s.settle(old, -2) // comes off the previous window
	s.take(0, passes(2, 15*minute))
	s.settle(fresh, -5) // only two were charged to this window
	s.take(0, passes(4, 5*minute))
	s.settle(old, 1) // charged now, not then
	s.take(0, passes(3, 15*minute))
	s.at(20 * minute)
	s.settle(old, -5) // its window weighs no more
	s.take(0, passes(9, 10*minute))
}

func logTimeline(s *subject) {
	s.at(tick)
	s.take(2, passes(8, 10*minute))
	s.take(2, passes(6, 10*minute)) // calls of one instant all count
	s.at(3 * minute)
	s.take(3, passes(3, 10*minute))
	s.at(7 * minute)
	s.take(3, passes(0, 10*minute))
	s.take(4, limited(0, 3*minute+tick, 10*minute))
	s.take(5, limited(0, 6*minute, 10*minute))
	s.take(8, limited(0, 10*minute, 10*minute))
	s.at(10 * minute)
	s.take(1, limited(0, tick, 7*minute))
	s.at(10*minute + tick) // a call exactly one period old no longer counts
	s.take(4, passes(0, 10*minute))
}

func logSettleLate(s *subject) {
	first := s.take(4, passes(6, 10*minute))
	s.at(2 * minute)
	second := s.take(3, passes(3, 10*minute))
	s.at(4 * minute)
	s.take(3, passes(0, 10*minute))
	s.settle(second, -5) // that entry holds only three
	s.take(7, limited(3, 6*minute, 10*minute))
	s.take(8, limited(3, 10*minute, 10*minute))
	s.at(10 * minute)
	s.settle(first, -4) // its entry has expired
	s.take(0, passes(7, 4*minute))
	s.settle(first, 2)
	s.take(0, passes(5, 10*minute))
}
