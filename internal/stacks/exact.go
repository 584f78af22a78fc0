package stacks

import (
	"context"
	"errors"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/weirtest"
)

// This file compares a stack with its bare store, where every answer must be the same.

const exactSteps = 400

// patience is the deadline of a wait. The rules count in minutes and the clock stands still
// meanwhile, so a wait passes or is refused at once.
const patience = 5 * time.Second

func exactScenes() []scene {
	const period = 10 * time.Minute
	lone := func(name string, sized func(n int64) weir.Rule) scene {
		return sceneOf(name, 6, 8, 4, func(n int64) []weir.Rule { return []weir.Rule{sized(n)} })
	}
	return []scene{
		lone("token", func(n int64) weir.Rule { return weir.TokenBucket(1, time.Duration(12-n)*time.Minute, n) }),
		lone("leaky", func(n int64) weir.Rule { return weir.LeakyBucket(1, time.Minute, n) }),
		lone("fixed", func(n int64) weir.Rule { return weir.FixedWindow(n, period) }),
		lone("sliding", func(n int64) weir.Rule { return weir.SlidingWindow(n, period) }),
		lone("log", func(n int64) weir.Rule { return weir.SlidingLog(n, period) }),
		// The hold is so long that no ticket is renewed behind the comparison's back.
		lone("concurrent", func(n int64) weir.Rule { return weir.Concurrency(n, 1000*time.Hour) }),
		sceneOf("stacked", 6, 8, 4, func(n int64) []weir.Rule {
			return []weir.Rule{weir.TokenBucket(1, time.Minute, n).Named("rate"), weir.FixedWindow(3*n, time.Hour).Named("quota")}
		}),
	}
}

// randomFor returns a generator that is seeded by the name of the test.
func randomFor(t *testing.T) *rand.Rand {
	h := fnv.New64a()
	_, _ = h.Write([]byte(t.Name())) // it does not fail
	return rand.New(rand.NewPCG(h.Sum64(), 1))
}

// A move is one step's arguments, which both sides are given.
type move struct {
	onPlan   bool
	key      string
	n, leave int64
	pick     int // chooses among earlier charges, or between two ways
}

// An answer is all that an operation returned.
type answer struct {
	Decisions []weir.Decision
	Delay     time.Duration
	Refused   bool // a wait
	Rules     []weir.Rule
}

// A side is a limiter, a plan of it and a second limiter, all bare or all in the stack, and the
// charges that they have made.
type side struct {
	t                  *testing.T
	scene              scene
	main, plan, second complete
	charges            []charge
	reservations       []*weir.Reservation
	tickets            []*weir.Ticket
}

type charge struct {
	weir.Claim
	taken weir.Decision
}

func newSide(t *testing.T, newStore Factory, s Stack, sc scene, clock *weirtest.Clock) *side {
	build := func(rules ...weir.Rule) complete {
		return completeOf(t, s.Wrap(t, newStore(t, rules, clock), fleet.LeaseConfig{Clock: clock, MaxBatch: 1}))
	}
	main := build(sc.rules...)
	made := &side{t: t, scene: sc, main: main, plan: planOf(t, main, sc.plan), second: build(weir.FixedWindow(4, 10*time.Minute))}
	t.Cleanup(func() {
		for _, ticket := range made.tickets {
			assert.NoError(t, ticket.Release())
		}
	})
	return made
}

func compareExactly(t *testing.T, newStore Factory, s Stack, sc scene) {
	operations := []struct {
		name string
		do   func(*side, move) answer
	}{
		{"Take", (*side).take}, {"Take", (*side).take}, {"Peek", (*side).peek}, {"Usage", (*side).usage},
		{"Wait", (*side).wait}, {"Reserve", (*side).reserve}, {"Cancel", (*side).cancel}, {"Settle", (*side).settle},
		{"Block or Reset", (*side).blockOrReset}, {"SetRules", (*side).setRules}, {"TakeAll", (*side).takeAll},
		{"Acquire", (*side).acquire}, {"closing a ticket", (*side).closeTicket},
	}
	clock, random := new(weirtest.Clock), randomFor(t)
	bare, stacked := newSide(t, newStore, nil, sc, clock), newSide(t, newStore, s, sc, clock)
	allowed := map[bool]int{}
	for step := range exactSteps {
		if random.IntN(10) == 0 {
			clock.Advance(time.Duration(1+random.IntN(6)) * time.Minute)
		}
		m := move{
			onPlan: random.IntN(4) == 0,
			key:    []string{"a", "a", "b"}[random.IntN(3)],
			n:      []int64{1, 1, 1, 1, 1, 2, 2, 3, 3, 0, 100, -1}[random.IntN(12)],
			leave:  []int64{0, 0, 2}[random.IntN(3)],
			pick:   random.IntN(1 << 20),
		}
		op := operations[random.IntN(len(operations))]
		want := op.do(bare, m)
		require.Equal(t, want, op.do(stacked, m), "step %d: %s %+v", step, op.name, m)
		require.Equal(t, bare.usage(m), stacked.usage(m), "the usage after step %d: %s %+v", step, op.name, m)
		if op.name == "Take" {
			allowed[want.Decisions[0].Allowed]++
		}
	}
	assert.Len(t, allowed, 2, "some takes pass and some are denied")
}

