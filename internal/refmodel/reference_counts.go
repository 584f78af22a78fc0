package refmodel

import (
	"math/big"

	"github.com/weir/weir"
)

// counts is one key's usage of any rule but a bucket: every charge that it has ever had,
// summed by window, or by instant for a log.
type counts map[int64]int64

// entryOf returns where a charge at time t is counted.
func entryOf(r weir.Rule, t int64) int64 {
	if r.Algorithm == weir.AlgorithmSlidingLog {
		return t
	}
	return windowOf(r, t)
}

// used returns the units in use at time t, which is no earlier than the last charge.
func (c counts) used(r weir.Rule, t int64) *big.Rat {
	period, w := int64(r.Period), windowOf(r, t)
	switch r.Algorithm {
	case weir.AlgorithmConcurrency:
		return rat(c[w] + c[w-1])
	case weir.AlgorithmSlidingWindow:
		return add(rat(c[w]), mul(rat(c[w-1]), big.NewRat(period-t%period, period)))
	case weir.AlgorithmSlidingLog:
		var sum int64
		for at, n := range c {
			if at > t-period {
				sum += n
			}
		}
		return rat(sum)
	}
	return rat(c[w])
}

// countCeiling returns the most that one window, or a whole log, can count.
func countCeiling(r weir.Rule) int64 { return 2 * min(10*int64(r.Period), 1e15) }

func (c counts) charge(r weir.Rule, now, n int64) {
	counted := c[entryOf(r, now)]
	if r.Algorithm == weir.AlgorithmSlidingLog {
		counted = RoundUp(c.used(r, now))
	}
	c[entryOf(r, now)] += min(n, countCeiling(r)-counted)
}

// refund takes n units off the entry that holds a charge. If that no longer weighs,
// nothing changes for the key.
func (c counts) refund(r weir.Rule, taken, n int64) {
	c[entryOf(r, taken)] -= min(n, c[entryOf(r, taken)])
}
