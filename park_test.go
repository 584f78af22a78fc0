//go:build weirhooks

package weir

import (
	"context"
	"fmt"
	"math"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

const parkLimit = 200

// A parking is one call, stopped on its way while others use the same key.
type parking struct {
	t        *testing.T
	l, other *Limiter   // other has a ceiling for TakeAll
	plans    []*Limiter // of l; if there are any, they take the key "k" by turns
	turn     int
	charged  int64 // units on the key "k" in l, by calls that have returned
	joint    int64 // and in other
	keys     int   // bystanders, with one unit each
	log      []string
	clock    *stageClock
	taken    Decision        // for the stopped call to release
	queued   Reservation     // for it to cancel
	turns    []time.Duration // of the reservations on "k" that stand
}

func (p *parking) caller() *Limiter {
	if len(p.plans) == 0 {
		return p.l
	}
	p.turn++
	return p.plans[p.turn/2%len(p.plans)] // twice each, since the fast path needs the caller's rate
}

// addPlan adds a plan with l's capacities, whose buckets have a rate of their own.
func (p *parking) addPlan() {
	rules := p.l.Rules()
	for i := range rules {
		if rules[i].Burst > 0 {
			rules[i].Limit += int64(1 + len(p.plans))
		}
	}
	plan, err := p.l.WithRules(rules...)
	require.NoError(p.t, err)
	p.plans = append(p.plans, plan)
}

func (p *parking) take(n int64) Decision {
	d := p.caller().Take("k", n)
	if d.Allowed {
		p.charged += n
	}
	return d
}

func (p *parking) takeAll() bool {
	d, err := TakeAll(context.Background(), Claim{Backend: p.other, Key: "k", N: 1}, Claim{Backend: p.caller(), Key: "k", N: 1})
	if d.Allowed {
		p.charged++
		p.joint++
	}
	return err == nil && d.Allowed
}

func (p *parking) array() *array { return p.l.shards[0].current.Load() }

func (p *parking) addKey() bool {
	p.keys++
	return p.l.Allow(strconv.Itoa(p.keys))
}

// addIdleKey leaves something for a sweep to drop.
func (p *parking) addIdleKey() { p.l.Settle("idle", p.l.Take("idle", 1), -1) }

func (p *parking) fill() {
	for p.array().Count() < p.array().GrowAt() {
		p.addKey()
	}
}

func (p *parking) known() { p.takeAll(); p.addKey() }

// A parkedCall is a call to stop, after its set-up.
type parkedCall struct{ setUp, call func(p *parking) }

var parkedCalls = map[string]parkedCall{
	"first key":   {func(*parking) {}, func(p *parking) { p.take(2) }},
	"new key":     {func(p *parking) { p.addKey() }, func(p *parking) { p.take(2) }},
	"growing":     {func(p *parking) { p.addKey(); p.fill() }, func(p *parking) { p.take(2) }},
	"Take":        {(*parking).known, func(p *parking) { p.take(2) }},
	"Peek":        {(*parking).known, func(p *parking) { p.l.Peek("k", 1) }},
	"TakeAll":     {(*parking).known, func(p *parking) { p.takeAll() }},
	"new TakeAll": {func(p *parking) { p.addKey() }, func(p *parking) { p.takeAll() }},
	"Settle": {(*parking).known, func(p *parking) {
		if d := p.take(2); d.Allowed {
			p.l.Settle("k", d, -1)
			p.charged--
		}
	}},
	"Sweep":    {func(p *parking) { p.known(); p.addIdleKey() }, func(p *parking) { p.l.Sweep() }},
	"SetRules": {(*parking).known, func(p *parking) { _ = p.l.Rebuild() }},
	"Block":    {(*parking).known, func(p *parking) { _ = p.l.Block("blocked", time.Hour) }},
	"Reset":    {func(p *parking) { p.known(); p.l.Allow("reset") }, func(p *parking) { p.l.Reset("reset") }},
}

// onPlans returns a set-up that makes three plans, and then takes n times by turns.
func onPlans(n int) func(p *parking) {
	return func(p *parking) {
		for range 3 {
			p.addPlan()
		}
		p.addKey()
		for p.turn = -1; n > p.turn+1; {
			p.take(1)
		}
	}
}

var parkedPlanCalls = map[string]parkedCall{
	"first plan":  {(*parking).known, (*parking).addPlan},
	"first rate":  {onPlans(0), func(p *parking) { p.take(2) }},
	"same rate":   {onPlans(1), func(p *parking) { p.take(2) }},
	"second rate": {onPlans(2), func(p *parking) { p.take(2) }},
	"third rate":  {onPlans(4), func(p *parking) { p.takeAll() }},
}

// meanwhile is what others do while the call is stopped. Each reports whether
// all went as it should.
var meanwhile = map[string]func(p *parking) bool{
	"calls": (*parking).calls,
	"rebuilds": func(p *parking) bool {
		ok := p.calls()
		for slots := p.array().Len(); ok && p.array().Len() <= slots && p.keys < 40; {
			ok = p.addKey()
		}
		p.addIdleKey()
		before := p.array()
		p.l.Sweep()
		return ok && p.array() != before && p.calls()
	},
	"drain": func(p *parking) bool {
		for p.charged <= parkLimit && (p.take(16).Allowed || p.take(1).Allowed) {
			continue
		}
		return p.charged >= parkLimit-2 // the stopped call may hold two
	},
}

func (p *parking) calls() bool {
	d := p.take(3)
	p.l.Settle("k", d, -1)
	p.charged--
	return d.Allowed && p.take(1).Allowed && p.takeAll() && p.l.Peek("k", 1).Allowed
}

// finishes runs work on another goroutine, and fails if that is held up.
func finishes(t *testing.T, work func() bool, where any) {
	done := make(chan bool, 1)
	go func() { done <- work() }()
	select {
	case ok := <-done:
		require.True(t, ok, "others got wrong answers: %v", where)
	case <-time.After(10 * time.Second):
		t.Fatalf("others made no progress: %v", where)
	}
}

// run stops the call after that many steps, and again the first time that it
// comes to each other point, so that its recovery is stopped too. It reports
// false if the call ended sooner.
func (p *parking) run(s *stage, a *actor, skip int, others func(*parking) bool, parked map[hook.Point]int) bool {
	var seen uint32
	for steps := 0; s.step(a) != pointIdle; steps++ {
		if steps > 100_000 {
			p.t.Fatalf("the call made no progress: %v", p.log)
		}
		if steps >= skip && seen>>a.at&1 == 0 {
			seen |= 1 << a.at
			parked[a.at]++
			p.log = append(p.log, fmt.Sprintf("step %d (%s)", steps, pointNames[a.at]))
			finishes(p.t, func() bool { return others(p) }, p.log)
		}
	}
	return seen != 0
}

func (p *parking) requireTotals() {
	used := func(l *Limiter, key string, want int64) {
		for _, d := range l.Usage(key) {
			if got := d.Limit - d.Remaining; got != want {
				p.t.Fatalf("wrong total: rule %d holds %d units of key %q, want %d: %v", d.RuleIndex, got, key, want, p.log)
			}
		}
	}
	if err := checkTable(p.l); err != nil {
		p.t.Fatalf("wrong table: %v: %v", err, p.log)
	}
	used(p.l, "k", p.charged)
	used(p.other, "k", p.joint)
	used(p.l, "reset", 0)
	for i := range p.keys {
		used(p.l, strconv.Itoa(i+1), 1)
	}
}

func TestParkedCallStopsNobody(t *testing.T) {
	one, wide := stageRules(parkLimit), stageRules(2*parkLimit)
	sets := map[string][]Rule{
		"stacked words": {wide["token"], wide["sliding"], one["fixed"]},
		"stacked logs":  {wide["log"], wide["leaky"], one["log"]},
	}
	for name, r := range one {
		sets[name] = []Rule{r}
	}
	for name, rules := range sets {
		for path, fast := range stagePaths {
			t.Run(name+"/"+path, func(t *testing.T) {
				parked := parkEverywhere(t, parkedCalls, rules, fast)
				hasLogs := rules[0].Algorithm == AlgorithmSlidingLog
				for at, name := range pointNames {
					ofLogs := at == hook.LogAppend || at == hook.FreezeLog
					// The ceiling of TakeAll has a directory even if the rules are logs.
					ofShortcuts := at == hook.ReadDirectory || at == hook.LockDirectory || at == hook.WriteDirectory
					if at != hook.Anchor && at != hook.AddRate && (!ofLogs || hasLogs) && (!ofShortcuts || fast && slots.HasDirectory) {
						require.Positive(t, parked[at], "no call was parked at %s", name)
					}
				}
			})
		}
	}
}

func TestParkedPlanStopsNobody(t *testing.T) {
	one, wide := stageRules(parkLimit), stageRules(2*parkLimit)
	for name, rules := range map[string][]Rule{
		"token":         {one["token"]},
		"stacked words": {wide["calendar"], wide["leaky"], one["sliding"]},
		"log+token":     {wide["log"], one["token"]},
	} {
		for path, fast := range stagePaths {
			if fast && rules[0].Algorithm == AlgorithmSlidingLog {
				continue // logs have only the general path
			}
			t.Run(name+"/"+path, func(t *testing.T) {
				parked := parkEverywhere(t, parkedPlanCalls, rules, fast)
				requireParkedAt(t, parked, hook.AddRate, hook.Commit, hook.Undo, hook.Copy, hook.Publish)
			})
		}
	}
}

// holdsUnits returns a set-up that takes two units of "k", and lets d pass. If rolled is
// set, a further call then moves the key to the new window.
func holdsUnits(d time.Duration, rolled bool) func(p *parking) {
	return func(p *parking) {
		p.addKey()
		p.taken = p.take(2)
		if p.clock.Add(int64(d)); rolled {
			p.take(1)
		}
	}
}

func TestParkedReleaseStopsNobody(t *testing.T) {
	release := func(p *parking) { p.l.Settle("k", p.taken, -2); p.charged -= 2 }
	calls := map[string]parkedCall{
		"same window":     {holdsUnits(0, false), release},
		"before the roll": {holdsUnits(time.Hour, false), release},
		"after the roll":  {holdsUnits(time.Hour, true), release},
		"the roll":        {holdsUnits(time.Hour, false), func(p *parking) { p.take(2) }},
	}
	for path, fast := range stagePaths {
		t.Run(path, func(t *testing.T) {
			parked := parkEverywhere(t, calls, []Rule{Concurrency(parkLimit, time.Hour)}, fast)
			requireParkedAt(t, parked, hook.Load, hook.Commit)
		})
	}
}

// reserve makes a reservation on "k" that will stand.
func (p *parking) reserve() bool {
	r := p.l.Reserve("k", 1, Never)
	p.turns = append(p.turns, r.Delay())
	return r.OK()
}

func (p *parking) reserves() bool {
	cancelled := p.l.Reserve("k", 1, Never)
	cancelled.Cancel()
	return cancelled.OK() && p.reserve() && p.reserve() && !p.l.Allow("k")
}

func (p *parking) requireOwnTurns() {
	p.reserve()
	slices.Sort(p.turns)
	for i, turn := range p.turns[1:] {
		if turn-p.turns[i] < time.Hour {
			p.t.Fatalf("wrong total: the turns are %v: %v", p.turns, p.log)
		}
	}
	if err := checkTable(p.l); err != nil {
		p.t.Fatalf("wrong table: %v: %v", err, p.log)
	}
}

func TestParkedReservationStopsNobody(t *testing.T) {
	reserve := func(p *parking) { p.reserve() }
	queued := func(p *parking) { p.reserve(); p.queued = p.l.Reserve("k", 1, Never) }
	calls := map[string]parkedCall{
		"first key":      {func(*parking) {}, reserve},
		"first to queue": {func(p *parking) { p.l.Allow("k"); p.turns = []time.Duration{0} }, reserve},
		"Reserve":        {queued, reserve},
		"Cancel":         {queued, func(p *parking) { p.queued.Cancel() }},
	}
	works := map[string]func(p *parking) bool{
		"calls": (*parking).reserves,
		"rebuilds": func(p *parking) bool {
			ok := p.reserves()
			p.addIdleKey()
			before := p.array()
			p.l.Sweep()
			return ok && p.array() != before && p.reserves()
		},
	}
	hourly := TokenBucket(1, time.Hour, 1)
	for name, rules := range map[string][]Rule{
		"token":   {hourly},
		"leaky":   {LeakyBucket(1, time.Hour, 1)},
		"stacked": {TokenBucket(1, 50*time.Minute, 1), hourly},
	} {
		for path, fast := range stagePaths {
			t.Run(name+"/"+path, func(t *testing.T) {
				parked := parkAmong(t, calls, works, (*parking).requireOwnTurns, rules, fast)
				requireParkedAt(t, parked, hook.Commit, hook.Freeze, hook.Copy, hook.Publish)
			})
		}
	}
}

// queueUp makes a waiter for all of "k", and returns a function that makes it give up.
func (p *parking) queueUp() (giveUp func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- p.l.Wait(ctx, "k", parkLimit) }()
	finishes(p.t, func() bool {
		for p.l.shards[0].queues.Load() == 0 {
			runtime.Gosched()
		}
		p.l.queues.serve(p.l.tag("k")) // which returns once the waiter has let go of the queue
		return true
	}, "Wait")
	return func() {
		cancel()
		require.ErrorIs(p.t, <-done, context.Canceled, "wrong total: the waiter did not give up")
	}
}

