package mixed

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

// A script writes a history by hand, on one key with one bucket.
type script struct {
	*history
	order int64
}

func newScript(rule weir.Rule, plans ...weir.Rule) *script {
	s := &script{history: &history{rules: []weir.Rule{rule}}}
	for number, r := range append([]weir.Rule{rule}, plans...) {
		s.noteVersion(number, []weir.Rule{r}, s.at(0), s.at(0))
	}
	return s
}

func (s *script) at(d time.Duration) moment {
	s.order++
	return moment{s.order, d}
}

// reserve adds a reservation of n units, made at one time for another.
func (s *script) reserve(limiter int, n int64, at, turn time.Duration) *call {
	c := &call{op: opReserve, claim: claim{limiter, "k", n}, began: s.at(at), ended: s.at(at)}
	c.passed, c.earliest, c.latest, c.pendingUntil = true, turn, turn, turn
	s.add([]*call{c})
	return c
}

// take adds a Take that passed and reported that level.
func (s *script) take(limiter int, n int64, at time.Duration, level int64) *call {
	c := s.reserve(limiter, n, at, at)
	c.op, c.decision = opTake, weir.Decision{Allowed: true, Level: level}
	return c
}

func (s *script) undo(c *call, at time.Duration) {
	c.undone = &undoing{s.at(at), s.at(at), c.n}
}

// requireLimit checks that a history keeps the invariant, and no longer does after oneMore.
func (s *script) requireLimit(t *testing.T, oneMore func()) {
	t.Helper()
	require.Nil(t, s.check(census{}))
	oneMore()
	require.NotNil(t, s.check(census{}))
}

const second = time.Second

var (
	slow = weir.TokenBucket(1, second, 4)
	fast = weir.TokenBucket(10, second, 4)
)

func TestAPlanThatNobodyCallsAllowsNothing(t *testing.T) {
	s := newScript(slow, weir.TokenBucket(10, second, 100))
	s.take(root, 4, 0, 4)
	s.take(root, 1, second, 4)
	s.requireLimit(t, func() { s.take(root, 1, 2*second-1000, 4) })
}

func TestAFasterRateIsInForceUntilASlowerCharge(t *testing.T) {
	s := newScript(slow, fast)
	s.take(1, 4, 0, 4)
	s.take(root, 4, second/2, 4)
	s.requireLimit(t, func() { s.take(root, 1, second, 4) })
}

func TestALeakyBucketMustPaceWithinItsBurst(t *testing.T) {
	s := newScript(weir.LeakyBucket(1, second, 10))
	s.reserve(root, 2, 0, 0)
	s.take(root, 1, 0, 3)
	s.reserve(root, 2, 0, 2*second)
	s.requireLimit(t, func() { s.reserve(root, 1, 0, 3*second) })
}

func TestARefundThatKnowsItsLevelIsAllowedNoExcess(t *testing.T) {
	s := newScript(slow)
	old := s.take(root, 2, 0, 2)
	s.take(root, 4, 2*second, 4)
	s.undo(old, 2*second)
	s.requireLimit(t, func() { s.take(root, 1, 2*second, 4) })
}

func TestARefundWithoutALevelIsAllowedWhatTheCapacityGives(t *testing.T) {
	s := newScript(slow)
	old := s.take(root, 2, 0, 0)
	s.take(root, 4, 3*second, 4)
	s.undo(old, 3*second)
	s.take(root, 1, 3*second, 4)
	s.requireLimit(t, func() { s.take(root, 1, 3*second, 4) })
}

func TestTheCapacityDoesNotStandInUnderAPendingTurn(t *testing.T) {
	s := newScript(slow)
	old := s.take(root, 1, 0, 0)
	s.take(root, 4, second, 4)
	s.reserve(root, 1, second, 2*second)
	s.undo(old, second)
	s.requireLimit(t, func() { s.reserve(root, 1, second, 2*second) })
}

func TestOverlappingRefundsAreAllowedTheirOverlap(t *testing.T) {
	s := newScript(slow)
	first, later := s.take(root, 1, 0, 1), s.take(root, 1, 0, 2)
	s.undo(first, 0)
	s.take(root, 4, second, 4)
	s.undo(later, second)
	s.take(root, 1, second, 4)
	s.requireLimit(t, func() { s.take(root, 1, second, 4) })
}

func TestAFaultIsShrunkToTheCallsThatShowIt(t *testing.T) {
	neverDelays := Subject{
		Open: func(rules []weir.Rule, clock weir.Clock) (weir.Backend, error) {
			return weir.New(weir.Config{Rules: rules, Clock: clock, MaxKeys: 8, SweepInterval: -1})
		},
		Reserve: func(context.Context, weir.Backend, string, int64, time.Duration) (time.Duration, func() error, error) {
			return 0, func() error { return nil }, nil
		},
	}
	sc := scene{unit: second, rules: []weir.Rule{weir.TokenBucket(1, second, 1).Named("a")}}
	var steps []step
	for id, o := range []op{opTake, opPause, opTake, opPause, opReserve, opTake} {
		steps = append(steps, step{id: id, op: o, claims: []claim{{root, "k", 1}}, duration: second / 2, target: -1})
	}
	h, v := shrink(t.Context(), neverDelays, sc, steps, nil, &violation{kind: "too many units left"})
	require.NotNil(t, h)
	require.Len(t, h.calls, 2)
	require.Contains(t, h.explain(v), `root: Reserve 1 on "k": leaves at 0s`)
}
