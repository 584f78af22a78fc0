package refmodel

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

func TestAgreesWithReferenceModel(t *testing.T) {
	seen := map[string]int{}
	trials := uint64(modelTrials)
	if testing.Short() {
		trials /= 8 // short runs are for emulators, which are slow
	}
	for seed := range trials {
		tr, steps := newTrial(t, rand.New(rand.NewPCG(seed, 1)).IntN, seen), 0
		tr.run(func() bool { steps++; return steps <= 150 })
	}
	for _, event := range []string{
		"none", "limited", "blocked", "impossible", "retried", "swept", "rebased", "calendar edge",
		"first plan", "new numbers", "other rate", "far above the limit",
		"queued", "cancelled", "cancelled in part", "released across an edge", "released too late",
	} {
		require.Positive(t, seen[event], event)
	}
	t.Log(seen)
}

// Many calls and refunds in one window take a log through growth and rewrites.
func TestLongLogAgreesWithReferenceModel(t *testing.T) {
	tr := newTrial(t, rand.New(rand.NewPCG(7, 7)).IntN, map[string]int{})
	tr.model.rules = []weir.Rule{weir.SlidingLog(150, time.Second)}
	tr.limiters = tr.newLimiters(tr.model.rules)
	for range 1200 {
		tr.advance(time.Duration(tr.pick(3)*tr.pick(6)) * time.Millisecond)
		tr.take("a", 1+int64(tr.pick(2)))
		if past := tr.taken["a"]; tr.pick(3) == 0 {
			taken := past[len(past)-1-tr.pick(min(len(past), 400))]
			tr.model.settle("a", taken, -1)
			for _, l := range tr.limiters {
				l.Settle("a", taken, -1)
			}
		}
	}
	require.Positive(t, tr.seen["limited"])
}

const modelTrials = 200 / testrig.SeedDivisor