// A queue that comes or goes while a rebuild holds the shard's directory entry leaves the
// entry to that rebuild.
func TestParkedRebuildFollowsQueues(t *testing.T) {
	needDirectory(t)
	s := newStage(t)
	a, parked := s.newActor(), map[hook.Point]int{}
	for _, comes := range []bool{true, false} {
		for skip, stopped := 0, true; stopped; skip++ {
			config := Config{Rules: []Rule{stageRules(parkLimit)["token"]}, MaxKeys: 1000, Clock: new(stageClock)}
			p := &parking{t: t, l: newLimiter(config, true), other: newLimiter(config, true)}
			p.take(1)
			p.addIdleKey()
			var giveUp func()
			change := func() { giveUp = p.queueUp() }
			if !comes {
				change()
				change = giveUp
			}
			a.call = p.l.Sweep
			stopped = false
			for steps := 0; s.step(a) != pointIdle; steps++ {
				if steps == skip {
					stopped = true
					parked[a.at]++
					change()
				}
			}
			if !stopped {
				change()
			}
			if comes {
				require.False(t, p.l.Allow("k"), "wrong total: Allow took a waiter's unit, after step %d", skip)
				giveUp()
			}
			p.requireTotals()
		}
	}
	requireParkedAt(t, parked, hook.Publish, hook.LockDirectory, hook.WriteDirectory)
}

