package arith

import (
	"math"
	"math/rand/v2"
	"testing"
)

func TestDivisorDividesExactly(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 3))
	for bits := range 63 {
		power := uint64(1) << bits
		divisors := []uint64{power, max(power-1, 1), min(power+1, 1<<62)}
		for range 200 {
			divisors = append(divisors, 1+r.Uint64N(power))
		}
		for _, d := range divisors {
			// An inverse that is a little off fails next to a large multiple.
			top, some := math.MaxInt64/d*d, (1+r.Uint64N(math.MaxInt64/d))*d
			for _, x := range []uint64{0, d - 1, d, some - 1, some, top - 1, top, math.MaxInt64} {
				if got := NewDivisor(int64(d)).Into(x); got != x/d {
					t.Fatalf("%d / %d gave %d, want %d", x, d, got, x/d)
				}
			}
		}
	}
}
