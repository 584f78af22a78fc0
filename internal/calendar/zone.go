package calendar

import (
	"fmt"
	"math"
	"reflect"
	"strings"
	"sync"
	"time"
)

// customSuffix marks the name of a zone that Load cannot give back.
const customSuffix = " (custom)"

// loaded holds the zones read so far, since time.LoadLocation reads a file on
// every call. The zone database bounds its size.
var loaded struct {
	sync.RWMutex
	zones map[string]*time.Location
	// same has, by name, the last zone that Name has found to be the loaded one's equal.
	same sync.Map
}

// Load returns the zone with the given name: an IANA name, "" or "UTC", "Local",
// or a fixed offset east of UTC such as "UTC+01:00" or "UTC-00:44:30".
func Load(name string) (*time.Location, error) {
	switch name {
	case "", "UTC":
		return time.UTC, nil
	case "Local":
		return time.Local, nil
	}
	loaded.RLock()
	zone := loaded.zones[name]
	loaded.RUnlock()
	if zone != nil {
		return zone, nil
	}
	if offset, ok := parseOffset(name); ok {
		return time.FixedZone(name, offset), nil
	}
	if base, ok := strings.CutSuffix(name, customSuffix); ok {
		return nil, fmt.Errorf("zone %.60q is not one that its name loads; use time.LoadLocation, with time/tzdata if need be, or a time.FixedZone within a day of UTC", base)
	}
	if isZoneName(name) {
		if zone, err := time.LoadLocation(name); err == nil {
			loaded.Lock()
			defer loaded.Unlock()
			if loaded.zones == nil {
				loaded.zones = map[string]*time.Location{}
			}
			loaded.zones[name] = zone
			return zone, nil
		}
	}
	return nil, fmt.Errorf("zone %.60q is unknown; use an IANA name in its own letter case, as in Europe/Paris, or an offset, as in UTC+01:00, and import time/tzdata if the system has no zone database", name)
}

// isZoneName refuses the other spellings that a path has, such as "Europe//Paris",
// and any name that rule text could not hold.
func isZoneName(name string) bool {
	const letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	for part := range strings.SplitSeq(name, "/") {
		if strings.IndexAny(part, letters) != 0 || strings.Trim(part, letters+"0123456789_+-") != "" {
			return false
		}
	}
	return true
}

// Name returns the name from which Load gives back zone, or one with the same
// offsets. It is "" for UTC and for nil. If there is no such name, it returns
// one that Load refuses.
func Name(zone *time.Location) string {
	switch zone {
	case nil, time.UTC:
		return ""
	case time.Local:
		return "Local"
	}
	name := zone.String()
	if same, _ := loaded.same.Load(name); same == zone {
		return name
	}
	// Two zones that were read from one file are usually equal throughout, which is quick to see.
	known, err := Load(name)
	if err == nil && known != time.Local && known != time.UTC && (reflect.DeepEqual(zone, known) || sameOffsets(zone, known)) {
		if isZoneName(name) {
			loaded.same.Store(name, zone)
		}
		return name
	}
	if offset, until := offsetAt(zone, 0); until == math.MaxInt64 && max(offset, -offset) < secondsPerDay {
		return formatOffset(int(offset))
	}
	return name + customSuffix
}

// sameOffsets reports whether two zones' clocks agree from 1970 to 2200.
func sameOffsets(a, b *time.Location) bool {
	const year2200 = 7_258_118_400
	for at := int64(0); a != b && at < year2200; {
		offsetA, untilA := offsetAt(a, at)
		offsetB, untilB := offsetAt(b, at)
		if offsetA != offsetB {
			return false
		}
		at = min(untilA, untilB)
	}
	return true
}

// formatOffset names the zone that is always so many seconds east of UTC.
func formatOffset(seconds int) string {
	if seconds == 0 {
		return ""
	}
	prefix := "UTC+"
	if seconds < 0 {
		prefix, seconds = "UTC-", -seconds
	}
	return prefix + strings.TrimSuffix(time.Unix(int64(seconds), 0).UTC().Format(time.TimeOnly), ":00")
}

// parseOffset reads what formatOffset writes, and "UTC+00:00".
func parseOffset(name string) (seconds int, ok bool) {
	for _, layout := range []string{"15:04", time.TimeOnly} {
		for prefix, sign := range map[string]int{"UTC+": 1, "UTC-": -1} {
			if t, err := time.Parse(prefix+layout, name); err == nil && len(name) == len(prefix+layout) {
				return sign * (t.Hour()*3600 + t.Minute()*60 + t.Second()), true
			}
		}
	}
	return 0, false
}
