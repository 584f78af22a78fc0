package envoy_test

import (
	"slices"
	"strings"
	"testing"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/cmd/weir-server/internal/envoy"
)

func TestAReplacedLimitIsNotCharged(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open(
			"{key: user, rate_limit: {name: member, unit: hour, requests_per_unit: 3}}",
			"{key: app, rule: member=3/hour}",
			"{key: site, "+hourly(100)+"}",
			"{key: gold, rate_limit: {name: gold, unit: hour, requests_per_unit: 9, replaces: [{name: member}]}}",
			"{key: staff, rate_limit: {unlimited: true, replaces: [{name: gold}]}}",
			"{key: trial, shadow_mode: true, rate_limit: {unit: hour, requests_per_unit: 0, replaces: [{name: member}]}}",
		)
		r.expect("none 8 none none 99", "user=a", "gold=a", "user=b", "app=a", "site=a")
		r.expect("none none unlimited", "user=a", "gold=a", "staff=a")
		r.expect("0 none", "trial=a", "user=a")
		r.expect("2 2 2", "user=a", "user=b", "app=a")
		r.expect("none 7", "user=a refund", "gold=a")
		r.expect("3 6", "user=a limit=5/HOUR", "gold=a") // an override has no name
	})
}

func TestABadCallIsInvalidAndChargesNothing(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open("{key: k, "+hourly(100)+"}", "{key: log, rule: 5/hour log}")
		r.expect("90", "k=a cost=10")
		long := strings.Repeat("x", envoy.MaxText+1)
		for bad, want := range map[string]string{
			"=v":           "descriptors[2] has a key of 0 bytes",
			"k=" + long:    "with a value of 65537; give a key, and at most 65536 bytes in each",
			long + "=v":    "a key of 65537 bytes",
			"log=a refund": "descriptors[2]: a sliding log cannot tell which call is refunded",
			strings.Repeat("k=v,", envoy.MaxEntries+1): "descriptors[2] has 17 entries; give at most 16",
			"k=v limit=5/UNKNOWN":                      "descriptors[2]: its limit has no unit",
			"k=v limit=5/HOUR*0":                       "unit_multiplier is 0; use 1 to 43800",
			"k=v limit=5/YEAR*4294967295":              "use 1 to 5 with this unit",
			"k=v limit=1/YEAR*5":                       "it must be from 1 per year",
		} {
			r.refuse(want, callOf("k=a", "k=a cost=5 refund", bad))
		}
		r.refuse("there are 65 descriptors; give 1 to 64", callOf(slices.Repeat([]string{"k=a"}, envoy.MaxDescriptors+1)...))
		r.refuse("there are 0 descriptors", callOf())
		r.refuse("the domain has 0 bytes", &rls.RateLimitRequest{Descriptors: callOf("k=a").GetDescriptors()})
		r.refuse("the domain has 65537 bytes", &rls.RateLimitRequest{Domain: long, Descriptors: callOf("k=a").GetDescriptors()})
		r.refuse("the domain has 0 bytes", nil)
		r.expect("90", "k=a cost=0")
	})
}

// Envoy lets a request pass if its call fails, so no header that Envoy accepts by default may make it fail.
func TestTheLargestCallsAreCounted(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		deep := "{key: d, " + hourly(1) + "}"
		for range envoy.MaxEntries - 1 {
			deep = "{key: d, descriptors: [" + deep + "]}"
		}
		r.open("{key: k, "+hourly(1)+"}", deep)
		var many []string
		for i := range envoy.MaxDescriptors {
			many = append(many, "k="+strings.Repeat("x", i))
		}
		for _, call := range [][]string{{"k=" + strings.Repeat("x", 60<<10)}, {strings.Repeat("d=v,", envoy.MaxEntries)}, many} {
			require.NotContains(t, r.ask(call...), "over")
			require.NotContains(t, r.ask(call...), "0")
		}
	})
}
