package apitest

import (
	"encoding/json"
	"fmt"
	"math"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

func zoneNamed(name string) *time.Location {
	zone, err := time.LoadLocation(name)
	if err != nil {
		panic(err)
	}
	return zone
}

func TestCalendarRuleValues(t *testing.T) {
	const day = 24 * time.Hour
	rule := func(period time.Duration, zone string) weir.Rule {
		return weir.Rule{Algorithm: weir.AlgorithmCalendar, Limit: 5, Period: period, Zone: zone}
	}
	rules := []weir.Rule{
		weir.Calendar(5, weir.Day, nil), weir.Calendar(5, weir.Week, time.UTC),
		weir.Calendar(5, weir.Month, zoneNamed("CET")), weir.Calendar(5, weir.Month, time.FixedZone("CET", 3600)),
	}
	assert.Equal(t, []weir.Rule{rule(day, ""), rule(7*day, ""), rule(30*day, "CET"), rule(30*day, "UTC+01:00")}, rules)
	text, err := json.Marshal(rules)
	require.NoError(t, err)
	var again []weir.Rule
	require.NoError(t, json.Unmarshal(text, &again))
	assert.Equal(t, rules, again)

	assert.NoError(t, rule(day, "UTC").Validate())
	for want, r := range map[string]weir.Rule{
		"use Day, Week or Month":    weir.Calendar(5, 9, nil),
		"limit is -1":               weir.Calendar(-1, weir.Day, nil),
		"period is 1h0m0s":          rule(time.Hour, ""),
		"time/tzdata":               rule(day, "Mars/Olympus"),
		"only calendar rules have ": {Algorithm: weir.AlgorithmFixedWindow, Limit: 1, Period: day, Zone: "CET"},
	} {
		assert.ErrorContains(t, r.Validate(), want)
	}
}

func TestBareRuleOfADayOrMoreAdmitsItsLimitInEachPeriod(t *testing.T) {
	const day = 24 * time.Hour
	for _, c := range []struct {
		text   string
		period time.Duration
		want   int
	}{
		{"1000/day", day, 1000},
		{"1000/week", 7 * day, 1000},
		{"1000/30d", 30 * day, 1000},
		{"1000/day Asia/Tokyo", day, 1000},
		{"1000/day token", day, 1999},
	} {
		t.Run(c.text, func(t *testing.T) {
			rule, err := weir.ParseRule(c.text)
			require.NoError(t, err)
			clock := new(weirtest.Clock)
			l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}, Clock: clock, SweepInterval: -1})
			require.NoError(t, err)
			defer l.Close()
			// The count starts when the rule has just renewed.
			clock.Advance(l.Take("other", 1).ResetAfter)

			const visits = 2000
			passed := 0
			for range visits {
				for l.Allow("k") {
					passed++
				}
				clock.Advance(c.period / visits)
			}
			assert.Equal(t, c.want, passed)
			assert.True(t, l.Allow("k"), "the next period has begun")
		})
	}
}

func TestPerSecond(t *testing.T) {
	tenth := 0.1
	for rate, want := range map[float64][2]int64{
		0.5: {1, 2}, 0.1: {1, 10}, 1.0 / 3: {1, 3}, 2.5: {5, 2}, 7: {7, 1}, 1e10: {1e10, 1}, 100.0 / 60: {5, 3},
		tenth + 0.2: {3, 10}, 1234.567: {1234567, 1000}, 1.0 / 86400: {1, 86400}, 1.0 / (366 * 86400): {1, 366 * 86400},
	} {
		r := weir.PerSecond(rate, 2)
		assert.Equal(t, weir.TokenBucket(want[0], time.Duration(want[1])*time.Second, 2), r, "%v", rate)
		assert.NoError(t, r.Validate())
	}
	for rate := math.Pi / 9e7; rate < 1e10; rate *= 1.01 {
		r := weir.PerSecond(rate, 1)
		require.NoError(t, r.Validate())
		require.InEpsilon(t, rate, float64(r.Limit)/r.Period.Seconds(), 1e-8)
	}
	for _, rate := range []float64{math.NaN(), math.MaxFloat64 / 2, math.Inf(-1), -2.5, 1e-9, 2e10} {
		r := weir.PerSecond(rate, 1)
		assert.ErrorContains(t, r.Validate(), fmt.Sprintf(`"%v/s burst 1": rate is %v per second`, rate, rate))
		_, err := weir.ParseRule(r.String())
		assert.Error(t, err)
	}
}
