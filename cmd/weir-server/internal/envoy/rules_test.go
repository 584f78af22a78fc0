package envoy_test

import (
	"strings"
	"testing"
	"time"
	_ "time/tzdata"
)

const (
	second, minute, hour = time.Second, time.Minute, time.Hour
	day                  = 24 * hour
	toMidnight           = 12*hour - 10*second
)

func TestAUnitIsAWindowSinceTheEpoch(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		for _, c := range []struct {
			fields, shown string
			reset         time.Duration
		}{
			{"unit: minute, name: api", "api 2/MINUTE", 50 * second},
			{"unit: Hour", "2/HOUR", hour - 10*second},
			{"unit: DAY", "2/DAY", toMidnight},
			{"unit: week", "2/WEEK", day + toMidnight},
			{"unit: month", "2/MONTH", 19*day + toMidnight},
			{"unit: year", "2/YEAR", 339*day + toMidnight},
			{"unit: second, unit_multiplier: 45", "2/SECOND*45", 35 * second},
			{"unit: minute, unit_multiplier: 120", "2/HOUR*2", 2*hour - 10*second},
		} {
			r := newRig(t, r.store).open("{key: k, rate_limit: {requests_per_unit: 2, " + c.fields + "}}")
			for _, descriptor := range []string{"k=a cost=0", "k=a cost=2", "k=a"} {
				r.expectLimit(c.shown, c.reset, descriptor)
			}
			r.clock.Advance(c.reset - time.Millisecond)
			r.expectLimit(c.shown, second, "k=a")
			r.expect("over", "k=a")
			r.clock.Advance(time.Millisecond)
			r.expect("1", "k=a")
		}
	})
}

func TestAStatusDescribesEachAlgorithm(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		// Each rule holds 4. The times are after one call, for a fifth, and for a late cost of 6 on another key.
		for _, c := range []struct {
			rule, shown       string
			one, denied, debt time.Duration
		}{
			{"api=2/min burst 4", "api 2/MINUTE", 30 * second, 30 * second, 3 * minute},
			{"4/10m leaky", "4/MINUTE*10", 150 * second, 150 * second, 15 * minute},
			{"4/min fixed", "4/MINUTE", 50 * second, 50 * second, 50 * second},
			{"4/min sliding", "4/MINUTE", 110 * second, 65 * second, 110 * second},
			{"4/min log", "4/MINUTE", minute, minute, minute},
			{"4/day", "4/DAY", toMidnight, toMidnight, toMidnight},
			{"4/week", "4/WEEK", 5*day + toMidnight, 5*day + toMidnight, 5*day + toMidnight},
			{"4/month Europe/Paris", "4/MONTH", 19*day + toMidnight - hour, 19*day + toMidnight - hour, 19*day + toMidnight - hour},
			{"4/90.5s log", "1/SECOND", 91 * second, 91 * second, 91 * second},
		} {
			t.Log(c.rule)
			key := strings.NewReplacer("/", "", " ", "", "=", "").Replace(c.rule)
			r.open("{key: " + key + ", rule: " + c.rule + "}")
			r.expectLimit(c.shown, c.one, key+"=a")
			r.expect("0", key+"=a cost=3")
			r.expectLimit(c.shown, c.denied, key+"=a")
			r.expectLimit(c.shown, c.debt, key+"=b cost=6")
		}
	})
}

func TestABucketInDebtSaysWhenACostOfZeroWillPass(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open("{key: k, rule: 10/10m}")
		r.expect("over", "k=a cost=13")
		r.expectLimit("10/MINUTE*10", 3*minute, "k=a cost=0")
		r.clock.Advance(3 * minute)
		r.expect("0", "k=a cost=0")
	})
}

func TestNumbersTooLargeForAStatusAreCut(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open("{key: k, rule: 9000000000/day}", "{key: free, rule: unlimited/month}")
		r.expect("4294967295 unlimited", "k=a", "free=a")
		r.expectLimit("4294967295/DAY", toMidnight, "k=a")
		r.expect("8", "k=a cost=8999999990")
	})
}

func TestTheLongestKeysAndZoneMakeAValidName(t *testing.T) {
	load(t, "{key: "+strings.Repeat("k", 100)+", rule: 5/month America/Argentina/ComodRivadavia}")
}
