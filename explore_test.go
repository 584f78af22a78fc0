//go:build weirhooks

package weir

import (
	"cmp"
	"iter"
	"os/exec"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
)

// The first part of this file is what the parking and interleaving tests share. The hook is
// global, so none of them runs in parallel.

var pointNames = map[hook.Point]string{
	hook.Load: "load", hook.Clock: "clock", hook.Reserve: "reserve", hook.Insert: "insert",
	hook.Commit: "commit", hook.LogAppend: "log append", hook.Undo: "undo", hook.Freeze: "freeze",
	hook.FreezeLog: "freeze log", hook.Offer: "offer", hook.Copy: "copy", hook.Publish: "publish",
	hook.ReadDirectory: "read directory", hook.LockDirectory: "lock directory", hook.WriteDirectory: "write directory", hook.Anchor: "anchor",
	hook.AddRate: "add rate",
}

// pointIdle is where an actor stands when it is not in a call.
const pointIdle hook.Point = 255

// An actor is a goroutine that runs only when told to, from one point to the next.
type actor struct {
	at     hook.Point
	call   func()
	yield  func(hook.Point) bool
	resume func() (hook.Point, bool)
}

// A stage stops its actors at every point, and lets other goroutines through.
type stage struct {
	t       *testing.T
	running atomic.Pointer[actor]
}

func newStage(t *testing.T) *stage {
	s := &stage{t: t}
	stop := func(p hook.Point) {
		if a := s.running.Load(); a != nil {
			a.yield(p)
		}
	}
	hook.Func.Store(&stop)
	t.Cleanup(func() { hook.Func.Store(nil) })
	return s
}

func (s *stage) newActor() *actor {
	a := &actor{at: pointIdle}
	resume, stop := iter.Pull(func(yield func(hook.Point) bool) {
		for a.yield = yield; ; {
			if a.call(); !yield(pointIdle) {
				return
			}
		}
	})
	a.resume = resume
	s.t.Cleanup(func() {
		if a.at == pointIdle { // one left in a call by a failure may never return
			stop()
		}
	})
	return a
}

// step runs an actor to its next point, starting its call if it is idle.
func (s *stage) step(a *actor) hook.Point {
	s.running.Store(a)
	a.at, _ = a.resume()
	s.running.Store(nil)
	return a.at
}

var stagePaths = map[string]bool{"general": false, "fast": true}

// In stageZone a stageClock starts an hour before midnight.
var stageZone = time.FixedZone("", -9*60*60)

// stageRules returns a rule of each algorithm but concurrency that holds n units for an hour.
func stageRules(n int64) map[string]Rule {
	return map[string]Rule{
		"token": TokenBucket(n, time.Hour, n), "leaky": LeakyBucket(n, time.Hour, n),
		"fixed": FixedWindow(n, time.Hour), "sliding": SlidingWindow(n, time.Hour), "log": SlidingLog(n, time.Hour),
		"calendar": Calendar(n, Day, stageZone),
	}
}

// raised returns l's rules with room for more units, and with faster buckets.
func raised(l *Limiter, more int64) []Rule {
	rules := l.Rules()
	for i := range rules {
		if rules[i].Limit += more; rules[i].Burst > 0 {
			rules[i].Burst += more
		}
	}
	return rules
}

func TestNormalBuildHasNoHooks(t *testing.T) {
	mentions := func(tags string) int {
		assembly, err := exec.Command("go", "build", "-tags="+tags, "-gcflags=-S", ".").CombinedOutput()
		require.NoError(t, err)
		require.True(t, strings.Contains(string(assembly), "weir.(*Limiter).decide STEXT"), "no assembly was printed")
		n := 0
		for line := range strings.Lines(string(assembly)) {
			if strings.Contains(line, "hook.Func(SB)") || strings.Contains(line, "\tCALL\t") && strings.Contains(line, "hook.At(SB)") {
				n++
			}
		}
		return n
	}
	require.Zero(t, mentions(""))
	require.Positive(t, mentions("weirhooks"), "the search must find hooks where there are some")
}

// The rest of this file is the scheduler behind interleave_test.go.
//
// A step is the code from one hook point to the next, and runs undisturbed. The
// search is depth first, and replays each schedule on a new limiter. It leaves
// out two kinds of schedule, neither of which can show anything new:
//
//   - One that reaches a state met before: the same shared memory, and each
//     goroutine having seen the same shared memory at each of its steps.
//   - One that switches after freezing a word that was frozen already, or that
//     is in a slot which no key of the scene can reach.

