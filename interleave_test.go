//go:build weirhooks

package weir

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
)

var morePreemptions = flag.Int("preemptions", 0, "preemptions to add to the bound of each interleaving scene that has one")

// The calls of a scene. Keys are indexes into sceneKeys.

func callTake(key int, n int64) sceneCall {
	return sceneCall{fmt.Sprintf("Take(%d, %d)", key, n), func(w *world) answer {
		d := w.l.Take(sceneKeys[key], n)
		return answer{!d.Allowed, d.Remaining}
	}}
}

func callAllow() sceneCall {
	return sceneCall{"Take by Allow(0)", func(w *world) answer { return answer{denied: !w.l.Allow(sceneKeys[0])} }}
}

// callBatch asks for a unit of key 0 twice, and answers with the first call denied, or -1.
func callBatch() sceneCall {
	return sceneCall{"Take by AllowBatch(0, 0)", func(w *world) answer {
		var allowed [2]bool
		w.l.AllowBatch(allowed[:], []string{sceneKeys[0], sceneKeys[0]})
		return answer{denied: !allowed[0], remaining: int64(slices.Index(allowed[:], false))}
	}}
}

func callTakeAll(first, second int) sceneCall {
	return sceneCall{fmt.Sprintf("TakeAll(%d, %d)", first, second), func(w *world) answer {
		d, _ := TakeAll(context.Background(), Claim{Backend: w.l, Key: sceneKeys[first], N: 1}, Claim{Backend: w.l, Key: sceneKeys[second], N: 1})
		return answer{denied: !d.Allowed}
	}}
}

// callLeave claims a unit of key 0, if that leaves another.
var callLeave = sceneCall{"Take(0, 1) that leaves 1", func(w *world) answer {
	d, _ := TakeAll(context.Background(), Claim{Backend: w.l, Key: sceneKeys[0], N: 1, Leave: 1})
	return answer{!d.Allowed, d.Remaining}
}}

var callPeek = sceneCall{"Peek(0, 1)", func(w *world) answer {
	d := w.l.Peek(sceneKeys[0], 1)
	return answer{!d.Allowed, d.Remaining}
}}

func callOf(name string, do func(w *world)) sceneCall {
	return sceneCall{name, func(w *world) answer { do(w); return answer{} }}
}

// callSettle corrects a call made when the clock started.
func callSettle(key int, delta int64) sceneCall {
	taken := Decision{Allowed: true, UnixNano: new(stageClock).Now().UnixNano()}
	return callOf(fmt.Sprintf("Settle(%d, %d)", key, delta), func(w *world) { w.l.Settle(sceneKeys[key], taken, delta) })
}

func callTick(d time.Duration) sceneCall {
	return callOf("the clock's step of "+d.String(), func(w *world) { w.clock.Add(int64(d)) })
}

var (
	callSweep      = callOf("Sweep", func(w *world) { w.l.Sweep() })
	callReset      = callOf("Reset(0)", func(w *world) { w.l.Reset(sceneKeys[0]) })
	callBlock      = callOf("Block(0)", func(w *world) { _ = w.l.Block(sceneKeys[0], time.Hour) })
	callBlockOther = callOf("Block(1)", func(w *world) { _ = w.l.Block(sceneKeys[1], time.Hour) })
	callRaise      = callOf("SetRules", func(w *world) { _ = w.l.SetRules(raised(w.l, 1)...) })
)

// callPlan makes a plan that holds 1+plan more units than the scene's rules.
func callPlan(plan int) sceneCall {
	return callOf(fmt.Sprintf("WithRules for plan %d", plan), func(w *world) {
		w.plans[plan], _ = w.l.WithRules(raised(w.l, int64(1+plan))...)
	})
}

// callUnder is a Take on the first key, by a plan.
func callUnder(plan int, n int64) sceneCall {
	return sceneCall{fmt.Sprintf("Take(0, %d) under plan %d", n, plan), func(w *world) answer {
		n := n
		if w.refusing {
			n = 0
		}
		d := w.plans[plan].Take(sceneKeys[0], n)
		return answer{!d.Allowed, d.Remaining}
	}}
}

// callRelease gives back n units that were taken that long after the clock started.
func callRelease(at time.Duration, n int64) sceneCall {
	taken := Decision{Allowed: true, UnixNano: new(stageClock).Now().Add(at).UnixNano()}
	return callOf(fmt.Sprintf("Settle(0, -%d) from %v", n, at), func(w *world) { w.l.Settle(sceneKeys[0], taken, -n) })
}

// callReserve makes reservation i, on the first key.
func callReserve(i int, n int64, maxDelay time.Duration) sceneCall {
	return sceneCall{fmt.Sprintf("Reserve(0, %d) as %d", n, i), func(w *world) answer {
		r := w.l.Reserve(sceneKeys[0], n, maxDelay)
		if w.reservations[i] = r; r.OK() {
			w.uses[i] = use{time.Duration(r.turn - new(stageClock).Now().UnixNano()), n}
		}
		return answer{!r.OK(), int64(r.Delay())}
	}}
}

