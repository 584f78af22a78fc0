package fleet_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/fleet"
)

// Another node keeps the bucket from emptying, so the unspent units stay in its level for
// longer than the bucket takes to refill.
func TestLeasesGiveABusyBucketAllItsUnspentUnitsBack(t *testing.T) {
	withLessee(t, "10000/s", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.warm("k")
		for range 150 {
			require.True(t, n.link.Take("k", 100).Allowed)
			leaseSleep(10 * time.Millisecond)
		}
		assert.EqualValues(t, 200, n.charged("k"))
	})
}

func TestLeasesGiveNothingBackToARuleAddedSinceTheBatch(t *testing.T) {
	withLessee(t, "100000/365d token", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.warm("k")
		leaseSleep(time.Millisecond)
		require.NoError(t, n.link.SetRules(rulesOf(t, "5000/day", "100000/365d token")...))
		n.link.Take("k", 1000)
		leaseSleep(time.Second)
		assert.EqualValues(t, 1000, n.charged("k"))
		assert.EqualValues(t, 100000-1200, n.link.Usage("k")[1].Remaining)
	})
}

func TestLeasesGiveBackToASlidingWindowThatHasEnded(t *testing.T) {
	withLessee(t, "100000/hour sliding", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		leaseSleep(time.Hour - 600*time.Millisecond)
		n.warm("k")
		leaseSleep(time.Second)
		assert.EqualValues(t, 200, n.charged("k"))
	})
}

func TestRefundOfALeasedCallIsBoundedByItsOwnLevel(t *testing.T) {
	withLessee(t, "6000/min", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.warm("k")
		takes := n.link.takes.Load()
		taken := n.take("k", 5)
		require.Equal(t, takes, n.link.takes.Load(), "a batch paid")
		assert.EqualValues(t, 205, taken.Level)

		leaseSleep(2100 * time.Millisecond) // refills 210
		require.True(t, n.link.Take("k", 1000).Allowed)
		require.NoError(t, n.SettleContext(t.Context(), "k", taken, -5))
		assert.EqualValues(t, 1000, n.charged("k"))
	})
}
