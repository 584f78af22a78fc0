//go:build weirhooks

package weir

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/hook"
)

type standingClock time.Time

func (c standingClock) Now() time.Time { return time.Time(c) }

func TestALateCopierRestoresNothingAfterAMove(t *testing.T) {
	start, rules := time.Unix(1_800_000_000, 0), []Rule{SlidingLog(3, time.Second)}
	clock := standingClock(start)
	from := newLimiter(Config{Rules: rules, Clock: &clock}, false)
	to := newLimiter(Config{Rules: rules, Clock: standingClock(start.Add(time.Second))}, false)
	require.True(t, from.Allow("k"))
	require.True(t, to.Take("k", 3).Allowed)
	// The call that is moved still counts by one clock, and not by the other.
	clock = standingClock(start.Add(time.Second - 1))

	overtaken := false
	overtake := func(p hook.Point) {
		if p == hook.Copy {
			hook.Func.Store(nil)
			to.Reset("k")
			from.Move("k", to)
			overtaken = true
		}
	}
	hook.Func.Store(&overtake)
	defer hook.Func.Store(nil)
	require.NoError(t, to.SetRules(rules[0].Named("renamed")))
	require.True(t, overtaken)
	require.EqualValues(t, 3, to.Peek("k", 1).Remaining)
}