func callCancel(i int) sceneCall {
	return callOf(fmt.Sprintf("Cancel of %d", i), func(w *world) {
		w.uses[i] = use{}
		w.reservations[i].Cancel()
	})
}

// asUse records a call that takes n units of the first key as use i, if it passes.
func asUse(i int, n int64, c sceneCall) sceneCall {
	return sceneCall{c.name, func(w *world) answer {
		at := time.Duration(w.clock.Load())
		got := c.do(w)
		if !got.denied {
			w.uses[i] = use{at, n}
		}
		return got
	}}
}

// rareStates are what a scene may have to reach to be worth its name.
var rareStates = map[string]func(e *explorer) bool{
	"rival commits":  func(e *explorer) bool { return e.stoppedAt(hook.Commit)+e.stoppedAt(hook.LogAppend) > 1 },
	"rival inserts":  func(e *explorer) bool { return e.stoppedAt(hook.Insert) > 1 },
	"rival builders": func(e *explorer) bool { return e.stoppedAt(hook.Offer) > 1 },
	"rival copies":   func(e *explorer) bool { return e.stoppedAt(hook.Copy) > 1 },
	"late copy":      func(e *explorer) bool { return e.stoppedAt(hook.Copy) > 0 && !e.isFrozen() },
	"stale directory": func(e *explorer) bool {
		dir := e.current().ruleSet.directory
		return !e.l.fast || dir != nil && dir.Entries[0].Words.Load() != nil && !leadsTo(&dir.Entries[0], e.current())
	},
	"refused":           func(e *explorer) bool { return e.current().IsRefused(0) },
	"link":              func(e *explorer) bool { return e.current().hasMoves() },
	"bookings":          func(e *explorer) bool { return e.current().hasBookings() },
	"undo":              func(e *explorer) bool { return e.stoppedAt(hook.Undo) > 0 },
	"undo in a rebuild": func(e *explorer) bool { return e.stoppedAt(hook.Undo) > 0 && e.isFrozen() },
	"growth":            func(e *explorer) bool { return e.current().Len() > e.arrays[0].Len() },
	"key swept":         func(e *explorer) bool { return e.l.swept.Load() > 0 },
	"rival rates":       func(e *explorer) bool { return e.stoppedAt(hook.AddRate) > 1 },
	"rate in a rebuild": func(e *explorer) bool { return e.stoppedAt(hook.AddRate) > 0 && e.isFrozen() },
	"new base":          func(e *explorer) bool { return e.current().ruleSet.base > e.arrays[0].ruleSet.base },
	"stale plan": func(e *explorer) bool {
		return e.plans[0] != nil && e.plans[0].plan.Load().generation < e.current().rules().generation
	},
	"new edition": func(e *explorer) bool { return e.current().rules().begins > e.current().ruleSet.base },
	"two links":   func(e *explorer) bool { return e.current().hasMoves() && e.current().planned.moves.Len() > 1 },
	"wider slots": func(e *explorer) bool { return e.current().hasBookings() && !e.arrays[0].hasBookings() },
	"booked ahead": func(e *explorer) bool {
		return e.stoppedAt(hook.Commit) > 1 && e.booked() > e.lastUse()
	},
	"cancelled but booked": func(e *explorer) bool {
		last := &e.reservations[1]
		return last.cancelled != 0 && e.l.shards[0].cancels.Load() > 0 && e.booked() >= last.turn
	},
	"closed window": func(e *explorer) bool { return e.current().Word(slots.First).Load()&closedBit != 0 },
	"half a roll": func(e *explorer) bool {
		return e.current().Len() > 0 && e.current().Word(slots.First).Load()&closedBit != 0 && e.stoppedAt(hook.Commit) > 1
	},
}

func (e *explorer) current() *array { return e.l.shards[0].current.Load() }

func (e *explorer) isFrozen() bool {
	return e.current().Len() > 0 && e.current().Word(slots.First).Load()&slots.Frozen != 0
}

// booked returns the Unix time in the booked word of the first slot.
func (e *explorer) booked() int64 { return blockEnd(e.current().loadBooked(0)) }

// lastUse returns the Unix time of the last reservation that has been made.
func (e *explorer) lastUse() (last int64) {
	for i := range e.reservations {
		last = max(last, e.reservations[i].turn)
	}
	return last
}

func (e *explorer) stoppedAt(at hook.Point) (actors int) {
	for _, a := range e.cast {
		if a.at == at {
			actors++
		}
	}
	return actors
}

// A script is a scene without its rules, which hold three units.
type script struct {
	name        string
	keys        int
	preemptions int
	setUp       []sceneCall
	actors      [][]sceneCall
	reaches     []string
}

func inTurn(calls ...sceneCall) []sceneCall { return calls }

// apart gives each call a goroutine.
func apart(calls ...sceneCall) [][]sceneCall { return slices.Collect(slices.Chunk(calls, 1)) }

func (s script) play(t *testing.T, rules map[string][]Rule) { s.playScenes(t, rules, scene{}) }