const (
	maxActors = 4
	maxCalls  = 8
	unbounded = 1 << 20 // preemptions
)

// A scene is some goroutines' calls on a tiny table.
type scene struct {
	rules       []Rule
	fast        bool
	keys        int // how many of sceneKeys it uses
	setUp       []sceneCall
	actors      [][]sceneCall
	preemptions int
	unpruned    bool
	// inexact says that a refund may be smaller than in any order of the calls. Only the
	// uses are then checked.
	inexact bool
	// strict says that no call has to undo a charge, so that none excuses a denial.
	strict bool
}

type sceneCall struct {
	name string
	do   func(w *world) answer
}

type answer struct {
	denied    bool
	remaining int64
}

// A world is what a scene's calls work on.
type world struct {
	l      *Limiter
	plans  [3]*Limiter // nil until made
	clock  stageClock
	arrays []*array // all that have been shared, oldest first
	// refusing makes a call under a plan charge nothing. It still moves the key to its rate.
	refusing bool

	reservations [maxCalls]Reservation
	uses         [maxCalls]use // by reservation, or by a call that is numbered like one
}

// A use is units that a caller has been told it may use at a time.
type use struct {
	at time.Duration
	n  int64
}

// checkUses makes more reservations, and reports a span in which those and the scene's
// own uses hold more than a bucket's burst and refill. A leaky bucket leaves a gap after each.
func (w *world) checkUses() error {
	uses := slices.DeleteFunc(slices.Clone(w.uses[:]), func(u use) bool { return u.n == 0 })
	for range 4 {
		r := w.l.Reserve(sceneKeys[0], 1, Never)
		uses = append(uses, use{time.Duration(w.clock.Load()) + r.Delay(), 1})
	}
	slices.SortFunc(uses, func(a, b use) int { return cmp.Compare(a.at, b.at) })
	for _, rule := range w.l.Rules() {
		unit, idle := rule.Period/time.Duration(rule.Limit), time.Duration(0)
		for _, u := range uses {
			early := idle > u.at && rule.Algorithm == AlgorithmLeakyBucket
			if idle = max(idle, u.at) + time.Duration(u.n)*unit; early || idle-u.at > time.Duration(rule.Burst)*unit {
				return fmt.Errorf("the uses %v pass %v", uses, rule)
			}
		}
	}
	return nil
}

// Every key's probe starts at the first slot, so n keys collide, and fill the
// first n slots of any array.
var (
	sceneHasher = keyhash.New(keyhash.NewSeed())
	sceneKeys   = func() (keys []string) {
		for i := 0; len(keys) < 6; i++ {
			if key := strconv.Itoa(i); sceneHasher.Tag(key)>>56 == 0 {
				keys = append(keys, key)
			}
		}
		return keys
	}()
)

func (sc *scene) newWorld(fast bool) *world {
	w := new(world)
	w.l = newLimiter(Config{Rules: sc.rules, MaxKeys: sc.keys + 1, Clock: &w.clock}, fast)
	w.l.hasher, w.l.salt = sceneHasher, 0
	for _, c := range sc.setUp {
		c.do(w)
	}
	return w
}

type digest uint64

func (d *digest) add(x uint64) {
	h := (uint64(*d) ^ x) * 0x9e3779b97f4a7c15
	h = (h ^ h>>32) * 0xd6e8feb86659fd93
	*d = digest(h ^ h>>32 + 1)
}

