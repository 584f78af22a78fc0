package traffic

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/simulate/replay"
)

func generate(t *testing.T, pattern string, rule weir.Rule) (events []replay.Event) {
	t.Helper()
	source, err := New(pattern, rule)
	require.NoError(t, err)
	for {
		event, err := source.Next()
		if err != nil {
			require.ErrorIs(t, err, io.EOF)
			return events
		}
		events = append(events, event)
	}
}

func TestPatternsFillTheRulesWindows(t *testing.T) {
	for pattern, want := range map[string][]int{
		"steady": {150, 150, 150, 150},
		"bursts": {160, 160, 80, 160},
		"edge":   {100, 100},
	} {
		for _, period := range []time.Duration{time.Minute, 7 * time.Hour, 7 * 24 * time.Hour} {
			rule := weir.FixedWindow(100, period)
			events := generate(t, pattern, rule)
			got := make([]int, len(want))
			for _, e := range events {
				got[e.UnixNano/int64(period)-events[0].UnixNano/int64(period)]++
			}
			assert.Equal(t, want, got, "%s, %v", pattern, rule)
			assert.Equal(t, events, generate(t, pattern, rule))
		}
	}
}

func TestAnyRuleGetsBoundedOrderedTrafficThatOverrunsIt(t *testing.T) {
	for _, text := range []string{
		"1/ns fixed", "10/ns", "1/366d log", "1/s burst 500", "1/366d burst 5", "100001/s sliding",
		"1000000000000000/1830d fixed", "10000000000/s burst 1", "10000000000/s burst 1500000000000000000",
		"1500000000000000000/1829d burst 1500000000000000001",
	} {
		rule, err := weir.ParseRule(text)
		require.NoError(t, err)
		for _, pattern := range Patterns() {
			source, err := New(pattern, rule)
			require.NoError(t, err)
			first, err := source.Next()
			require.NoError(t, err)
			last, calls := first, 1
			for e, err := source.Next(); err == nil; e, err = source.Next() {
				if e.UnixNano < last.UnixNano || e.Cost < 1 || e.Cost > rule.Capacity() {
					t.Fatalf("%s, %s: %+v after %+v", pattern, text, e, last)
				}
				last, calls = e, calls+1
			}
			assert.LessOrEqual(t, calls, 6*maxCalls, "%s, %s", pattern, text)
			assert.Less(t, time.Unix(0, last.UnixNano).Year(), 2200, "%s, %s", pattern, text)
			refill := float64(last.UnixNano-first.UnixNano) / float64(rule.Period) * float64(rule.Limit)
			assert.Greater(t, float64(calls)*float64(last.Cost), max(refill, float64(rule.Capacity())), "%s, %s", pattern, text)
		}
	}
}

func TestBadInput(t *testing.T) {
	_, err := New("spiky", weir.FixedWindow(1, time.Second))
	require.EqualError(t, err, `no traffic pattern is called "spiky"; use one of steady, bursts, edge`)
	_, err = New("steady", weir.Rule{})
	require.Error(t, err)
}

func TestPatternsFollowTheCalendar(t *testing.T) {
	zone := time.FixedZone("", 9*3600)
	for pattern, want := range map[string]map[time.Month]int{
		"steady": {1: 150, 2: 150, 3: 150, 4: 150},
		"edge":   {1: 100, 2: 100},
	} {
		got := map[time.Month]int{}
		for _, e := range generate(t, pattern, weir.Calendar(100, weir.Month, zone)) {
			got[time.Unix(0, e.UnixNano).In(zone).Month()]++
		}
		assert.Equal(t, want, got, pattern)
	}
}
