package refmodel

import (
	"sync"
	"time"
	_ "time/tzdata" // for systems with no zone database

	"github.com/weir/weir"
)

const day = 24 * time.Hour

// zones are those of the calendar rules in a trial. Havana skips one midnight a year and
// repeats another, Santiago changes its clocks at the end of a day, and Lord Howe by
// half an hour. None goes back to an earlier date, so the date tells the window.
var zones = sync.OnceValue(func() map[string]*time.Location {
	byName := map[string]*time.Location{}
	for _, name := range zoneNames {
		zone, err := time.LoadLocation(name)
		if err != nil {
			panic(err)
		}
		byName[name] = zone
	}
	return byName
})

var zoneNames = []string{"", "Europe/Paris", "America/Havana", "America/Santiago", "Australia/Lord_Howe", "Pacific/Kiritimati"}

// windowOf numbers the window that holds time t.
func windowOf(r weir.Rule, t int64) int64 {
	if r.Algorithm != weir.AlgorithmCalendar {
		return t / int64(r.Period)
	}
	year, month, date := time.Unix(0, t).In(zones()[r.Zone]).Date()
	days := time.Date(year, month, date, 0, 0, 0, 0, time.UTC).UnixNano() / int64(day)
	switch r.Period {
	case day:
		return days
	case 7 * day:
		return (days + 3) / 7 // day 0 was a Thursday
	}
	return int64(year)*12 + int64(month)
}

// toEdge returns the time from now until the next window begins.
func toEdge(r weir.Rule, now int64) time.Duration {
	return firstWhen(func(d int64) bool { return windowOf(r, now+d) > windowOf(r, now) })
}

// firstWhen returns the least positive wait from which on holds is true.
func firstWhen(holds func(wait int64) bool) time.Duration {
	early, late := int64(0), int64(1<<60)
	for late-early > 1 {
		if mid := (early + late) / 2; holds(mid) {
			late = mid
		} else {
			early = mid
		}
	}
	return time.Duration(late)
}

// windowStart returns the first instant of the window that holds now.
func windowStart(r weir.Rule, now int64) int64 {
	return now + 1 - int64(firstWhen(func(d int64) bool { return windowOf(r, now-d) < windowOf(r, now) }))
}
