package slots

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEverySizeHoldsItsKeys(t *testing.T) {
	for phase := 0.0; phase < 1; phase += 1.0 / 16 {
		for _, maxKeys := range []int64{1, 2, 7, 33, 1024, 1 << 16} {
			for keys := int64(1); keys < 3000; keys++ {
				z := SizeFor(keys, maxKeys, phase)
				if limit := z.slots * z.num / z.den; limit < min(keys, maxKeys) || limit >= z.slots || limit > 2*keys+2 {
					t.Fatalf("phase %v: %+v for %d keys", phase, z, keys)
				}
			}
		}
	}
}

func TestSpareIsCountedAndTakenOnlyIfItFits(t *testing.T) {
	for stride, fits := range map[int]bool{2: true, 3: false} {
		var old, next Array
		old.Allocate(SizeFor(500, 2000, 0), 2, new(Array))
		bytes, z := old.Bytes(), SizeFor(1000, 2000, 0)
		old.AllocateSpare(z)
		spare := *old.spare.Load()
		require.Equal(t, bytes+8*int64(cap(spare)), old.Bytes())

		next.Allocate(z, stride, &old)
		require.Equal(t, fits, next.Word(0) == &spare[0])
		require.GreaterOrEqual(t, next.GrowAt(), int64(1000))
		require.Equal(t, bytes, old.Bytes())
	}
}