// playStrict is play for calls that cannot meet a charge that is later undone.
func (s script) playStrict(t *testing.T, rules map[string][]Rule) {
	s.playScenes(t, rules, scene{strict: true})
}

// playInexact is play for calls whose refunds may be smaller when they overlap.
func (s script) playInexact(t *testing.T, rules map[string][]Rule) {
	s.playScenes(t, rules, scene{inexact: true})
}

func (s script) playScenes(t *testing.T, rules map[string][]Rule, like scene) {
	s.preemptions = min(s.preemptions+*morePreemptions, unbounded)
	for name, rules := range rules {
		for path, fast := range stagePaths {
			t.Run(s.name+"/"+name+"/"+path, func(t *testing.T) {
				missing := slices.Clone(s.reaches)
				sc := &scene{rules: rules, fast: fast, keys: s.keys, setUp: s.setUp, actors: s.actors, preemptions: s.preemptions, inexact: like.inexact, strict: like.strict}
				e := explore(t, sc, func(e *explorer) {
					missing = slices.DeleteFunc(missing, func(state string) bool { return rareStates[state](e) })
				})
				require.Empty(t, missing, "states never reached")
				t.Logf("%d schedules, %d states, %d outcomes", e.runs, len(e.visited), len(e.outcomes))
			})
		}
	}
}

// singleRules leaves out the leaky bucket, which differs only in Wait.
func singleRules() map[string][]Rule {
	r := stageRules(3)
	return map[string][]Rule{"token": {r["token"]}, "fixed": {r["fixed"]}, "sliding": {r["sliding"]}, "log": {r["log"]}}
}

var (
	takeOne, takeTwo = callTake(0, 1), callTake(0, 2)

	oneUsed     = inTurn(takeOne)
	oneAndIdle  = inTurn(takeOne, callTake(1, 1), callSettle(1, -1))
	otherKey    = inTurn(callTake(1, 1))
	aboutToGrow = inTurn(takeOne, callTake(1, 1), callTake(2, 1), callTake(3, 1))
	nextWindow  = callTick(80 * time.Minute)
	allExpired  = callTick(2 * time.Hour)
)

func TestInterleaveOneRule(t *testing.T) {
	commits, helps := []string{"rival commits"}, []string{"rival builders", "rival copies", "late copy"}
	for _, s := range []script{
		{"two callers", 1, unbounded, oneUsed, apart(takeTwo, callAllow()), commits},
		{"three callers", 1, unbounded, oneUsed, apart(takeOne, takeTwo, callAllow()), commits},
		{"new key twice", 2, unbounded, otherKey, apart(takeTwo, takeTwo), []string{"rival inserts"}},
		{"two new keys", 3, unbounded, otherKey, apart(takeOne, callTake(2, 1)), []string{"rival inserts"}},
		{"first key twice", 1, unbounded, nil, apart(takeTwo, takeTwo), []string{"rival builders", "rival inserts"}},
		{"Settle", 1, unbounded, inTurn(takeTwo), apart(takeTwo, callSettle(0, -1), callSettle(0, 1)), commits},
		{"Reset", 1, unbounded, oneUsed, [][]sceneCall{{takeTwo}, {callReset, takeOne}}, commits},
		{"batch", 1, unbounded, oneUsed, apart(callBatch(), callAllow()), commits},
		{"batch on a new key", 2, unbounded, otherKey, apart(callBatch(), callBatch()), []string{"rival inserts"}},
		{"batch and sweep", 2, 3, append(inTurn(takeOne), oneAndIdle...), apart(callBatch(), callSweep), helps},
		{"Block beside a block", 2, unbounded, inTurn(takeOne, callBlockOther), [][]sceneCall{{takeOne}, {callBlock, callAllow()}}, nil},
		{"Block", 1, 3, oneUsed, apart(takeOne, callBlock), helps},
		{"Take and sweep", 2, 3, oneAndIdle, apart(takeOne, callSweep), helps},
		{"Settle and sweep", 2, 3, oneAndIdle, apart(callSettle(0, -1), callSweep), helps},
		{"Reset and sweep", 2, 3, oneAndIdle, apart(callReset, callSweep), helps[:1]},
		{"Take and SetRules", 1, 3, oneUsed, apart(takeTwo, callRaise), helps},
		{"Take and growth", 5, 2, aboutToGrow, apart(takeOne, callTake(4, 1)), append(helps, "growth")},
		{"two callers and sweep", 2, 2, oneAndIdle, apart(takeOne, takeTwo, callSweep), helps},
		{"two callers and SetRules", 1, 2, oneUsed, apart(takeTwo, takeTwo, callRaise), helps},
		{"two callers and growth", 5, 1, aboutToGrow, apart(takeOne, takeTwo, callTake(4, 1)), []string{"late copy", "growth"}},
		{"three callers and sweep", 2, 1, oneAndIdle, apart(takeOne, takeOne, callAllow(), callSweep), []string{"late copy"}},
	} {
		s.play(t, singleRules())
	}
}