// shared digests the memory that calls share, less the slots that no key reaches.
func (w *world) shared(keys int) (d digest) {
	d.add(uint64(w.clock.Load()))
	d.add(uint64(w.l.clock.latest.Load()))
	d.add(uint64(w.l.shards[0].cancels.Load()))
	w.walk(&d, reflect.ValueOf(w.l.ruleSet.Load()))
	w.walk(&d, reflect.ValueOf(w.l.shards[0].current.Load()))
	w.walk(&d, reflect.ValueOf(w.l.plan.Load()))
	for _, p := range w.plans {
		if d.add(0); p != nil {
			w.walk(&d, reflect.ValueOf(p.plan.Load()))
		}
	}
	for i := 0; i < len(w.arrays); i++ {
		a := w.arrays[i]
		for j := range min(keys, a.Len()) * a.Stride() {
			d.add(a.Word(j).Load())
		}
		for j := range min(keys, a.Len()) * a.ruleSet.logs {
			w.walk(&d, reflect.ValueOf(a.logs[j].Load()))
		}
		if a.planned != nil { // the detours matter only when they are about to cause a rebuild
			d.add(uint64(min(max(a.wearLeft(), -1), 4)))
		}
		for _, v := range []reflect.Value{reflect.ValueOf(a).Elem(), reflect.ValueOf(&a.Array).Elem()} {
			for j := range v.NumField() {
				if f := v.Field(j); f.Kind() != reflect.Slice && f.Type() != reflect.TypeFor[slots.Array]() {
					w.walk(&d, f)
				}
			}
		}
	}
	return d
}

// walk goes by reflection, so that no field added to the table is left out.
func (w *world) walk(d *digest, v reflect.Value) {
	switch kind := v.Kind(); {
	case v.CanInt():
		d.add(uint64(v.Int()))
	case v.CanUint():
		d.add(v.Uint())
	case kind == reflect.Bool && v.Bool():
		d.add(1)
	case kind == reflect.Bool, kind == reflect.Pointer && v.IsNil():
		d.add(0)
	case kind == reflect.Slice, kind == reflect.Array:
		for i := range v.Len() {
			w.walk(d, v.Index(i))
		}
		d.add(uint64(v.Len()))
	case kind == reflect.Struct && v.NumField() == 3 && v.Field(2).Kind() == reflect.UnsafePointer: // atomic.Pointer
		w.walk(d, reflect.NewAt(v.Field(0).Type().Elem().Elem(), v.Field(2).UnsafePointer()))
	case v.Type() == reflect.TypeFor[plannedBuckets]():
		w.walk(d, v.FieldByName("rates"))
		w.walk(d, v.FieldByName("moves"))
	case kind == reflect.Struct:
		for i := range v.NumField() {
			w.walk(d, v.Field(i))
		}
	case v.Type() == reflect.TypeFor[*ruleSet]():
		rs := (*ruleSet)(v.UnsafePointer())
		d.add(rs.version)
		d.add(rs.generation)
		d.add(uint64(rs.base))
		d.add(rs.latest().generation)
		d.add(uint64(rs.latest().begins))
		if rs.directory != nil {
			de := &rs.directory.Entries[0]
			d.add(uint64(slices.IndexFunc(w.arrays, func(a *array) bool { return leadsTo(de, a) })))
			d.add(uint64(de.Len.Load()))
			d.add(uint64(rs.directory.NotBefore.Load()))
			w.walk(d, reflect.ValueOf(de.Locked.Load()))
		}
	case v.Type() == reflect.TypeFor[*plan]():
		p := (*plan)(v.UnsafePointer())
		d.add(p.generation)
		for _, r := range rulesOf(p.meters) {
			d.add(uint64(r.Limit))
			d.add(uint64(r.Period))
			d.add(uint64(r.Burst))
		}
	case v.Type() == reflect.TypeFor[*array]():
		a := (*array)(v.UnsafePointer())
		if !slices.Contains(w.arrays, a) {
			w.arrays = append(w.arrays, a)
		}
		d.add(uint64(slices.Index(w.arrays, a) + 1))
	default:
		d.add(1)
		w.walk(d, v.Elem())
	}
}

// A sceneOutcome is all that callers can tell of one schedule.
type sceneOutcome struct {
	answers [maxCalls]answer
	after   [maxCalls]uint8 // a bit for each call that had returned when this began
	usage   digest
}

// usage digests what every key has left, and when it will be unused.
func (w *world) usage(keys int) (d digest) {
	for _, key := range sceneKeys[:keys] {
		for _, u := range w.l.Usage(key) {
			d.add(uint64(u.Remaining))
			d.add(uint64(u.Debt))
			d.add(uint64(u.ResetAfter))
			d.add(uint64(u.RetryAfter))
		}
	}
	return d
}

// A position is a state of the search.
type position struct {
	shared      digest
	seen        [maxActors]digest
	toFreeze    [maxActors]int // words that each has yet to come to
	last        int            // the actor that would be preempted, or -1
	preemptions int            // left
}

// A turn is one choice in a schedule.
type turn struct {
	from    position
	actor   int
	steps   int
	untried []int
}