func requireParkedAt(t *testing.T, parked map[hook.Point]int, points ...hook.Point) {
	for _, at := range points {
		require.Positive(t, parked[at], "no call was parked at %s", pointNames[at])
	}
}

// parkEverywhere stops each call at each of its steps, and counts the stops.
func parkEverywhere(t *testing.T, calls map[string]parkedCall, rules []Rule, fast bool) map[hook.Point]int {
	return parkAmong(t, calls, meanwhile, (*parking).requireTotals, rules, fast)
}

// parkAmong is parkEverywhere with other work for the rest, and another final check.
func parkAmong(t *testing.T, calls map[string]parkedCall, works map[string]func(*parking) bool, check func(*parking), rules []Rule, fast bool) map[hook.Point]int {
	s, parked := newStage(t), map[hook.Point]int{}
	a := s.newActor()
	for name, c := range calls {
		for work, others := range works {
			for skip, stopped := 0, true; stopped; skip++ {
				clock := new(stageClock)
				config := Config{Rules: rules, MaxKeys: 1000, Clock: clock}
				p := &parking{t: t, l: newLimiter(config, fast), clock: clock, log: []string{name, work}}
				config.Rules = []Rule{FixedWindow(parkLimit, time.Hour)}
				p.other = newLimiter(config, fast)
				c.setUp(p)
				a.call = func() { c.call(p) }
				stopped = p.run(s, a, skip, others, parked)
				require.True(t, stopped || skip > 0, "%s reached no point", name)
				check(p)
			}
		}
	}
	return parked
}

