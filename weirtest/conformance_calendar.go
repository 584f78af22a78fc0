package weirtest

import (
	"testing"
	"time"

	"github.com/weir/weir"
)

const day = 24 * time.Hour

// calendarChecks are about where a calendar rule's windows begin and end.
func calendarChecks(t *testing.T) []check {
	t.Helper()
	zone := func(name string) *time.Location {
		z, err := time.LoadLocation(name)
		if err != nil {
			t.Fatalf("%v; import time/tzdata if the system has no zone database", err)
		}
		return z
	}
	paris, havana := zone("Europe/Paris"), zone("America/Havana")
	daily := weir.Calendar(10, weir.Day, nil).Named("main")
	checks := []check{
		edges("Day", weir.Day, nil, "2026-12-31T00:00:00Z", day, day),
		edges("Offset", weir.Day, time.FixedZone("", 20_700), "2026-02-01T00:00:00+05:45", day, day),
		edges("ShortDay", weir.Day, paris, "2026-03-28T00:00:00+01:00", day, 23*time.Hour, day),
		edges("LongDay", weir.Day, paris, "2026-10-24T00:00:00+02:00", day, 25*time.Hour, day),
		edges("NoMidnight", weir.Day, havana, "2026-03-07T00:00:00-05:00", day, 23*time.Hour, day),
		edges("TwoMidnights", weir.Day, havana, "2026-10-31T00:00:00-04:00", day, 25*time.Hour, day),
		edges("Week", weir.Week, paris, "2026-03-16T00:00:00+01:00", 7*day, 7*day-time.Hour, 7*day),
		edges("Month", weir.Month, paris, "2026-02-01T00:00:00+01:00", 28*day, 31*day-time.Hour, 30*day),
		edges("LeapYear", weir.Month, nil, "2027-12-01T00:00:00Z", 31*day, 31*day, 29*day),
		{"calendar/SettleLate", rules(daily), calendarSettleLate},
		{"calendar/ClockStepsBack", rules(daily), calendarClockStepsBack},
		{"calendar/Stacked", rules(weir.Calendar(4, weir.Day, nil), weir.Calendar(6, weir.Month, nil), weir.TokenBucket(1, day, 8)), calendarStacked},
		{"calendar/NewZone", rules(daily), func(s *subject) {
			s.take(4, passes(6, day))
			s.setRules(weir.Calendar(10, weir.Day, paris).Named("main"))
			s.take(1, passes(5, 23*time.Hour))
		}},
		{"calendar/FromFixed", rules(weir.FixedWindow(10, day).Named("main")), func(s *subject) {
			s.take(9, passes(1, day))
			s.setRules(daily)
			s.take(0, passes(1, day))
		}},
		{"calendar/RuleAddedInFront", rules(weir.Calendar(1000, weir.Month, nil)), func(s *subject) {
			s.take(1000, passes(0, 31*day))
			s.setRules(weir.TokenBucket(600, minute, 600), weir.Calendar(1200, weir.Month, nil))
			s.take(0, passes(200, 31*day).by(1))
		}},
		{"calendar/LoweredAndRaised", rules(weir.Calendar(1_000_000, weir.Month, nil)), func(s *subject) { loweredAndRaised(s, 31*day) }},
	}
	// The common checks expect the first window to end after ten minutes. The two that
	// are left out expect the same an hour later.
	late := weir.Calendar(10, weir.Day, time.FixedZone("", -600)).Named("main")
	common := commonChecks(profile{late, 10 * minute, 10 * minute, 10 * minute})
	return append(checks, without(common, "ClockStepsBack", "BlockEnds")...)
}

// edges returns a check of consecutive windows of those lengths. The first begins at
// first, which is in the form of RFC 3339.
func edges(name string, unit weir.CalendarUnit, zone *time.Location, first string, lengths ...time.Duration) check {
	return check{"calendar/" + name, rules(weir.Calendar(10, unit, zone)), func(s *subject) {
		start, err := time.Parse(time.RFC3339, first)
		s.must("time.Parse", err)
		for _, length := range lengths {
			s.clock.Set(start)
			s.take(0, passes(10, 0))
			s.take(4, passes(6, length))
			s.clock.Advance(90 * minute) // past a second midnight, if there is one
			s.take(7, limited(6, length-90*minute, length-90*minute))
			start = start.Add(length)
			s.clock.Set(start.Add(-tick))
			s.take(6, passes(0, tick))
			s.take(1, limited(0, tick, tick))
		}
	}}
}

func calendarSettleLate(s *subject) {
	old := s.take(6, passes(4, day))
	s.at(day - tick)
	s.settle(old, -1)
	s.take(0, passes(5, tick))
	s.settle(old, 15)
	s.at(day) // the debt has ended
	s.take(3, passes(7, day))
	s.settle(old, -3) // its day has passed
	s.take(0, passes(7, day))
	s.settle(old, 2)
	s.take(0, passes(5, day))
}

func calendarClockStepsBack(s *subject) {
	s.at(day + time.Hour)
	s.take(10, passes(0, 23*time.Hour))
	for _, at := range []time.Duration{day, day - tick, 0} {
		s.at(at)
		if d, err := s.backend.TakeContext(s.t.Context(), s.key, 1); err != nil || d.Allowed {
			s.fail("a key spent on the second day got %+v, %v; want a denial", d, err)
		}
	}
	s.at(day + time.Hour)
	s.take(1, limited(0, 23*time.Hour, 23*time.Hour))
}

// The end of a day resets no other rule.
func calendarStacked(s *subject) {
	const month, bucket = 1, 2
	s.take(4, passes(0, day))
	s.at(day)
	s.take(3, limited(2, 30*day, 30*day).by(month))
	taken := s.take(2, passes(0, 30*day).by(month))
	s.at(31*day - tick)
	s.settle(taken, 7)
	s.at(31 * day)
	s.take(2, limited(1, day-tick, 7*day-tick).by(bucket))
}