type explorer struct {
	*scene
	*stage
	cast     []*actor
	calls    []sceneCall
	first    []int // each actor's first call, then the number of calls
	visited  map[digest]int
	outcomes map[sceneOutcome]bool
	observe  func(e *explorer) // called in every new state
	runs     int

	// Of the schedule under way.
	*world
	turns    []turn
	next     [maxActors]int
	returned uint8
	outcome  sceneOutcome
	trace    []traced
}

type traced struct {
	call int
	to   hook.Point
}

// explore runs a scene's schedules, and fails at the first with a wrong outcome.
func explore(t *testing.T, sc *scene, observe func(*explorer)) *explorer {
	e := &explorer{scene: sc, stage: newStage(t), observe: observe, visited: map[digest]int{}, outcomes: map[sceneOutcome]bool{}}
	for i, calls := range sc.actors {
		a := e.newActor()
		a.call = func() {
			c := e.next[i]
			e.outcome.after[c] = e.returned
			e.outcome.answers[c] = e.calls[c].do(e.world)
			e.returned |= 1 << c
			e.next[i]++
		}
		e.cast, e.first, e.calls = append(e.cast, a), append(e.first, len(e.calls)), append(e.calls, calls...)
	}
	e.first = append(e.first, len(e.calls))
	for {
		e.run()
		for len(e.turns) > 0 && len(e.turns[len(e.turns)-1].untried) == 0 {
			e.turns = e.turns[:len(e.turns)-1]
		}
		if len(e.turns) == 0 {
			return e
		}
		last := &e.turns[len(e.turns)-1]
		last.actor, last.untried = last.untried[0], last.untried[1:]
	}
}

func (e *explorer) isDone(i int) bool { return e.next[i] == e.first[i+1] }

func (e *explorer) advance(i int) hook.Point {
	if len(e.trace) > 2000 {
		e.trace = e.trace[:60]
		e.fail("a call made no progress")
	}
	e.trace = append(e.trace, traced{e.next[i], e.cast[i].at})
	to := e.step(e.cast[i])
	e.trace[len(e.trace)-1].to = to
	// Keep the list of arrays the same, whether or not this step is digested.
	if a := e.l.shards[0].current.Load(); !slices.Contains(e.arrays, a) {
		e.arrays = append(e.arrays, a)
	}
	return to
}

// run replays all turns but the last, goes on from there until it meets a known
// state, lets every call finish, and checks the outcome.
func (e *explorer) run() {
	e.runs++
	e.world, e.returned, e.outcome, e.trace = e.newWorld(e.fast), 0, sceneOutcome{}, e.trace[:0]
	e.arrays = append(e.arrays, e.l.shards[0].current.Load())
	copy(e.next[:], e.first)
	at := position{last: -1, preemptions: e.preemptions}
	if n := len(e.turns); n == 0 {
		at.shared = e.shared(e.keys)
	} else {
		for _, t := range e.turns[:n-1] {
			for range t.steps {
				e.advance(t.actor)
			}
		}
		at = e.play(&e.turns[n-1])
	}
	for e.isNew(at) {
		e.observe(e)
		var choices []int
		if at.last >= 0 {
			choices = append(choices, at.last)
		}
		for i := range e.cast {
			if i != at.last && !e.isDone(i) && (at.last < 0 || at.preemptions > 0) {
				choices = append(choices, i)
			}
		}
		if len(choices) == 0 {
			break
		}
		e.turns = append(e.turns, turn{from: at, actor: choices[0], untried: choices[1:]})
		at = e.play(&e.turns[len(e.turns)-1])
	}
	for i := range e.cast {
		for !e.isDone(i) {
			e.advance(i)
		}
	}
	e.check()
}

func (e *explorer) play(t *turn) position {
	at, i := t.from, t.actor
	if at.last >= 0 && at.last != i && e.preemptions != unbounded {
		at.preemptions--
	}
	for t.steps = 1; ; t.steps++ {
		before, from := at.shared, e.cast[i].at
		if from == pointIdle {
			at.seen[i].add(uint64(e.returned))
		}
		to := e.advance(i)
		at.shared = e.shared(e.keys)
		at.seen[i].add(uint64(to))
		// Nothing is learnt between freezing two words of one array, nor by a
		// copy, nor by a step that only stores.
		freezing := to == hook.Freeze && at.toFreeze[i] > 0
		if !freezing && from != hook.Copy && from != hook.WriteDirectory {
			at.seen[i].add(uint64(before))
		}
		if a := e.current(); freezing {
			at.toFreeze[i]--
		} else if to == hook.Freeze {
			at.toFreeze[i] = a.Len()*(a.Stride()-slots.First) - 1
		}
		if freezing && at.shared == before {
			continue
		}
		if at.last = i; e.isDone(i) {
			at.last = -1
		}
		return at
	}
}