// The words of one array with the size of the next would lead out of bounds.
func TestParkedDirectoryReaderMixesNoArrays(t *testing.T) {
	needDirectory(t)
	l, current := oneShard(1000)
	l.Allow("k")
	s := newStage(t)
	a := s.newActor()
	var e entry
	a.call = func() { e = lookupGeneric(l.table, "k") }
	require.Equal(t, hook.ReadDirectory, s.step(a))
	for i, slots := 0, current().Len(); current().Len() == slots; i++ {
		l.Allow(strconv.Itoa(i))
	}
	for s.step(a) != pointIdle {
		continue
	}
	require.True(t, e.rules == nil && e.t == 0 && reflect.ValueOf(e.slot).IsZero(), "wrong entry: it went on with an old array")
}

// The TSC runs at 2 GHz. An anchor is stopped as it starts the measurement
// of the rate, as it ends that, and as it renews a calibration.
func TestParkedAnchorStopsNobody(t *testing.T) {
	for before := range 3 {
		var c tsc.Clock
		now := int64(1e9)
		ticks := func() uint64 { return 2 * uint64(now) }
		anchor := func() {
			now += tsc.CalibrateFor
			c.Anchor(ticks, func() int64 { return now })
		}
		isRight := func() bool {
			cal := c.Calibration.Load()
			if cal == nil {
				return false
			}
			got, trusted := cal.Convert(ticks())
			return trusted && got <= now && got > now-tsc.MaxLag
		}
		for range before {
			anchor()
		}
		s := newStage(t)
		a := s.newActor()
		a.call = anchor
		require.Equal(t, hook.Anchor, s.step(a))
		finishes(t, func() bool {
			for range 3 {
				anchor()
			}
			return isRight()
		}, before)
		require.Equal(t, pointIdle, s.step(a))
		require.True(t, isRight(), "a late anchor spoilt the clock, after %d others", before)
	}
}

