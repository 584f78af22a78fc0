package envoy_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/cmd/weir-server/internal/envoy"
)

func TestAnOverrideSharesTheCountOfANodeWithItsKeysAndUnit(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open("{key: k, "+hourly(5)+"}", "{key: k, value: shut, "+hourly(0)+"}", "{key: daily, shadow_mode: true, rule: 5/day}")
		r.expect("4 4", "k=a", "daily=a")
		r.expect("18", "k=a limit=20/HOUR")
		r.expect("17", "k=a limit=20/MINUTE*60")
		r.expect("2", "k=a cost=0")
		r.expect("19 19 19", "k=a limit=20/DAY", "k=shut limit=20/HOUR", "other=a limit=20/HOUR")
		r.expect("over", "daily=a limit=1/DAY") // an override is never in shadow mode
		r.expectLimit("7/SECOND*45", 35*second, "k=a limit=7/SECOND*45")
		r.expect("5", "k=b cost=4294967290 limit=4294967295/HOUR")
		r.expect("over", "k=b")
	})
}

func TestAnOverrideHasDebtsAndRefunds(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open()
		r.expect("over", "k=a cost=99 limit=5/HOUR")
		r.expect("over", "k=a cost=0 limit=9/HOUR")
		r.expect("2", "k=a cost=7 refund limit=5/HOUR")
		r.reload("{key: other, " + hourly(1) + "}")
		r.expect("1", "k=a limit=5/HOUR")
	})
}

func TestAnOverridesCountStaysAsANodeComesAndGoes(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open("{key: old, " + hourly(5) + "}")
		r.expect("8 8", "old=a limit=9/HOUR", "new=a limit=9/HOUR")
		r.reload("{key: new, " + hourly(5) + "}")
		r.expect("7 3", "old=a limit=9/HOUR", "new=a")
	})
}

func TestOneCallMayChargeAKeyUnderTwoLimits(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open("{key: k, " + hourly(3) + "}")
		require.NotContains(t, r.ask("k=a", "k=a limit=4/HOUR"), "over")
		r.expect("1", "k=a cost=0")
		require.Contains(t, r.ask("k=a limit=4/HOUR", "k=a"), "over")
		r.expect("1", "k=a cost=0")
	})
}

func TestOverridesHaveABoundedNumberOfCounters(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open("{key: k, rule: 5/day}")
		for i := range envoy.MaxSpare {
			r.expect("4", fmt.Sprintf("key%d=a limit=5/MINUTE*%d", i, i+1))
		}
		r.refuse("descriptors[1]: overrides have had 200 different pairs", callOf("k=a", "k=a limit=5/HOUR"))
		require.Len(t, r.Monitors(), 1+envoy.MaxSpare)
		r.expect("3 8", "key0=a limit=5/MINUTE", "k=a limit=9/DAY")
		r.reload("{key: k, " + hourly(1) + "}")
		r.expect("4", "k=a limit=5/HOUR")
	})
}

func TestOverridesKeepTheirCountsWhenTheirMetersAreDropped(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open()
		const batch = envoy.MaxDescriptors
		r.expect("0", "k=first limit=1/HOUR")
		for i := 0; i < envoy.MaxOverrides; i += batch {
			var call []string
			for j := i; j < i+batch; j++ {
				call = append(call, fmt.Sprintf("k=%d limit=%d/HOUR", j, j+2))
			}
			r.ask(call...)
		}
		require.Equal(t, 1, r.CachedOverrides())
		r.expect("over 2", "k=first limit=1/HOUR", "k=1 limit=3/HOUR")
	})
}