// Every schedule of a call and a rebuild takes too long to run for every rule, but
// a rebuild treats all one-word rules alike.
func TestInterleaveWholeRebuild(t *testing.T) {
	helps := []string{"rival builders", "rival copies", "late copy"}
	for _, s := range []script{
		{"sweep", 2, unbounded, oneAndIdle, apart(takeOne, callSweep), append(helps, "stale directory")},
		{"key swept", 1, unbounded, oneUsed, [][]sceneCall{{takeTwo}, {allExpired, callSweep}}, []string{"key swept"}},
		{"SetRules", 1, unbounded, oneUsed, apart(takeTwo, callRaise), helps},
	} {
		s.play(t, map[string][]Rule{"token": singleRules()["token"]})
	}
}

func TestInterleaveMovingClock(t *testing.T) {
	swept := []string{"key swept"}
	for _, s := range []script{
		{"two callers", 1, unbounded, inTurn(takeTwo), [][]sceneCall{{takeOne}, {nextWindow, takeTwo}}, []string{"rival commits"}},
		{"refund", 1, unbounded, inTurn(takeTwo), [][]sceneCall{{callSettle(0, -1)}, {nextWindow, takeOne}}, []string{"rival commits"}},
		{"known key swept", 1, 3, oneUsed, [][]sceneCall{{takeTwo}, {allExpired, callSweep}}, swept},
		{"first key swept", 1, 2, nil, [][]sceneCall{{takeTwo}, {takeTwo, allExpired, callSweep}}, swept},
		{"new key swept", 2, 3, otherKey, [][]sceneCall{{takeTwo}, {takeTwo, allExpired, callSweep}}, swept},
	} {
		s.play(t, singleRules())
	}
}

func TestInterleaveSlidingRoll(t *testing.T) {
	roll, due := []string{"half a roll"}, inTurn(takeTwo, nextWindow)
	for _, s := range []script{
		{"two callers", 1, unbounded, due, apart(takeOne, takeOne), roll},
		{"three callers", 1, 2, due, apart(takeOne, takeOne, callAllow()), roll},
		{"two callers and the clock", 1, 3, oneUsed, apart(takeOne, takeTwo, nextWindow), roll},
		{"late caller", 1, unbounded, inTurn(callTake(0, 3), nextWindow, takeOne), [][]sceneCall{{takeOne}, {callTick(time.Hour), takeOne}}, roll},
		{"two rolls", 1, 3, due, [][]sceneCall{{takeOne}, {takeOne, callTick(time.Hour), takeOne}}, roll},
		{"Reset", 1, unbounded, due, [][]sceneCall{{takeOne}, {callReset, takeOne}}, roll},
		{"SetRules", 1, 3, due, apart(takeOne, callRaise), []string{"rival copies"}},
	} {
		s.play(t, map[string][]Rule{"sliding": singleRules()["sliding"]})
	}
}

// The cost fits only because the previous window has faded, which is too much for the short path.
func TestInterleaveFadedWindow(t *testing.T) {
	half := inTurn(callTake(0, 8), callTick(90*time.Minute), takeTwo)
	for _, s := range []script{
		{"Take", 1, unbounded, half, [][]sceneCall{{takeOne}, {callTick(15 * time.Minute), takeOne}}, []string{"rival commits"}},
		{"Peek", 1, unbounded, half, [][]sceneCall{{callPeek}, {callTick(time.Hour), callTake(0, 4)}}, []string{"closed window"}},
	} {
		s.play(t, map[string][]Rule{"sliding": {stageRules(8)["sliding"]}})
	}
}

func TestInterleaveStackedRules(t *testing.T) {
	wide, tight := stageRules(8), stageRules(3)
	undo, across := []string{"undo"}, []string{"undo in a rebuild"}
	for _, s := range []script{
		{"two callers", 1, unbounded, oneUsed, apart(takeTwo, callAllow()), undo},
		{"three callers", 1, 2, oneUsed, apart(takeTwo, takeOne, callAllow()), undo},
		{"new key twice", 2, unbounded, otherKey, apart(takeTwo, takeTwo), undo},
		{"Take and sweep", 2, 3, oneAndIdle, apart(takeOne, callSweep), across},
		{"Take and SetRules", 1, 3, oneUsed, apart(takeOne, callRaise), across},
		{"two callers and sweep", 2, 2, oneAndIdle, apart(takeOne, takeTwo, callSweep), across},
	} {
		s.play(t, map[string][]Rule{
			"token+fixed": {wide["token"], tight["fixed"]},
			"sliding+log": {wide["sliding"], tight["log"]},
		})
	}
}

// Three rules are too many for the short path.
func TestInterleaveThreeRules(t *testing.T) {
	wide, tight := stageRules(8), stageRules(3)
	for _, s := range []script{
		{"two callers", 1, 3, oneUsed, apart(takeTwo, callAllow()), []string{"undo"}},
		{"three callers", 1, 2, oneUsed, apart(takeOne, takeOne, callAllow()), []string{"undo"}},
	} {
		s.play(t, map[string][]Rule{"token+calendar+fixed": {wide["token"], wide["calendar"], tight["fixed"]}})
	}
}