func TestCallParkedInBuiltInClockStopsNobody(t *testing.T) {
	p := &parking{t: t}
	config := Config{Rules: []Rule{TokenBucket(1, 24*time.Hour, parkLimit)}, MaxKeys: 1000}
	p.l, p.other = newLimiter(config, true), newLimiter(config, true)
	if !p.l.Stats().TSC {
		t.Skip("the built-in clock does not use the TSC here")
	}
	s := newStage(t)
	a := s.newActor()
	a.call = func() { // a reading that is interrupted stores no anchor
		p.l.clock.tsc.Origin.Store(nil)
		p.l.clock.tsc.Calibration.Store(nil)
		p.l.Peek("k", 1)
	}
	for steps := 0; s.step(a) != hook.Anchor; steps++ {
		require.Less(t, steps, 100_000, "no call was parked at anchor")
	}
	finishes(t, func() bool { return meanwhile["rebuilds"](p) }, "anchor")
	for s.step(a) != pointIdle {
		continue
	}
	p.requireTotals()
}

// atEachStep stops a call once at each of its steps. For each, prepare returns the call, what
// others do while it is stopped, and a final check.
func atEachStep(t *testing.T, prepare func() (call, others func(), check func(step int))) {
	s := newStage(t)
	a := s.newActor()
	for skip := 0; ; skip++ {
		call, others, check := prepare()
		steps := 0
		for a.call = call; s.step(a) != pointIdle; steps++ {
			if steps == skip {
				others()
			}
		}
		if steps <= skip {
			require.Positive(t, skip, "the call reached no point")
			return
		}
		check(skip)
	}
}

// twoShards returns a limiter, and a claim of one unit in each of its shards. Each key has used one.
func twoShards(t *testing.T, clock *stageClock, rule Rule) (*Limiter, []Claim) {
	l := newLimiter(Config{Rules: []Rule{rule}, MaxKeys: 2048, Clock: clock}, true)
	require.Len(t, l.shards, 2)
	l.hasher = sceneHasher
	var claims []Claim
	for i := 0; len(claims) < 2; i++ {
		if key := strconv.Itoa(i); l.shard(l.tag(key)).number == len(claims) {
			require.True(t, l.Allow(key))
			claims = append(claims, Claim{Backend: l, Key: key, N: 1})
		}
	}
	return l, claims
}

func TestParkedClaimsAreRefundedAcrossAnEdge(t *testing.T) {
	for name, apart := range map[string]bool{"one limiter": false, "two limiters": true} {
		t.Run(name, func(t *testing.T) {
			atEachStep(t, func() (call, others func(), check func(int)) {
				clock, rule := new(stageClock), FixedWindow(9, time.Hour)
				_, claims := twoShards(t, clock, rule)
				if _, more := twoShards(t, clock, rule); apart {
					claims[1] = more[1]
				}
				clock.Add(int64(time.Hour - 1))
				var d Decision
				call = func() { d, _ = TakeAll(context.Background(), claims...) }
				others = func() { clock.Add(2) }
				return call, others, func(step int) {
					require.True(t, d.Allowed)
					for i, c := range claims {
						l := c.Backend.(*Limiter)
						l.Settle(c.Key, d, -1)
						require.EqualValues(t, 9, l.Peek(c.Key, 1).Remaining, "wrong total for claim %d, stopped at step %d", i, step)
					}
				}
			})
		})
	}
}

