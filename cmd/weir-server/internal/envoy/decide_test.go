package envoy_test

import (
	"fmt"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/testrig"
)

func TestADeniedCallChargesNothing(t *testing.T) {
	onEveryAlgorithm(t, func(t *testing.T, r *rig, _ string) {
		call := callOf("k=a", "k=b cost=1")
		call.HitsAddend = 6
		require.Equal(t, "4 9", r.send(call))
		require.Equal(t, "over 9", r.send(call))
		r.expect("4 9", "k=a cost=0", "k=b cost=0")
	})
}

func TestARepeatedDescriptorPaysEachTime(t *testing.T) {
	onEveryAlgorithm(t, func(t *testing.T, r *rig, _ string) {
		r.ask("k=a", "k=a cost=7", "k=a")
		r.expect("1", "k=a cost=0")
		r.expect("over over", "k=a", "k=a")
		r.expect("0", "k=a")
	})
}

// expectDebt checks that a key of one of the algorithms owes so much, and leaves it owing nothing.
func (r *rig) expectDebt(rule, descriptor string, debt int) {
	r.t.Helper()
	for limit, want := range []string{"over", "0"} {
		r.reload(fmt.Sprintf("{key: k, rule: %d%s}", 10+debt-1+limit, strings.TrimPrefix(rule, "10")))
		r.expect(want, descriptor+" cost=0")
	}
}

func TestALateCostBecomesDebt(t *testing.T) {
	onEveryAlgorithm(t, func(t *testing.T, r *rig, rule string) {
		r.expect("0", "k=a cost=10")
		r.expect("0 9", "k=a cost=0", "k=b")
		r.expect("over 9", "k=a cost=3", "k=b cost=1")
		r.expect("over 9", "k=a cost=0", "k=b")
		r.expect("9", "k=b cost=0")
		r.expectDebt(rule, "k=a", 3)
	})
}

func TestDebtIsAtMostOneCapacity(t *testing.T) {
	onEveryAlgorithm(t, func(t *testing.T, r *rig, rule string) {
		testrig.AllAtOnce(8, func(i int) {
			for range 5 {
				r.ask(fmt.Sprint("k=a cost=", i+1))
			}
		})
		r.expectDebt(rule, "k=a", 10)
	})
}

func TestHugeCostsDoNotOverflow(t *testing.T) {
	onEveryAlgorithm(t, func(t *testing.T, r *rig, rule string) {
		call := callOf("k=a", "k=a")
		call.HitsAddend = math.MaxUint32
		require.Equal(t, "over over", r.send(call))
		r.expect("9", "k=a")
		r.expect("over over over", "k=a cost=18446744073709551615", "k=a cost=9223372036854775808", "k=a cost=2")
		if !strings.HasSuffix(rule, "log") {
			r.expect("over", "k=b cost=18446744073709551615")
			r.expect("10", "k=b cost=18446744073709551615 refund")
		}
		r.expectDebt(rule, "k=a", 10)
	})
}

func TestALimitOfZeroPassesACostOfZeroUntilALateCost(t *testing.T) {
	onEveryAlgorithm(t, func(t *testing.T, r *rig, rule string) {
		r.reload("{key: k, rule: " + rule[1:] + "}")
		r.expect("over", "k=a")
		r.expect("0", "k=a cost=0")
		r.expect("over", "k=a cost=5")
		r.expect("over", "k=a cost=0")
		r.clock.Advance(31 * 24 * time.Hour)
		r.expect("0", "k=a cost=0")
	})
}

func TestARefundGivesBackDownToZero(t *testing.T) {
	onEveryAlgorithm(t, func(t *testing.T, r *rig, rule string) {
		if strings.HasSuffix(rule, "log") {
			r.refuse("use a sliding window", callOf("k=a refund"))
			return
		}
		r.expect("10", "k=a cost=5 refund")
		r.expect("over", "k=a cost=15")
		r.expect("0", "k=a cost=4 refund")
		r.expect("over", "k=a cost=0")
		r.expect("0", "k=a refund")
		r.expect("over 3", "k=b cost=11", "k=a cost=3 refund") // even in a denied call
		r.expect("0 5", "k=a cost=5", "k=a cost=2 refund")     // and before its charges
		r.expect("10", "k=a cost=99 refund")
		r.expect("9", "k=a")
	})
}

func TestARefundReachesAKeyThatIsFarOverALoweredLimit(t *testing.T) {
	onEveryAlgorithm(t, func(t *testing.T, r *rig, rule string) {
		r.expect("0", "k=a cost=10")
		r.reload("{key: k, rule: 2" + rule[2:] + "}")
		r.expect("over", "k=a cost=0")
		if !strings.HasSuffix(rule, "log") {
			r.expect("1", "k=a cost=9 refund")
		}
	})
}

func TestShadowModeCountsAndDeniesNothing(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open("{key: trial, shadow_mode: true, "+hourly(2)+"}", "{key: k, "+hourly(3)+"}")
		r.expect("1 2", "trial=a", "k=a")
		r.expect("0 1", "trial=a", "k=a")
		r.expect("0 0", "trial=a", "k=a")
		r.expect("2 over", "trial=b", "k=a")
		r.expect("2", "trial=b cost=0")
		r.expect("0", "trial=b cost=3")
		r.expect("0", "trial=b cost=0")
		r.expect("1", "trial=b cost=2 refund")
	})
}

func TestConcurrentCallsPassExactlyTheLimit(t *testing.T) {
	onEveryAlgorithm(t, func(t *testing.T, r *rig, _ string) {
		var passed atomic.Int64
		testrig.AllAtOnce(8, func(i int) {
			for range 5 {
				if !strings.Contains(r.ask(fmt.Sprint("k=", i), "k=all"), "over") {
					passed.Add(1)
				}
			}
		})
		require.EqualValues(t, 10, passed.Load())
	})
}

func TestABucketsRefundIsWholeAfterItHasRefilledAWhile(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.open("{key: k, rule: 10/10m}")
		r.expect("over", "k=a cost=20")
		r.clock.Advance(90 * second)
		r.expect("3", "k=a cost=12 refund")
		r.clock.Advance(30 * second)
		r.expect("5", "k=a refund")
		r.expect("10", "k=a cost=9223372036854775807 refund")
	})
}