// Only the first rule's word is loaded before the clock is read. By that time, a later
// bucket may seem fuller than it is, and a charge younger.
func TestInterleaveLaterBucket(t *testing.T) {
	refill, refund := callTick(20*time.Minute), callSettle(0, -1)
	refused, commits := inTurn(callTake(0, 3), takeOne, refill), []string{"rival commits"}
	for _, s := range []script{
		{"denial", 1, unbounded, refused, [][]sceneCall{{takeOne}, {refill, takeOne}}, []string{"refused"}},
		{"Peek", 1, unbounded, refused, [][]sceneCall{{callPeek}, {refill, takeOne}}, []string{"refused"}},
		{"late refund", 1, unbounded, inTurn(takeTwo), [][]sceneCall{{refund}, {nextWindow, takeOne}}, commits},
		{"two refunds", 1, unbounded, inTurn(callTake(0, 3)), apart(refund, refund), commits},
		{"refund and sweep", 2, 2, append(inTurn(takeOne), oneAndIdle...), apart(refund, callSweep), []string{"rival builders"}},
	} {
		s.playStrict(t, map[string][]Rule{"fixed+token": {stageRules(8)["fixed"], stageRules(3)["token"]}})
	}
}

func TestInterleaveLeave(t *testing.T) {
	script{"against Take", 1, unbounded, oneUsed, apart(callLeave, takeOne), []string{"rival commits"}}.playStrict(t, singleRules())
}

func TestInterleaveStackedClaims(t *testing.T) {
	wide, tight := stageRules(8), stageRules(3)
	script{"against Take", 2, 3, inTurn(takeTwo, callTake(1, 2)), apart(callTakeAll(0, 1), callTake(1, 1)), []string{"undo"}}.
		play(t, map[string][]Rule{"token+log": {wide["token"], tight["log"]}, "log+token": {wide["log"], tight["token"]}})
}

func TestInterleaveTakeAll(t *testing.T) {
	oneLeft := inTurn(takeTwo, callTake(1, 2))
	for _, s := range []script{
		{"against Take", 2, unbounded, oneLeft, apart(callTakeAll(0, 1), callTake(1, 1)), []string{"undo"}},
		{"opposite orders", 2, 3, oneLeft, apart(callTakeAll(0, 1), callTakeAll(1, 0)), []string{"undo"}},
		{"SetRules", 2, 3, oneLeft, apart(callTakeAll(0, 1), callRaise), []string{"rival copies"}},
	} {
		s.play(t, singleRules())
	}
}

// planned returns a set-up that makes every plan, and then the calls. It ends with a Peek
// by each plan, since a plan that has yet to see the table's base has no fast path.
func planned(calls ...sceneCall) []sceneCall {
	peek := callOf("Peek", func(w *world) {
		for _, p := range w.plans {
			p.Peek(sceneKeys[0], 0)
		}
	})
	return slices.Concat(inTurn(callPlan(0), callPlan(1), callPlan(2)), calls, inTurn(peek))
}

func TestInterleavePlans(t *testing.T) {
	commits, helps := []string{"rival commits"}, []string{"rival builders", "rival copies"}
	for _, s := range []script{
		{"first plan", 1, 2, oneUsed, [][]sceneCall{{takeTwo}, {callPlan(0), callUnder(0, 2)}}, helps},
		{"two plans", 1, unbounded, planned(takeOne), apart(takeTwo, callUnder(0, 2)), commits},
		{"new key", 2, 3, planned(callTake(1, 1)), apart(takeTwo, callUnder(0, 3)), []string{"rival inserts"}},
		{"there and back", 1, 3, planned(takeOne), [][]sceneCall{{takeOne}, {callUnder(0, 1), callSettle(0, -1)}}, commits},
		{"Reset", 1, 3, planned(takeOne), [][]sceneCall{{takeTwo}, {callReset, callUnder(0, 1)}}, commits},
		{"sweep", 2, 2, planned(oneAndIdle...), apart(callUnder(0, 1), callSweep), helps},
		{"moving clock", 1, unbounded, planned(takeOne), [][]sceneCall{{takeOne}, {callTick(20 * time.Minute), takeOne}}, commits},
		{"next window", 1, 3, planned(takeTwo, nextWindow), [][]sceneCall{{takeOne}, {callTick(20 * time.Minute), callUnder(0, 1)}}, commits},
		{"late weight", 1, unbounded, planned(callTake(0, 3), nextWindow, callUnder(2, 1)), [][]sceneCall{{callUnder(2, 1)}, {callTick(20 * time.Minute), callUnder(2, 1)}}, commits},
	} {
		s.play(t, singleRules())
	}
}

// callWear leaves the array one move or detour short of a rebuild.
var callWear = callOf("wear", func(w *world) {
	a := w.l.shards[0].current.Load()
	a.planned.detours.Add(a.wearLeft())
})