func TestParkedClaimsOnOneLimiterShareATime(t *testing.T) {
	atEachStep(t, func() (call, others func(), check func(int)) {
		clock := new(stageClock)
		_, claims := twoShards(t, clock, TokenBucket(1, time.Hour, 9))
		each := make([]Decision, 2)
		call = func() { _, _ = TakeEach(context.Background(), each, claims...) }
		return call, func() { clock.Add(1) }, func(step int) {
			require.True(t, each[0].Allowed && each[0].UnixNano == each[1].UnixNano, "wrong total: %+v, stopped at step %d", each, step)
		}
	})
}

// The first claim's time may be from before the second one's key was swept.
func TestParkedClaimsUseNoSweptKeyEarly(t *testing.T) {
	atEachStep(t, func() (call, others func(), check func(int)) {
		clock := new(stageClock)
		l, claims := twoShards(t, clock, FixedWindow(2, time.Hour))
		require.True(t, l.Allow(claims[1].Key))
		each := make([]Decision, 2)
		var d Decision
		call = func() { d, _ = TakeEach(context.Background(), each, claims...) }
		others = func() {
			clock.Add(int64(time.Hour))
			s, now, tag := &l.shards[1], clock.Now().UnixNano(), l.tag(claims[1].Key)
			s.current.Load().request.sweepTo.Store(now - minTime)
			l.makeRoom(tag, s.current.Load(), now)
			require.EqualValues(t, 1, l.swept.Load())
			a := s.current.Load()
			l.insert(a, tag, a.Home(tag)) // as by a caller that has yet to charge it
		}
		return call, others, func(step int) {
			require.False(t, d.Allowed && each[1].Time().Before(clock.Now()), "wrong total: a full window took more, stopped at step %d", step)
		}
	})
}

// While SetRules is under way, two shards count their times from different bases.
func TestParkedSetRulesLeavesClaimsTheirTime(t *testing.T) {
	mixed := 0
	atEachStep(t, func() (call, others func(), check func(int)) {
		clock := new(stageClock)
		l, claims := twoShards(t, clock, TokenBucket(1, time.Hour, 9))
		clock.Add(int64(time.Minute))
		each := make([]Decision, 2)
		others = func() {
			if l.shards[0].current.Load().ruleSet.base != l.shards[1].current.Load().ruleSet.base {
				mixed++
			}
			_, _ = TakeEach(context.Background(), each, claims...)
		}
		return func() { _ = l.Rebuild() }, others, func(step int) {
			for i, d := range each {
				require.True(t, d.Allowed && d.Time().Equal(clock.Now()), "wrong total: claim %d got %+v at step %d", i, d, step)
			}
		}
	})
	require.Positive(t, mixed)
}

// The first plan gives one shard after another a new base, and its numbers fit only that.
func TestParkedPlanLeavesLaterShardsTheirRules(t *testing.T) {
	mixed := 0
	atEachStep(t, func() (call, others func(), check func(int)) {
		clock, rule := new(stageClock), FixedWindow(9, time.Hour)
		l, claims := twoShards(t, clock, rule)
		clock.Add(int64(50 * time.Minute))
		others = func() {
			if l.shards[0].current.Load().ruleSet.planned != l.shards[1].current.Load().ruleSet.planned {
				mixed++
			}
			for _, c := range claims {
				l.Allow(c.Key)
			}
		}
		return func() { _, _ = l.WithRules(rule) }, others, func(step int) {
			for _, c := range claims {
				require.EqualValues(t, 7, l.Peek(c.Key, 1).Remaining, "wrong total, stopped at step %d", step)
			}
		}
	})
	require.Positive(t, mixed)
}

