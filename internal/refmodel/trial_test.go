package refmodel

import (
	"flag"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

var trials = flag.Int("trials", 200/testrig.SeedDivisor, "least number of seeds to compare with the model")

// events are what the trials must come across between them.
var events = []string{
	"none", "limited", "blocked", "impossible", "retried", "swept", "calendar edge",

	"paired across positions", "buckets paired across periods", "renamed", "token and leaky exchanged",
	"shape changed", "hold changed", "period shrank", "bucket cut", "deep bucket not cut",
	"whole count kept", "rules changed before a turn", "debts added up", "count at its ceiling",

	"partial plan", "plan in another order", "plan of a plan", "plan refused", "plan's rules set",
	"parent added a rule", "parent dropped a rule", "parent reordered", "parent refused",
	"sped up by a denial", "sped up before a turn", "slowed", "not slowed by a denial", "not slowed before a turn",

	"queued", "cancelled", "cancelled with its gap", "cancelled in part", "cancelled in part under several rules",
	"cancelled under other rules", "cancelled at another rate",

	"refund bounded by its level", "refund bounded by the capacity", "refund before a turn",
	"refund withheld for a turn", "refunded across an edge", "released across an edge", "released too late",
	"refunded to carried units", "refund from before the rule",
}

func TestAgreesWithReferenceModel(t *testing.T) {
	seen, seeds := map[string]int{}, *trials
	if testing.Short() {
		seeds /= 8 // short runs are for emulators, which are slow
	}
	missing := slices.Clone(events)
	for seed := 0; seed < seeds || len(missing) > 0; seed++ {
		require.Less(t, seed, max(seeds, 200), "these never happened: %q", missing)
		_, run := seededTrial(t, seed, seen)
		run()
		missing = slices.DeleteFunc(missing, func(event string) bool { return seen[event] > 0 })
	}
	t.Log(seen)
}

// Many calls and refunds in one window take a log through growth and rewrites.
func TestLongLogAgreesWithReferenceModel(t *testing.T) {
	tr := newTrial(t, rand.New(rand.NewPCG(7, 7)).IntN, map[string]int{})
	tr.model = newReference(tr.model.now, []weir.Rule{weir.SlidingLog(150, time.Second)})
	tr.useNewLimiters(tr.model.rules)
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