func TestInterleaveChangesOfRate(t *testing.T) {
	rivals, moved := []string{"rival rates"}, inTurn(takeOne, callUnder(0, 1))
	withIdleKey := slices.Concat(moved, inTurn(callTake(1, 1), callReset1))
	for _, s := range []script{
		{"one rate twice", 1, unbounded, planned(takeOne), apart(callUnder(0, 1), callUnder(0, 2)), rivals},
		{"two rates", 1, unbounded, planned(takeOne), apart(callUnder(0, 1), callUnder(1, 2)), []string{"rival rates", "two links"}},
		{"first rate", 2, 3, planned(callTake(1, 1)), apart(callUnder(0, 1), callUnder(1, 2)), rivals},
		{"three callers", 1, 2, planned(moved...), apart(takeOne, callUnder(1, 1), callUnder(2, 2)), []string{"two links"}},
		{"refund", 1, 3, planned(moved...), apart(callSettle(0, -1), callUnder(1, 1)), []string{"two links"}},
		{"refund by the kernel", 1, unbounded, planned(takeTwo), apart(callSettle(0, -1), callUnder(1, 1)), []string{"rival commits"}},
		{"Reset", 1, 3, planned(moved...), [][]sceneCall{{callUnder(1, 2)}, {callReset, takeOne}}, []string{"two links"}},
		{"first move and sweep", 2, 3, planned(oneAndIdle...), apart(callUnder(0, 1), callSweep), []string{"rate in a rebuild"}},
		{"second move and sweep", 2, 3, planned(withIdleKey...), apart(callUnder(1, 1), callSweep), []string{"rate in a rebuild"}},
		{"two moves and sweep", 2, 2, planned(withIdleKey...), apart(callUnder(1, 1), callUnder(1, 1), callSweep), []string{"two links"}},
		{"moved key and sweep", 2, 3, planned(withIdleKey...), apart(callUnder(0, 1), callSweep), []string{"rival builders"}},
		{"refused before the move", 1, 3, planned(takeTwo, takeTwo, callUnder(0, 1), callSettle(0, -1)), apart(takeOne, callPeek), []string{"refused", "link"}},
		{"worn array", 1, 2, append(planned(moved...), callWear), apart(callUnder(0, 1), callUnder(1, 1)), []string{"rival builders"}},
	} {
		s.play(t, map[string][]Rule{"token": singleRules()["token"]})
	}
}

// A call that a window denies still moves the bucket to its faster rate. The label in
// the key's slot may be that rate already, if the key has moved away.
func TestInterleaveDenialUnderAFasterPlan(t *testing.T) {
	allow := sceneCall{"Allow(0) under plan 0", func(w *world) answer { return answer{denied: !w.plans[0].Allow(sceneKeys[0])} }}
	debt := callSettle(0, 1)
	for _, s := range []script{
		{"in its slot", 1, 2, planned(callTake(0, 3), debt, takeOne), apart(allow, allow), []string{"refused", "rival rates"}},
		{"moved away", 1, 2, planned(callUnder(0, 2), takeOne, debt, takeOne), apart(allow, allow), []string{"refused", "two links"}},
	} {
		s.playStrict(t, map[string][]Rule{"fixed+token": {stageRules(3)["fixed"], stageRules(8)["token"]}})
	}
}

// The bucket comes last, since an undo leaves a bucket at the rate of the call undone.
func TestInterleaveStackedPlans(t *testing.T) {
	wide, tight := stageRules(8), stageRules(3)
	for _, s := range []script{
		{"two plans", 1, 5, planned(takeOne), apart(takeTwo, callUnder(0, 2)), []string{"undo"}},
		{"first plan", 1, 2, oneUsed, apart(takeOne, callPlan(0)), []string{"undo in a rebuild"}},
		{"sweep", 2, 2, planned(oneAndIdle...), apart(takeOne, callSweep), []string{"undo in a rebuild"}},
	} {
		s.play(t, map[string][]Rule{"calendar+token": {wide["calendar"], tight["token"]}})
	}
}

func TestInterleaveCalendarEdge(t *testing.T) {
	edge, renewed := callTick(time.Hour), []string{"new edition"}
	for _, s := range []script{
		{"late caller", 1, unbounded, inTurn(takeTwo), [][]sceneCall{{takeOne}, {edge, takeTwo}}, renewed},
		{"late denial", 1, unbounded, inTurn(takeTwo, takeTwo), [][]sceneCall{{takeTwo}, {edge, takeTwo}}, renewed},
		{"two callers", 1, unbounded, inTurn(takeTwo, edge), apart(takeTwo, takeTwo), []string{"new edition", "rival commits"}},
		{"two edges", 1, 3, inTurn(takeTwo, edge), [][]sceneCall{{takeTwo}, {callTick(24 * time.Hour), takeTwo}}, renewed},
		{"new key", 2, 3, otherKey, [][]sceneCall{{takeTwo}, {edge, takeTwo}}, renewed},
		{"refund", 1, unbounded, inTurn(takeTwo), [][]sceneCall{{callSettle(0, -1)}, {edge, takeOne}}, renewed},
		{"sweep", 2, 2, oneAndIdle, [][]sceneCall{{callSweep}, {takeOne, edge, takeTwo}}, renewed},
		{"SetRules", 1, 2, inTurn(takeTwo), [][]sceneCall{{callRaise}, {edge, takeTwo}}, renewed},
		{"plans", 1, 2, planned(takeTwo), [][]sceneCall{{callUnder(0, 2)}, {edge, takeTwo, callUnder(0, 2)}}, []string{"stale plan"}},
		{"first plan", 1, 2, inTurn(takeTwo, edge), [][]sceneCall{{callPlan(0)}, {takeTwo, takeTwo}}, renewed},
	} {
		s.play(t, map[string][]Rule{"calendar": {stageRules(3)["calendar"]}})
	}
}

