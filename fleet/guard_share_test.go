package fleet

import (
	"math/big"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func TestGuardSharesAddUp(t *testing.T) {
	for nodes := int64(1); nodes <= 12; nodes++ {
		for limit := int64(1); limit <= 40; limit++ {
			var window, burst int64
			rate := new(big.Rat)
			for node := int64(1); node <= nodes; node++ {
				got := nodeShare{node, nodes}.ofRules([]weir.Rule{weir.FixedWindow(limit, time.Minute), weir.TokenBucket(limit, time.Second, limit)})
				require.Equal(t, time.Minute, got[0].Period)
				window, burst = window+got[0].Limit, burst+got[1].Burst
				rate.Add(rate, big.NewRat(got[1].Limit*int64(time.Second), int64(got[1].Period)))
			}
			require.Equal(t, max(limit, nodes), window)
			require.Equal(t, max(limit, nodes), burst)
			require.Zero(t, rate.Cmp(big.NewRat(limit, 1)), "%d/s among %d came to %v", limit, nodes, rate)
			require.Equal(t, max(limit/nodes, 1), nodeShare{0, nodes}.ofUnits(limit))
		}
	}
}

func TestGuardShareOfAValidRuleIsValid(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	upTo := func(bits int) int64 { return 1 + random.Int64N(1<<random.IntN(bits)) }
	var raised int
	for range 20_000 {
		r := weir.Rule{Algorithm: weir.Algorithm(random.IntN(5)), Limit: upTo(63), Period: time.Duration(upTo(59))}
		if r.Algorithm <= weir.AlgorithmLeakyBucket {
			r.Burst = upTo(63)
		}
		if (weir.Config{Rules: []weir.Rule{r}}).Validate() != nil {
			continue
		}
		s := nodeShare{random.Int64N(2), upTo(20)}
		got := s.ofRule(r)
		require.NoError(t, weir.Config{Rules: []weir.Rule{got}}.Validate(), "%v for %+v", r, s)
		require.LessOrEqual(t, got.Capacity(), r.Capacity())
		require.LessOrEqual(t, got.Limit, r.Limit)
		if got.Period == r.Period && got.Limit > s.ofUnits(r.Limit) {
			raised++
		}
	}
	require.Positive(t, raised, "no share was too slow to count")
}
