package fleet

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

// A limiter that is charged the same says what each rule still counts.
func TestTallyCountsAsALimiterDoes(t *testing.T) {
	const most = 1 << 20
	rules := []weir.Rule{
		weir.FixedWindow(most, time.Second), weir.FixedWindow(most, 7*time.Minute), weir.SlidingLog(most, time.Minute),
		weir.TokenBucket(3, time.Second, most), {Algorithm: weir.AlgorithmCalendar, Limit: most, Period: 24 * time.Hour, Zone: "UTC+05:30"},
	}
	for seed := range uint64(20) {
		random, clock := rand.New(rand.NewPCG(seed, 0)), new(weirtest.Clock)
		clock.Set(time.Date(2030, 1, 1, 18, 20, 0, 0, time.UTC)) // ten minutes before the zone's midnight
		exact, err := weir.New(weir.Config{Rules: rules, Clock: clock, SweepInterval: -1})
		require.NoError(t, err)
		longerLog, err := weir.New(weir.Config{Rules: []weir.Rule{weir.SlidingLog(most, time.Minute+time.Minute/spansPerLog)}, Clock: clock, SweepInterval: -1})
		require.NoError(t, err)
		var merged tally
		for range 2000 {
			clock.Advance(time.Duration(random.ExpFloat64() * float64(500*time.Millisecond)))
			n, now := 1+random.Int64N(3), clock.Now().UnixNano()
			exact.Take("k", n)
			longerLog.Take("k", n)
			merged.advance(rules, 1, now)
			merged.add(n, 1, now)

			require.LessOrEqual(t, len(merged.spans), 3*spansPerLog, "seed %d", seed)
			for i, d := range exact.Usage("k") {
				if got := merged.counted(i, now); rules[i].Algorithm == weir.AlgorithmSlidingLog {
					require.GreaterOrEqual(t, got, unitsInUse(&d), "seed %d", seed)
					require.LessOrEqual(t, got, unitsInUse(&longerLog.Usage("k")[0]), "seed %d", seed)
				} else {
					require.Equal(t, unitsInUse(&d), got, "seed %d: %v", seed, rules[i])
				}
			}
		}
	}
}
