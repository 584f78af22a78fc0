package calendar

import (
	"archive/zip"
	"io/fs"
	"math"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// database opens the zone database of the Go installation.
func database(t *testing.T) *zip.ReadCloser {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		t.Skip("the go command is needed to find the zone database: ", err)
	}
	db, err := zip.OpenReader(filepath.Join(strings.TrimSpace(string(root)), "lib", "time", "zoneinfo.zip"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

// zoneFrom reads a zone from db, and gives it a name.
func zoneFrom(t *testing.T, db fs.FS, file, name string) *time.Location {
	data, err := fs.ReadFile(db, file)
	require.NoError(t, err)
	zone, err := time.LoadLocationFromTZData(name, data)
	require.NoError(t, err)
	return zone
}

// checkYears compares Window with a search that only reads the zone's clocks: it
// steps forward until they show a date later than any before, and then bisects.
func checkYears(t *testing.T, zone *time.Location, year, years int, step int64) {
	date := func(at int64) int64 {
		_, offset := time.Unix(at, 0).In(zone).Zone()
		return time.Unix(at+int64(offset), 0).Truncate(Day).Unix()
	}
	unit := func(period time.Duration, date int64) int {
		switch d := time.Unix(date, 0).UTC(); period {
		case Week:
			_, week := d.ISOWeek()
			return week
		case Month:
			return int(d.Month())
		default:
			return d.YearDay()
		}
	}
	from := time.Date(year-1, 11, 25, 12, 0, 0, 0, time.UTC).Unix()
	to := time.Date(year+years, 2, 5, 0, 0, 0, 0, time.UTC).Unix()
	latest, starts, checked := date(from), map[time.Duration]int64{}, 0
	for at := from; at < to; at += step {
		if date(at) <= latest {
			continue
		}
		before, edge := at-step, at
		for edge-before > 1 {
			if middle := before + (edge-before)/2; date(middle) > latest {
				edge = middle
			} else {
				before = middle
			}
		}
		for _, period := range []time.Duration{Day, Week, Month} {
			if unit(period, latest) == unit(period, date(edge)) {
				continue
			}
			end := edge * 1e9
			if start, ok := starts[period]; ok {
				for _, now := range []int64{start, start + int64(30*time.Minute), end - 1} {
					if gotStart, gotEnd := Window(period, zone, now); gotStart != start || gotEnd != end {
						t.Fatalf("%v, %v at %v: got [%d, %d), want [%d, %d)", zone, period, time.Unix(0, now).In(zone), gotStart, gotEnd, start, end)
					}
				}
				checked++
			}
			starts[period] = end
		}
		latest = date(edge)
	}
	require.Greater(t, checked, years*(365+52+12))
}

func TestEveryZone(t *testing.T) {
	db := database(t)
	require.Greater(t, len(db.File), 400)
	for i, file := range db.File {
		if testing.Short() && i%20 != 0 {
			continue
		}
		zone := zoneFrom(t, db, file.Name, file.Name)
		checkYears(t, zone, 2027, 2, 3600)
		known, err := Load(file.Name)
		require.NoError(t, err)
		if file.Name != "UTC" {
			assert.Equal(t, file.Name, Name(known))
		}
	}
}

func TestFrom1950To2200(t *testing.T) {
	db := database(t)
	for _, name := range []string{"Europe/Paris", "America/Santiago", "Pacific/Apia"} {
		checkYears(t, zoneFrom(t, db, name, name), 1950, 251, 3600)
	}
	// St John's showed the new date for one minute before its clocks went back.
	checkYears(t, zoneFrom(t, db, "America/St_Johns", "St John's"), 2010, 1, 60)
}

func TestOddDays(t *testing.T) {
	nanos := func(text string) int64 {
		at, err := time.Parse("2006-01-02 15:04 -0700", text)
		require.NoError(t, err)
		return at.UnixNano()
	}
	for _, c := range []struct{ zone, now, start, end string }{
		{"Pacific/Apia", "2011-12-29 23:59 -1000", "2011-12-29 00:00 -1000", "2011-12-31 00:00 +1400"},
		{"Pacific/Apia", "2011-12-31 00:00 +1400", "2011-12-31 00:00 +1400", "2012-01-01 00:00 +1400"},
		{"America/Sao_Paulo", "2017-10-15 12:00 -0200", "2017-10-15 01:00 -0200", "2017-10-16 00:00 -0200"},
		{"America/Sao_Paulo", "2017-02-18 23:30 -0300", "2017-02-18 00:00 -0200", "2017-02-19 00:00 -0300"},
		{"America/Havana", "2023-11-05 00:30 -0500", "2023-11-05 00:00 -0400", "2023-11-06 00:00 -0500"},
		{"America/St_Johns", "2010-11-06 23:30 -0230", "2010-11-06 00:00 -0230", "2010-11-07 00:00 -0230"},
		{"America/St_Johns", "2010-11-06 23:30 -0330", "2010-11-07 00:00 -0230", "2010-11-08 00:00 -0330"},
		{"UTC-00:44", "2040-12-31 23:59 -0044", "2040-12-31 00:00 -0044", "2041-01-01 00:00 -0044"},
	} {
		zone, err := Load(c.zone)
		require.NoError(t, err)
		start, end := Window(Day, zone, nanos(c.now))
		assert.Equal(t, [2]int64{nanos(c.start), nanos(c.end)}, [2]int64{start, end}, "%+v", c)
	}
}

func TestEdgesBeyondInt64(t *testing.T) {
	start, _ := Window(Month, time.UTC, math.MinInt64)
	_, end := Window(Month, time.UTC, math.MaxInt64-1)
	assert.Equal(t, [2]int64{math.MinInt64, math.MaxInt64}, [2]int64{start, end})
}

func TestUnknownZones(t *testing.T) {
	for _, name := range []string{"Mars/Olympus", "Europe", "Europe//Paris", "Europe/./Paris", "UTC+24:00", "UTC+1:00", "UTC+01:60"} {
		_, err := Load(name)
		assert.ErrorContains(t, err, "time/tzdata", name)
		assert.ErrorContains(t, err, name)
	}
}

func TestNameNeverStandsForAnotherZone(t *testing.T) {
	for want, zone := range map[string]*time.Location{
		"":             time.FixedZone("Europe/London", 0),
		"UTC+01:00":    time.FixedZone("CET", 3600),
		"UTC+05:30":    time.FixedZone("UTC", 19800),
		"UTC+02:00":    time.FixedZone("UTC+01:00", 7200),
		"UTC-03:00":    time.FixedZone("Local", -10800),
		"UTC-00:44:30": time.FixedZone("", -2670),
		"Local":        time.Local,
	} {
		require.Equal(t, want, Name(zone))
		again, err := Load(want)
		require.NoError(t, err)
		assert.True(t, sameOffsets(zone, again), want)
	}
	db := database(t)
	for _, zone := range []*time.Location{
		zoneFrom(t, db, "Europe/London", "Europe/Paris"), zoneFrom(t, db, "Europe/London", ""), time.FixedZone("far", secondsPerDay),
	} {
		_, err := Load(Name(zone))
		assert.ErrorContains(t, err, "is not one that its name loads")
	}
}