func (s *side) backend(m move) complete {
	if m.onPlan {
		return s.plan
	}
	return s.main
}

func (s *side) claim(m move) weir.Claim { return weir.Claim{Backend: s.backend(m), Key: m.key, N: m.n} }

func (s *side) decided(d weir.Decision, err error) answer {
	require.NoError(s.t, err)
	return answer{Decisions: []weir.Decision{d}}
}

func (s *side) take(m move) answer {
	d, err := s.backend(m).TakeContext(s.t.Context(), m.key, m.n)
	if d.Allowed {
		s.charges = append(s.charges, charge{s.claim(m), d})
	}
	return s.decided(d, err)
}

func (s *side) peek(m move) answer {
	return s.decided(s.backend(m).PeekContext(s.t.Context(), m.key, m.n))
}

func (s *side) usage(m move) answer {
	usage, err := s.backend(m).UsageContext(s.t.Context(), m.key)
	require.NoError(s.t, err)
	second, err := s.second.UsageContext(s.t.Context(), m.key)
	require.NoError(s.t, err)
	return answer{Decisions: append(usage, second...)}
}

func (s *side) wait(m move) answer {
	if d := s.peek(m).Decisions[0]; !d.Allowed && (d.Concurrent || d.RetryAfter <= patience) {
		return answer{} // it would sleep
	}
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	d, err := s.backend(m).WaitContext(ctx, m.key, m.n)
	if errors.As(err, new(*weir.WaitError)) {
		// A store's queue and its paced take may describe one refusal in different terms.
		return answer{Refused: true, Decisions: []weir.Decision{{Reason: d.Reason}}}
	}
	return s.decided(d, err)
}

func (s *side) reserve(m move) answer {
	r, err := s.backend(m).ReserveContext(s.t.Context(), m.key, m.n, time.Duration(m.pick%12)*time.Minute)
	require.NoError(s.t, err)
	s.reservations = append(s.reservations, r)
	return answer{Delay: r.Delay()}
}

// recent returns one of the last few in a list that is not empty.
func recent[T any](list []T, m move) T { return list[len(list)-1-m.pick%min(len(list), 3)] }

func (s *side) cancel(m move) answer {
	if len(s.reservations) > 0 {
		require.NoError(s.t, recent(s.reservations, m).CancelContext(s.t.Context()))
	}
	return answer{}
}

func (s *side) settle(m move) answer {
	if len(s.charges) > 0 {
		c := recent(s.charges, m)
		require.NoError(s.t, c.Backend.SettleContext(s.t.Context(), c.Key, c.taken, []int64{-c.N, -1, 2, 0}[m.pick%4]))
	}
	return answer{}
}

func (s *side) blockOrReset(m move) answer {
	if m.pick%2 == 0 {
		require.NoError(s.t, s.backend(m).ResetContext(s.t.Context(), m.key))
	} else {
		require.NoError(s.t, s.backend(m).BlockContext(s.t.Context(), m.key, time.Duration(m.pick%3)*time.Minute))
	}
	return answer{}
}

func (s *side) setRules(m move) answer {
	require.NoError(s.t, s.backend(m).SetRules([][]weir.Rule{s.scene.rules, s.scene.other, s.scene.plan}[m.pick%3]...))
	return answer{Rules: slices.Concat(s.main.Rules(), s.plan.Rules())}
}

// claims returns one with the move's Leave, and in either order one on the second limiter.
func (s *side) claims(m move) []weir.Claim {
	first := s.claim(m)
	first.Leave = m.leave
	second := weir.Claim{Backend: s.second, Key: m.key, N: 1}
	return [][]weir.Claim{{first}, {first, second}, {second, first}}[m.pick%3]
}

func (s *side) takeAll(m move) answer {
	claims := s.claims(m)
	each := make([]weir.Decision, len(claims))
	d, err := weir.TakeEach(s.t.Context(), each, claims...)
	require.NoError(s.t, err)
	return answer{Decisions: append(each, d)}
}

func (s *side) acquire(m move) answer {
	ticket, err := weir.Acquire(s.t.Context(), s.claims(m)...)
	require.NoError(s.t, err)
	s.tickets = append(s.tickets, ticket)
	return answer{Decisions: append(ticket.Decisions(), ticket.Decision)}
}

func (s *side) closeTicket(m move) answer {
	if len(s.tickets) == 0 {
		return answer{}
	}
	switch ticket := recent(s.tickets, m); {
	case m.pick%2 == 0:
		require.NoError(s.t, ticket.Cancel())
	case ticket.Decisions()[0].Concurrent:
		require.NoError(s.t, ticket.Release())
	default:
		require.NoError(s.t, ticket.Settle(0, int64(m.pick%5)))
	}
	return answer{}
}