// A call whose TSC trails may load a count of the next day, which here is an hour longer.
func TestParkedCallBehindACalendarEdgeCountsInTheNewDay(t *testing.T) {
	zone, err := time.LoadLocation("America/New_York")
	if err != nil {
		t.Skip("this machine has no time zones")
	}
	edge, late := time.Date(2027, time.November, 7, 0, 0, 0, 0, zone), 0
	atEachStep(t, func() (call, others func(), check func(int)) {
		clock := new(stageClock)
		clock.Add(int64(edge.Sub(clock.Now()) - 1))
		l := newLimiter(Config{Rules: []Rule{Calendar(9, Day, zone)}, MaxKeys: 100, Clock: clock}, false)
		l.Allow("k")
		trailing := &tsc.Calibration{Trusted: math.MaxUint64}
		trailing.Offset.Store(clock.Now().UnixNano())
		l.clock.tsc.Calibration.Store(trailing)
		others = func() {
			l.clock.tsc.Calibration.Store(nil)
			clock.Add(1)
			l.Take("k", 2)
			l.clock.tsc.Calibration.Store(trailing)
		}
		var d Decision
		return func() { d = l.Take("k", 1) }, others, func(step int) {
			if d.Remaining == 6 {
				late++
				require.True(t, d.Time().Equal(edge) && d.ResetAfter.Round(time.Second) == 25*time.Hour, "wrong total: %+v, stopped at step %d", d, step)
			}
			require.EqualValues(t, 6, l.Peek("k", 1).Remaining, "wrong total, stopped at step %d", step)
		}
	})
	require.Positive(t, late)
}

// countTicks makes l's TSC tell a Unix time and half a nanosecond more for each tick. It skips
// the test in a build that has no TSC.
func countTicks(t *testing.T, l *Limiter, from int64) {
	if needDirectory(t); tsc.Read() == 0 {
		t.Skip("this build has no TSC")
	}
	cal := &tsc.Calibration{Rate: 1 << 63, Trusted: math.MaxUint64}
	cal.Offset.Store(from)
	l.clock.tsc.Calibration.Store(cal)
}

// The claims of one request share a reading of the TSC, however long the caller has stood since.
func TestParkedTicksAreShared(t *testing.T) {
	needDirectory(t)
	clock := new(stageClock)
	l := newLimiter(Config{Rules: []Rule{FixedWindow(9, time.Hour)}, MaxKeys: 100, Clock: clock}, true)
	keys := []string{"k", strings.Repeat("k", keyhash.BlockSize+1)}
	for _, key := range keys {
		l.Allow(key)
	}
	for _, key := range keys {
		require.NotPanics(t, func() {
			var ticks uint64
			l.clock.tsc.Calibration.Store(nil)
			require.NotNil(t, lookupAt(l.table, &key, &ticks).rules, "wrong entry without a calibration")
		}, "wrong entry")
		before := tsc.ReadOrdered()
		countTicks(t, l, clock.Now().UnixNano())
		var ticks uint64
		first := lookupAt(l.table, &key, &ticks)
		require.Greater(t, ticks, before/2, "wrong entry: it left no reading")
		require.EqualValues(t, ticks/2, first.t, "wrong entry: it left another reading than it used")
		ticks = 2000
		require.EqualValues(t, 1000, lookupAt(l.table, &key, &ticks).t, "wrong entry: it did not use the reading")
		require.Equal(t, l.tag(key), first.tag(), "wrong entry")
	}
}

// A time from before a calendar's edge must not be charged to the window after it.
func TestParkedTicksReachNoLaterEdition(t *testing.T) {
	clock, key := new(stageClock), "k"
	l := newLimiter(Config{Rules: []Rule{stageRules(3)["calendar"]}, MaxKeys: 100, Clock: clock}, true)
	start := clock.Now().UnixNano()
	l.Allow(key)
	before := l.arrayOf(l.tag(key))
	clock.Add(int64(time.Hour))
	l.Allow(key)
	require.Same(t, before, l.arrayOf(l.tag(key)), "the edge caused a rebuild")
	countTicks(t, l, start)
	for at, found := range map[time.Duration]bool{time.Hour - 1: false, time.Hour: true} {
		ticks := 2 * uint64(at)
		require.Equal(t, found, lookupAt(l.table, &key, &ticks).rules != nil, "wrong entry at %v", at)
	}
}

type standingClock time.Time

func (c standingClock) Now() time.Time { return time.Time(c) }

func TestParkedCopierRestoresNothingAfterAMove(t *testing.T) {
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
