package envoy_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/cmd/weir-server/internal/envoy"
)

func TestAnEntryMatchesItsValueThenTheFirstPatternThenItsKey(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open(
			"{key: path, "+hourly(11)+"}",
			"{key: path, value: /a/*/x, "+hourly(21)+"}",
			"{key: path, value: /a/*, "+hourly(31)+"}",
			"{key: path, value: /a/b/*, "+hourly(41)+"}",
			"{key: path, value: /a/b/x, "+hourly(51)+"}",
			"{key: path, value: '*.png', "+hourly(61)+"}",
			"{key: path, value: /a/free}",
			"{key: path, value: /a/all, rate_limit: {unlimited: true}}",
			"{key: id, value: 007, "+hourly(71)+"}",
			"{key: any, value: '*', "+hourly(81)+"}",
		)
		for descriptor, want := range map[string]string{
			"path=/a/b/x": "50", "path=/a/c/x": "20", "path=/a/b/y": "30", "path=/a/": "30", "path=/a/x": "30",
			"path=/b.png": "60", "path=/b.png2": "10", "path=/A/b/x": "10", "path=": "10",
			"path=/a/free": "none", "path=/a/all": "unlimited", "Path=/a": "none",
			"id=007": "70", "id=7": "none", "id=": "none", "any=": "80",
		} {
			r.expect(want, descriptor)
		}
	})
}

func TestOnlyTheLastEntrysNodeGivesALimit(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open(
			"{key: org, descriptors: [{key: user, "+hourly(11)+"}, {key: app, "+hourly(21)+"}]}",
			"{key: org, value: acme, "+hourly(31)+", descriptors: [{key: user, "+hourly(41)+"}]}",
		)
		r.expect("10 20 30 40", "org=a,user=b", "org=a,app=b", "org=acme", "org=acme,user=b")
		r.expect("none", "org=acme,app=b") // which would take a step back
		r.expect("none none none none", "org=a", "org=a,user=b,app=c", "user=b,org=a", "")
	})
}

func TestShareThresholdGivesAPatternOneCount(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open(
			"{key: path, value: /shared/*, share_threshold: true, "+hourly(10)+", descriptors: [{key: user, "+hourly(5)+"}]}",
			"{key: path, value: /each/*, "+hourly(10)+"}",
		)
		r.expect("9 9 4", "path=/shared/a", "path=/each/a", "path=/shared/a,user=x")
		r.expect("8 9 3 4", "path=/shared/b", "path=/each/b", "path=/shared/b,user=x", "path=/shared/b,user=y")
	})
}

// envoyproxy/ratelimit joins all these with underscores, and so confuses them.
func TestDifferentDescriptorsNeverShareACount(t *testing.T) {
	long := strings.Repeat("k", 200)
	onBothStores(t, func(t *testing.T, r *rig) {
		c, err := envoy.Load(writeFiles(t, "other", "domain: shop_a\ndescriptors: [{key: b, "+hourly(10)+"}]", "shop", fileOf(
			"{key: org, descriptors: [{key: user, "+hourly(10)+"}]}",
			"{key: a, value: b, "+hourly(20)+"}", "{key: a_b, "+hourly(10)+"}", "{key: A_B, "+hourly(10)+"}",
			"{key: "+long+"1, "+hourly(10)+"}", "{key: "+long+"2, "+hourly(10)+"}",
		)))
		require.NoError(t, err)
		r.openConfig(c)
		r.expect("19", "a=b")
		for _, descriptor := range []string{"org=x_user_y,user=z", "org=x,user=y_user_z", "a_b=c", "A_B=c", long + "1=c", long + "2=c"} {
			r.expect("9", descriptor)
		}
		call := callOf("b=c")
		call.Domain = "shop_a"
		require.Equal(t, "9", r.send(call))
		call = callOf("a_b=c", "a_b=c limit=0/HOUR")
		call.Domain = "unknown"
		require.Equal(t, "none none", r.send(call))
	})
}
