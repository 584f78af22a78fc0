package redislimit

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func TestSettledRequestAllocatesOnlyItsNames(t *testing.T) {
	c := conn{eviction: new(survey[evictionAnswer])}
	c.eviction.publish(evictionAnswer{isAccepted: true}, forever)
	l := newLimiter(c, Config{Prefix: "weir", MigrateFrom: "old", Rules: []weir.Rule{weir.FixedWindow(1, 24*time.Hour)}})
	allocations := func() float64 {
		return testing.AllocsPerRun(100, func() {
			one := [...]request{l.request("alice", opTake, 1)}
			if err := prepare(t.Context(), one[:]); err != nil {
				t.Fatal(err)
			}
		})
	}
	l.old.verdicts.publish(perhapsSome, forever)
	require.EqualValues(t, 2, allocations())
	l.old.areGone.Store(true)
	require.EqualValues(t, 1, allocations())
}
