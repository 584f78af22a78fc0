package apitest

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

// overdrawnUnderAPlan is the one usage that differs, in its fourth number. That release
// weighed an overdrawn sliding window as the caller's limit once it was over. A snapshot does
// not hold a plan's limit, so all 8,500 units weigh: for 2,993 s and 1,493 s of the hour.
var overdrawnUnderAPlan = []string{"[6824 7662 0 7067 8500 8500]", "[4741 6621 0 3526 8500 8500]"}

// Release df038b7 wrote these snapshots, and reported this usage from them; see write.go
// beside them. It read a bare 1000/day as a bucket, which is now a calendar rule.
func TestSnapshotsOfTheLastReleaseGiveTheSameUsage(t *testing.T) {
	const dir = "testdata/df038b7/"
	var fixtures []struct {
		Name, Rules, Plan string
		Readings          []struct {
			At            time.Time
			Used, Blocked map[string]string
		}
	}
	text, err := os.ReadFile(dir + "usage.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &fixtures))
	require.NotEmpty(t, fixtures)
	require.Equal(t, weir.AlgorithmCalendar, configOf(t, nil, "1000/day").Rules[0].Algorithm)

	for _, f := range fixtures {
		t.Run(f.Name, func(t *testing.T) {
			data, err := os.ReadFile(dir + f.Name + ".snapshot")
			require.NoError(t, err)
			require.NotEmpty(t, f.Readings)
			for i, want := range f.Readings {
				if f.Name == "plan-in-debt" {
					want.Used["in debt earlier"] = overdrawnUnderAPlan[i]
				}
				l := restored(t, configOf(t, weirtest.NewClock(want.At), strings.Split(f.Rules, ", ")...), data)
				if f.Plan != "" {
					l = planOf(t, l, configOf(t, nil, strings.Split(f.Plan, ", ")...).Rules...)
				}
				used, blocked := map[string]string{}, map[string]string{}
				for key := range want.Used {
					used[key] = fmt.Sprint(inUse(l, key))
					if d := l.Peek(key, 0); d.Reason == weir.ReasonBlocked {
						blocked[key] = d.RetryAfter.String()
					}
				}
				assert.Equal(t, want.Used, used, want.At)
				assert.Equal(t, want.Blocked, blocked, want.At)
			}
		})
	}
}
