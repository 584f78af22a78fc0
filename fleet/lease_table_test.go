package fleet

import (
	"maps"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSweepsVisitEveryAccountAndNoEmptyRun(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, maxKeys := range []int{1, 7, runSlots + 9, 64 * runSlots, 130*runSlots + 8} {
		var table accountTable
		table.init(maxKeys)
		for range 2000 {
			table.open(random.Uint64(), 0)
		}
		for {
			want := map[int]*account{}
			for i := range table.slots {
				if a := table.slots[i].Load(); a != nil {
					want[i] = a
				}
			}
			require.True(t, maps.Equal(want, maps.Collect(table.all)), "MaxKeys %d", maxKeys)
			if len(want) == 0 {
				break
			}
			for i, a := range table.all {
				if random.IntN(2) == 0 {
					table.drop(i, a)
				}
			}
		}
		for i := range table.occupied {
			require.Zero(t, table.occupied[i].Load(), "MaxKeys %d", maxKeys)
		}
	}
}