// A planned bucket's base is good for a day and a half.
func TestInterleaveNewBase(t *testing.T) {
	based, aging := []string{"new base"}, callTick(24*time.Hour)
	rebase := callOf("the sweeper's new base", func(w *world) { w.l.rebaseEarly() })
	for _, s := range []script{
		{"run out", 1, 2, planned(takeTwo), [][]sceneCall{{takeOne}, {callTick(48 * time.Hour), takeTwo}}, based},
		{"early", 1, 2, planned(takeOne, aging, takeTwo), apart(takeOne, rebase), []string{"new base", "rival builders"}},
		{"early and SetRules", 1, 1, planned(takeOne, aging, takeTwo), apart(takeTwo, rebase, callRaise), based},
	} {
		s.play(t, map[string][]Rule{"calendar+token": {stageRules(3)["calendar"], stageRules(3)["token"]}})
	}
}

func TestInterleaveReleases(t *testing.T) {
	commits, roll, copies := []string{"rival commits"}, []string{"half a roll"}, []string{"rival builders"}
	due, rolled := inTurn(takeTwo, nextWindow), inTurn(takeTwo, nextWindow, takeOne)
	early, late := callRelease(0, 1), callRelease(80*time.Minute, 1)
	for _, s := range []script{
		{"one window", 1, unbounded, inTurn(takeTwo), apart(early, early, takeTwo), commits},
		{"roll", 1, unbounded, due, apart(early, takeOne), roll},
		{"two in a roll", 1, 2, due, apart(early, early, takeOne), roll},
		{"two rollers", 1, 2, due, apart(early, takeOne, callAllow()), roll},
		{"late release", 1, 3, inTurn(takeTwo), [][]sceneCall{{early}, {nextWindow, takeOne}}, commits},
		{"both windows", 1, 3, rolled, apart(early, late, takeOne), commits},
		{"previous window twice", 1, unbounded, rolled, apart(early, early), commits},
		{"lapse", 1, 3, rolled, [][]sceneCall{{early}, {callTick(time.Hour), takeTwo}}, commits},
		{"sweep", 2, 2, slices.Concat(rolled, inTurn(callTake(1, 1), callReset1)), apart(early, callSweep), copies},
		{"SetRules", 1, 2, rolled, [][]sceneCall{{early, late}, {callRaise}}, copies},
		{"SetRules in a roll", 1, 1, due, apart(early, takeOne, callRaise), []string{"late copy"}},
		{"plans", 1, 3, planned(due...), apart(early, callUnder(0, 2)), roll},
	} {
		s.play(t, map[string][]Rule{"concurrent": {Concurrency(3, time.Hour)}})
	}
}

func reserve(i int, n int64) sceneCall { return callReserve(i, n, Never) }

var (
	callReset1 = callOf("Reset(1)", func(w *world) { w.l.Reset(sceneKeys[1]) })

	// oneQueued leaves reservation 1 waiting for its turn, and the slots widened.
	oneQueued = inTurn(reserve(0, 3), reserve(1, 2))
)

func bucketRules() map[string][]Rule {
	r := stageRules(3)
	return map[string][]Rule{"token": {r["token"]}, "leaky": {r["leaky"]}}
}

func TestInterleaveReservations(t *testing.T) {
	booked, wider := []string{"booked ahead"}, []string{"wider slots", "rival builders"}
	for _, s := range []script{
		{"two callers", 1, unbounded, oneQueued, apart(reserve(2, 1), reserve(3, 3)), booked},
		{"three callers", 1, 2, oneQueued, apart(reserve(2, 1), reserve(3, 2), reserve(4, 3)), booked},
		{"room for one", 1, unbounded, oneQueued, apart(callReserve(2, 3, 100*time.Minute), callReserve(3, 3, 100*time.Minute)), booked},
		{"first to queue", 1, 2, inTurn(takeTwo), apart(reserve(1, 2), reserve(2, 3)), wider},
		{"first to queue, beside a block", 2, 1, inTurn(takeTwo, takeTwo, callBlockOther), apart(reserve(1, 2), reserve(2, 3)), wider},
		{"first to queue and Settle", 1, 2, oneUsed, apart(reserve(1, 3), callSettle(0, 1)), wider},
		{"sweep", 2, 2, slices.Concat(oneQueued, inTurn(callTake(1, 1), callReset1)), apart(reserve(2, 3), callSweep), wider[1:]},
		{"plans", 1, 3, planned(oneQueued...), apart(reserve(2, 1), reserve(3, 3)), booked},
	} {
		s.play(t, bucketRules())
	}
}