func (e *explorer) isNew(at position) bool {
	d := at.shared
	for _, seen := range at.seen {
		d.add(uint64(seen))
	}
	if e.preemptions != unbounded {
		d.add(uint64(at.last))
	}
	if left, ok := e.visited[d]; ok && left >= at.preemptions && !e.unpruned {
		return false
	}
	e.visited[d] = at.preemptions
	return true
}

func (e *explorer) check() {
	if err := checkTable(e.l, e.arrays...); err != nil {
		e.fail("wrong table: " + err.Error())
	}
	e.outcome.usage = e.usage(e.keys)
	a := e.l.shards[0].current.Load()
	for _, old := range e.arrays {
		if old != a && old.Len() > 0 && old.Word(slots.First).Load()&slots.Frozen == 0 {
			e.fail("wrong table: an array that has been replaced is not frozen")
		}
	}
	var tags []uint64
	for slot := range a.Len() {
		if tag := a.Word(slot * a.Stride()).Load(); tag != 0 {
			if slot >= e.keys || slices.Contains(tags, tag) {
				e.fail("wrong table: a key has a slot that it should not")
			}
			tags = append(tags, tag)
		}
	}
	if a.Count() != int64(len(tags)) {
		e.fail("wrong table: the count is not that of the keys")
	}
	if e.uses != [maxCalls]use{} {
		if err := e.checkUses(); err != nil {
			e.fail("wrong outcome: " + err.Error())
		}
	}
	if !e.inexact && !e.outcomes[e.outcome] && !e.explains(nil, 0) {
		e.fail("wrong outcome: no order of the calls explains it")
	}
	e.outcomes[e.outcome] = true
}

// explains reports whether some order of the calls that starts as given, and
// keeps each after those that returned before it began, has the same outcome
// when they are made one at a time, on the general path.
func (e *explorer) explains(order []int, placed uint8) bool {
	for c := range e.calls {
		if placed>>c&1 == 0 && e.outcome.after[c]&^placed == 0 && e.explains(append(order, c), placed|1<<c) {
			return true
		}
	}
	if len(order) < len(e.calls) {
		return false
	}
	w := e.newWorld(false)
	for _, c := range order {
		want := e.outcome.answers[c]
		if w.refusing = want.denied && !e.strict && e.mayBeRefused(c); w.refusing {
			if strings.Contains(e.calls[c].name, "under plan") {
				e.calls[c].do(w)
			}
			continue
		}
		if got := e.calls[c].do(w); got.denied != want.denied || got != want && len(e.rules) == 1 {
			return false
		}
	}
	return w.usage(e.keys) == e.outcome.usage
}

// mayBeRefused reports whether a call could have met another's partial charge.
func (e *explorer) mayBeRefused(c int) bool {
	for o, other := range e.calls {
		overlaps := o != c && e.outcome.after[c]>>o&1 == 0 && e.outcome.after[o]>>c&1 == 0
		if overlaps && (len(e.rules) > 1 && strings.HasPrefix(other.name, "Take") || strings.HasPrefix(other.name, "TakeAll")) {
			return true
		}
	}
	return false
}

func (e *explorer) fail(why string) {
	var b strings.Builder
	for _, s := range e.trace {
		to := "returns " + fmt.Sprintf("%+v", e.outcome.answers[s.call])
		if s.to != pointIdle {
			to = "stops before " + pointNames[s.to]
		}
		fmt.Fprintf(&b, "\ncall %d, %s, %s", s.call, e.calls[s.call].name, to)
	}
	if e.stoppedAt(pointIdle) == len(e.cast) && e.current().result.Load() == nil { // or this call might be held up too
		fmt.Fprintf(&b, "\nleaving %+v", e.l.Usage(sceneKeys[0]))
	}
	e.t.Fatal(why + b.String())
}
