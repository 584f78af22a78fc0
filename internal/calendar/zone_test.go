package calendar

import (
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func loadAfresh(t *testing.T, name string) *time.Location {
	zone, err := time.LoadLocation(name)
	require.NoError(t, err)
	return zone
}

// Each zone is asked about twice, after others that have its name.
func TestCachedNameStandsOnlyForTheZoneThatEarnedIt(t *testing.T) {
	const name = "America/New_York"
	genuine, impostor := loadAfresh(t, name), zoneFrom(t, database(t), "Europe/Paris", name)
	for range 2 {
		for _, c := range []struct {
			zone *time.Location
			want string
		}{
			{genuine, name},
			{impostor, name + customSuffix},
			{time.FixedZone(name, 3600), "UTC+01:00"},
			{loadAfresh(t, name), name},
		} {
			require.Equal(t, c.want, Name(c.zone))
			require.Equal(t, c.want, Name(c.zone))
		}
	}
}

// Comparing two zones allocates.
func TestZoneIsComparedOnlyOnce(t *testing.T) {
	zone := zoneFrom(t, database(t), "Asia/Tokyo", "Asia/Tokyo")
	require.Equal(t, "Asia/Tokyo", Name(zone))
	cached, _ := loaded.same.Load("Asia/Tokyo")
	require.Same(t, zone, cached)
	require.Zero(t, testing.AllocsPerRun(10, func() { Name(zone) }))
}

func TestCachesHoldOneZoneForEachNameInTheDatabase(t *testing.T) {
	size := func() int {
		n := len(loaded.zones)
		for range loaded.same.Range {
			n++
		}
		return n
	}
	Name(loadAfresh(t, "Europe/Paris"))
	before := size()
	for i := 1; i < 200; i++ {
		require.Equal(t, "Europe/Paris", Name(loadAfresh(t, "Europe/Paris")))
		offset := formatOffset(i)
		require.Equal(t, offset, Name(time.FixedZone(offset, i)))
		require.Equal(t, offset, Name(time.FixedZone("Nowhere"+strconv.Itoa(i), i)))
	}
	require.Equal(t, before, size())
}
