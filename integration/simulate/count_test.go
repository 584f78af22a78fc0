package simulate

import (
	"encoding/json"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Nothing in this file uses weir. Times are Unix milliseconds.

// period is that of every rule. At one second, the resolution of a combined
// log, the algorithms would all give the same answer.
const period = 2000

func parseCombined(t *testing.T, line string) (client string, at int64) {
	fields := strings.Fields(line)
	parsed, err := time.Parse("[02/Jan/2006:15:04:05 -0700]", fields[3]+" "+fields[4])
	require.NoError(t, err)
	return fields[0], parsed.UnixMilli()
}

func parseJSON(t *testing.T, line string) (client string, at int64) {
	var entry struct {
		Client string      `json:"remote_addr"`
		Time   json.Number `json:"msec"` // always with three decimals
	}
	require.NoError(t, json.Unmarshal([]byte(line), &entry))
	at, err := strconv.ParseInt(strings.Replace(entry.Time.String(), ".", "", 1), 10, 64)
	require.NoError(t, err)
	return entry.Client, at
}

// readLog returns each client's times in order.
func readLog(t *testing.T, path string, parse func(*testing.T, string) (string, int64)) map[string][]int64 {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	times := map[string][]int64{}
	for line := range strings.Lines(string(text)) {
		client, at := parse(t, line)
		times[client] = append(times[client], at)
	}
	for _, each := range times {
		slices.Sort(each)
	}
	return times
}

// A counter returns how many of one client's calls pass, at limit a period.
type counter func(times []int64, limit int64) (allowed int64)

func fixedWindow(times []int64, limit int64) (allowed int64) {
	calls := map[int64]int64{}
	for _, at := range times {
		calls[at/period]++
	}
	for _, n := range calls {
		allowed += min(n, limit)
	}
	return allowed
}

func slidingLog(times []int64, limit int64) int64 {
	var passed []int64
	for _, at := range times {
		if n := int64(len(passed)); n < limit || at-passed[n-limit] >= period {
			passed = append(passed, at)
		}
	}
	return int64(len(passed))
}

func tokenBucket(times []int64, limit int64) (allowed int64) {
	parts, last := limit*period, times[0] // a token is period parts
	for _, at := range times {
		parts, last = min(limit*period, parts+(at-last)*limit), at
		if parts >= period {
			parts -= period
			allowed++
		}
	}
	return allowed
}
