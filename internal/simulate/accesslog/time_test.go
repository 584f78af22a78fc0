package accesslog

import (
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var spellings = map[string]int64{
	"1772618400": 0, "1772618400.123456789": 123456789, "1772618400,5": 5e8, "1772618400123": 123e6,
	"1772618400123.5": 1235e5, "1772618400123456": 123456e3, "1772618400123456789": 123456789,
	"1.7726184001234567e+09": 123456700, "1,772,618,400": 0, "1.772.618.400,5": 5e8,
	"2026-03-04T10:00:00.000000001Z": 1, "2026-03-04 15:30:00+05:30": 0, "2026-03-04T05:00:01-0500": 1e9,
	"2026/03/04 10:00": 0, "2026-03-04 12:00:00+02": 0, "2026-03-04 10:00:00 +0000 UTC": 0,
	"04/Mar/2026:11:00:00 +0100": 0, "Wed, 04 Mar 2026 10:00:00 GMT": 0, "March 4, 2026 10:00:00 AM": 0,
	"4.3.2026 10:00:00": 0, "3/14/2026 10:00:00 PM": 252 * 3600e9, "14/03/2026 10:00": 240 * 3600e9,
	"04/Mar/2026:10:00:00.100": 1e8, "04/Mar/2026 10:00:00": 0, "2026-03-04t10:00:00z": 0, "2026-03-04 10:00:60": 59e9,
	"2026-03-04 12:00 UTC+2": 0, "2026-03-04 15:30 GMT+5:30": 0, "4-mar-2026 10:00:00,25": 25e7, "3/14/2026 10:00\u202fPM": 252 * 3600e9,
}

func TestTimes(t *testing.T) {
	for text, want := range spellings {
		c := clock{zone: time.UTC}
		for range 2 { // the second from the cache
			got, err := c.parse(text)
			assert.NoError(t, err, text)
			assert.Equal(t, want, got-base, text)
		}
	}
	for text, want := range map[string]error{
		"": errTime, "-1": errTime, "2026-02-30T10:00:00Z": errTime, "2026-03-04": errTime, "2026-03-04T24:00:00Z": errTime,
		"2026-03-04 10:00:00 CST": errZone, "1969-12-31T23:59:59Z": errRange, "2200-01-01T00:00:00Z": errRange,
		"7258118400": errRange, "99999999999999999999": errRange, "1.77262E+12": errRounded,
	} {
		c := clock{zone: time.UTC}
		_, err := c.parse(text)
		assert.Equal(t, want, err, text)
	}
}

func TestLocalTimesAcrossClockChanges(t *testing.T) {
	zone, err := time.LoadLocation("America/New_York")
	require.NoError(t, err)
	c := clock{zone: zone}
	for at := time.Unix(0, base).In(zone); at.Year() == 2026; at = at.Add(17 * time.Minute) {
		got, err := c.parse(at.Format(time.DateTime))
		require.NoError(t, err)
		require.Equal(t, at.UnixNano(), got, at)
	}
	c = clock{zone: zone}
	_, err = c.parse("2026-11-01 01:30:00")
	assert.ErrorContains(t, err, "came twice")
}

// The cache changes no answer, and RFC 3339 means what package time says.
func FuzzTime(f *testing.F) {
	for text := range spellings {
		f.Add("2026-03-04T10:00:59Z", text)
	}
	f.Fuzz(func(t *testing.T, before, text string) {
		cached := clock{zone: time.UTC}
		_, _ = cached.parse(before)
		plain := cached
		if plain.text != "" {
			plain.text = "another"
		}
		got, err := cached.parse(text)
		want, wantErr := plain.parse(text)
		require.Equal(t, wantErr, err)
		require.True(t, err != nil || want == got)
		if std, stdErr := time.Parse(time.RFC3339, text); err == nil && stdErr == nil {
			require.Equal(t, std.UnixNano(), got)
		}
	})
}
