package envoy

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir"
)

// This file translates between Envoy's units and weir's rules. None of it has any state.

const day = 24 * time.Hour

type unit struct {
	code   rls.RateLimitResponse_RateLimit_Unit
	length time.Duration
}

// units has the longest first. As in envoyproxy/ratelimit, a month is 30 days and a year 365.
var units = []unit{
	{rls.RateLimitResponse_RateLimit_YEAR, 365 * day},
	{rls.RateLimitResponse_RateLimit_MONTH, 30 * day},
	{rls.RateLimitResponse_RateLimit_WEEK, 7 * day},
	{rls.RateLimitResponse_RateLimit_DAY, day},
	{rls.RateLimitResponse_RateLimit_HOUR, time.Hour},
	{rls.RateLimitResponse_RateLimit_MINUTE, time.Minute},
	{rls.RateLimitResponse_RateLimit_SECOND, time.Second},
}

// unitLength returns that of the unit with a name in capitals, or 0.
func unitLength(name string) time.Duration {
	if i := slices.IndexFunc(units, func(u unit) bool { return u.code.String() == name }); i >= 0 {
		return units[i].length
	}
	return 0
}

// fixedWindow returns the rule of so many requests in a multiple of a unit.
func fixedWindow(requests uint32, unit time.Duration, multiplier uint32) (weir.Rule, error) {
	if most := 5 * units[0].length / unit; multiplier == 0 || int64(multiplier) > int64(most) {
		return weir.Rule{}, fmt.Errorf("unit_multiplier is %d; use 1 to %d with this unit", multiplier, int64(most))
	}
	return weir.FixedWindow(int64(requests), unit*time.Duration(multiplier)), nil
}

func isBucket(r weir.Rule) bool {
	return r.Algorithm == weir.AlgorithmTokenBucket || r.Algorithm == weir.AlgorithmLeakyBucket
}

// withRoomForDebt returns r with twice its capacity. A limit of 0 gets one unit, so that it too can be in debt.
func withRoomForDebt(r weir.Rule) weir.Rule {
	if capacity := max(2*r.Capacity(), 1); isBucket(r) {
		r.Limit, r.Burst = max(r.Limit, 1), capacity
	} else {
		r.Limit = capacity
	}
	return r
}

func checkRule(r weir.Rule) error {
	if err := r.Validate(); err != nil {
		return err
	}
	if err := withRoomForDebt(r).Validate(); err != nil {
		return fmt.Errorf("%q leaves no room for debt: %w", r, err)
	}
	return nil
}

// shapeOf describes what rules must have in common to share their counts.
func shapeOf(r weir.Rule) string {
	if isBucket(r) {
		return r.Algorithm.String()
	}
	return strings.TrimSpace(r.Algorithm.String() + " " + strconv.FormatFloat(r.Period.Seconds(), 'f', -1, 64) + "s " + r.Zone)
}

// counterName returns the name of the policy's limit that has the counts of the descriptors with
// these keys, under rules of r's shape. It has none of their values, so a count stays when another
// node comes to match. Two lists of keys may get one name, since a count's own key has them in full.
// Users have stored these names.
func counterName(domain string, keys []string, r weir.Rule) string {
	const most = 48 // so that with the longest zone it is within the 100 bytes of a limit's name
	path := strings.Map(func(c rune) rune {
		if 'a' <= c && c <= 'z' || '0' <= c && c <= '9' || c == '-' || c == '.' {
			return c
		}
		return '_'
	}, strings.ToLower(domain+"."+strings.Join(keys, ".")))
	return path[:min(len(path), most)] + " " + shapeOf(r)
}

// describe returns r as a status gives it. A period of no whole seconds is shown as the rate in one.
func describe(r weir.Rule) *rls.RateLimitResponse_RateLimit {
	shown := &rls.RateLimitResponse_RateLimit{Name: r.Name, RequestsPerUnit: clamp(r.Limit), Unit: rls.RateLimitResponse_RateLimit_SECOND}
	i := slices.IndexFunc(units, func(u unit) bool { return r.Period%u.length == 0 })
	if i < 0 {
		shown.RequestsPerUnit = uint32(min(math.Ceil(float64(r.Limit)/r.Period.Seconds()), math.MaxUint32))
		return shown
	}
	if shown.Unit = units[i].code; r.Period != units[i].length {
		shown.UnitMultiplier = wrapperspb.UInt32(uint32(r.Period / units[i].length))
	}
	return shown
}

func clamp(n int64) uint32 { return uint32(min(max(n, 0), math.MaxUint32)) }

// secondsToReset returns a status's duration_until_reset, rounded up. That is the time to a fixed window's
// end, whether it has been used or not. Under other rules it is the wait of a denial, or else until nothing is in use.
func secondsToReset(r weir.Rule, d *weir.Decision) int64 {
	wait := d.ResetAfter
	if r.Algorithm == weir.AlgorithmFixedWindow {
		wait = r.Period - time.Duration(d.UnixNano)%r.Period
	} else if d.RetryAfter < weir.Never {
		wait = cmp.Or(d.RetryAfter, wait)
	}
	return int64((min(wait, weir.Never) + time.Second - 1) / time.Second)
}