func TestInterleaveCancel(t *testing.T) {
	unbooked, twoQueued := []string{"cancelled but booked"}, slices.Concat(oneQueued, inTurn(reserve(2, 1)))
	for _, s := range []script{
		{"Reserve", 1, unbounded, oneQueued, apart(callCancel(1), reserve(2, 1)), unbooked},
		{"there and back", 1, 3, oneQueued, [][]sceneCall{{reserve(2, 1), callCancel(1)}, {reserve(3, 1), callCancel(3)}}, []string{"booked ahead"}},
		{"past its time", 1, 3, inTurn(reserve(0, 3), reserve(1, 3)), [][]sceneCall{{callCancel(1)}, {callTick(100 * time.Minute), reserve(2, 1)}}, unbooked},
		{"two and Reserve", 1, 2, twoQueued, apart(callCancel(1), callCancel(2), reserve(3, 3)), []string{"rival commits"}},
		{"two and the same again", 1, 2, twoQueued, apart(callCancel(1), callCancel(2), reserve(3, 1)), []string{"rival commits"}},
	} {
		s.playInexact(t, bucketRules())
	}
	for _, s := range []script{
		{"twice", 1, unbounded, oneQueued, apart(callCancel(1), callCancel(1)), unbooked},
		{"sweep", 2, 2, slices.Concat(oneQueued, inTurn(callTake(1, 1), callReset1)), apart(callCancel(1), callSweep), unbooked},
	} {
		s.play(t, bucketRules())
	}
}

// A key that has been blocked is found through its shard, and any other through the directory.
func TestInterleaveRefundUnderAReservation(t *testing.T) {
	onceBlocked := inTurn(callOf("a short Block(0)", func(w *world) { _ = w.l.Block(sceneKeys[0], 1) }), callTick(1))
	calls := apart(callSettle(0, -1), reserve(2, 1))
	for _, s := range []script{
		{"directory", 1, 3, oneQueued, calls, []string{"bookings"}},
		{"shard", 1, 3, slices.Concat(oneQueued, onceBlocked), calls, []string{"bookings"}},
	} {
		s.play(t, map[string][]Rule{"token": singleRules()["token"]})
	}
}

// A reservation's turn may rest on a charge that is then undone.
func TestInterleaveUndoUnderAReservation(t *testing.T) {
	one := TokenBucket(1, time.Hour, 1)
	widened := inTurn(reserve(0, 1), reserve(1, 1), callTick(2*time.Hour))
	take := asUse(2, 1, takeOne)
	script{"Take", 1, unbounded, widened, apart(take, reserve(3, 1)), []string{"undo"}}.
		playInexact(t, map[string][]Rule{"two buckets": {one, one.Named("second")}})

	known := append(slices.Clone(widened), callTake(1, 1), callOf("a refund", func(w *world) {
		w.l.Settle(sceneKeys[1], Decision{Allowed: true, UnixNano: w.clock.Now().UnixNano()}, -1)
	}))
	script{"TakeAll", 2, 3, known, [][]sceneCall{{asUse(2, 1, callTakeAll(0, 1))}, {callTake(1, 1), reserve(3, 1)}}, []string{"undo"}}.
		playInexact(t, map[string][]Rule{"token": {one}})
}

// Two reservations may reach one bucket in one order, and the next in the other.
func TestInterleaveStackedReservations(t *testing.T) {
	slow, fast := TokenBucket(1, time.Hour, 1), TokenBucket(1, 50*time.Minute, 1)
	queued, commits := inTurn(reserve(0, 1), reserve(1, 1)), []string{"rival commits"}
	for _, s := range []script{
		{"first to queue", 1, 2, queued[:1], apart(reserve(2, 1), reserve(3, 1)), commits},
		{"idle key", 1, 3, append(slices.Clone(queued), callTick(2*time.Hour)), apart(reserve(2, 1), reserve(3, 1)), commits},
		{"three callers", 1, 1, queued, apart(reserve(2, 1), reserve(3, 1), reserve(4, 1)), commits},
		{"room for one", 1, 3, queued, apart(callReserve(2, 1, 2*time.Hour), callReserve(3, 1, 2*time.Hour)), commits},
		{"Cancel", 1, 3, queued, apart(callCancel(1), reserve(2, 1)), commits},
	} {
		s.playInexact(t, map[string][]Rule{
			"slow+fast":  {slow, fast},
			"fast+slow":  {fast, slow},
			"leaky+slow": {LeakyBucket(1, 50*time.Minute, 1), slow},
		})
	}
}

func TestInterleavePruningLosesNothing(t *testing.T) {
	for name, rules := range singleRules() {
		sc := scene{rules: rules, fast: true, keys: 1, setUp: oneUsed, actors: apart(takeOne, takeTwo, callRaise), preemptions: 2}
		pruned := explore(t, &sc, func(*explorer) {})
		sc.unpruned = true
		all := explore(t, &sc, func(*explorer) {})
		require.Equal(t, all.outcomes, pruned.outcomes, name)
		require.Less(t, pruned.runs, all.runs, name)
	}
}
