// Package mixed tests the one invariant that covers every way of taking and waiting. In
// any mix of Take, Wait, Reserve, Cancel, refunds, plans and SetRules, the units that leave
// in any span never exceed a bucket's highest rate and burst in force, and a leaky bucket
// paces all that wait.
//
// Seeded players make calls and write down what they were told. The checker reads only
// that history. It has no model of a bucket's level, so it fits any backend.
package mixed

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir"
)

// A Subject is a kind of backend to test.
type Subject struct {
	// Open returns a backend that knows no key yet. It must be a weir.Waiter, and have plans
	// and SetRules. The clock is nil for a run in real time.
	Open func(rules []weir.Rule, clock weir.Clock) (weir.Backend, error)
	// Reserve makes a reservation on such a backend or on one of its plans. The delay is
	// weir.Never if the reservation is not OK.
	Reserve func(ctx context.Context, b weir.Backend, key string, n int64, maxDelay time.Duration) (delay time.Duration, cancel func() error, err error)
	// Precision is how far the backend's times may be from the test's. In fake time that is
	// the step in which it counts.
	Precision time.Duration
	// Rest is synctest.Wait, for a run in fake time inside a bubble. A backend that uses the
	// network leaves it nil. Its waiters must then sleep only on the clock's After method, and
	// WaitAll is given one claim at a time, since with more it would sleep in real time.
	Rest func()
	// ReportsTurns says that a waiter's Decision.UnixNano is its turn if all the rules are
	// buckets. Without that, a run in real time knows only that it left during its call.
	// With it, some scenes in fake time wake their waiters late.
	ReportsTurns bool
}

// InFakeTime plays one scene for each seed from first, one call at a time. It ends the test
// at the first violation, which it prints with as few calls as still show it. Give it 100
// seeds or more, since it also fails if some rare event never happened.
func InFakeTime(t *testing.T, subject Subject, first, seeds uint64) {
	t.Helper()
	seen := census{}
	for seed := first; seed < first+seeds; seed++ {
		sc, steps, h := improvise(t.Context(), subject, seed)
		if v := h.check(seen); v != nil {
			h, v = shrink(t.Context(), subject, sc, steps, h, v)
			t.Fatalf("seed %d: %s", seed, h.explain(v))
		}
	}
	seen.require(t, slices.Concat(commonEvents, changeEvents, fakeTimeEvents))
}

// improvise plays a seed's scene in fake time, and returns the steps that it chose.
func improvise(ctx context.Context, subject Subject, seed uint64) (scene, []step, *history) {
	const length = 40
	random := rand.New(rand.NewPCG(seed, 0))
	sc := newScene(random, time.Minute, Changing)
	sc.late = subject.ReportsTurns && seed%4 == 3
	var steps []step
	h := playAlone(ctx, subject, sc, func(p *player) {
		for id := range length {
			steps = append(steps, sc.choose(random, p, id))
			p.play(ctx, steps[id])
		}
	})
	return sc, steps, h
}

// playAlone gives script one player in fake time, and then lets every waiter leave.
func playAlone(ctx context.Context, subject Subject, sc scene, script func(*player)) *history {
	clock := &fakeTime{rest: subject.Rest}
	st := newStage(subject, sc, clock, clock)
	if st.history.failure != nil {
		return st.history
	}
	p := newPlayer(st)
	script(p)
	clock.runOut()
	if len(p.waiting()) > 0 && ctx.Err() == nil {
		st.history.fail(errStranded)
	}
	p.giveUpAll()
	return st.history
}

// shrink drops one step after another, for as long as a violation of the same kind remains.
func shrink(ctx context.Context, subject Subject, sc scene, steps []step, h *history, v *violation) (*history, *violation) {
	for before := 0; before != len(steps); {
		before = len(steps)
		for i := len(steps) - 1; i >= 0; i-- {
			fewer := slices.Delete(slices.Clone(steps), i, i+1)
			replayed := playAlone(ctx, subject, sc, func(p *player) {
				for _, s := range fewer {
					p.play(ctx, s)
				}
			})
			if found := replayed.check(census{}); found != nil && found.kind == v.kind {
				steps, h, v = fewer, replayed, found
			}
		}
	}
	return h, v
}

// Plans says what becomes of a limiter's rules in a run on threads.
type Plans int

const (
	// NoPlan keeps the rules as they are.
	NoPlan Plans = iota
	// UnusedPlan does too, but first makes a plan that nobody calls.
	UnusedPlan
	// Changing makes and uses plans, and calls SetRules.
	Changing
)

// OnThreads plays one scene for each seed from first, with several callers at once in real
// time. Each takes some tens of milliseconds. Give it 30 seeds or more, since it also fails
// if some rare event never happened.
func OnThreads(t *testing.T, subject Subject, plans Plans, first, seeds uint64) {
	t.Helper()
	seen := census{}
	for seed := first; seed < first+seeds; seed++ {
		h := playTogether(t.Context(), subject, plans, seed)
		if v := h.check(seen); v != nil {
			t.Fatalf("seed %d: %s", seed, h.explain(v))
		}
	}
	seen.require(t, commonEvents)
	if canRace() {
		seen.require(t, []event{raced})
	}
	if plans == Changing {
		seen.require(t, changeEvents)
	}
}

// playTogether plays a seed's scene in real time. Under an odd seed the rates are so quick
// that waiters reach their turns. Under an even one they are so slow that it does not matter
// when in a call the clock was read. The callers then never pause, and they end with a rush.
func playTogether(ctx context.Context, subject Subject, plans Plans, seed uint64) *history {
	const callers, length = 5, 60
	unit := time.Hour
	if seed%2 == 1 {
		unit = 2 * time.Millisecond
	}
	sc := newScene(rand.New(rand.NewPCG(seed, 0)), unit, plans)
	if unit == time.Hour {
		sc.weights[opPause] = 0
	}
	if seed%4 == 0 { // stacked bursts of 1 leave racing callers no room to hide a shared turn
		sc.rules = []weir.Rule{weir.TokenBucket(2, unit, 1).Named("a"), weir.TokenBucket(1, unit, 1).Named("b")}
		for i := range sc.plans {
			sc.plans[i] = sc.planRules(rand.New(rand.NewPCG(seed, 0)), sc.rules)
		}
	}
	st := newStage(subject, sc, realTime{time.Now()}, nil)
	if st.history.failure != nil {
		return st.history
	}
	var wg sync.WaitGroup
	start, finish := newGate(callers), &rush{gate: newGate(callers)}
	for caller := range uint64(callers) {
		wg.Go(func() {
			random, p := rand.New(rand.NewPCG(seed, 1+caller)), newPlayer(st)
			start.pass()
			for id := range length {
				p.play(ctx, sc.choose(random, p, id))
			}
			p.giveUpAll()
			if unit == time.Hour && allBuckets(sc.rules) {
				finish.join(ctx, p)
			}
		})
	}
	wg.Wait()
	return st.history
}
