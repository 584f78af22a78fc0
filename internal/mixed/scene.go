package mixed

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/weir/weir"
)

// An op is a kind of step.
type op int

const (
	opTake op = iota
	opAllow
	opTakeAll
	opWait
	opWaitAll
	opReserve
	opCancel
	opGiveUp
	opRefund
	opPlan
	opSetRules
	opPause
	opCount
)

func (o op) String() string {
	return [...]string{"Take", "Allow", "TakeAll", "Wait", "WaitAll", "Reserve", "Cancel", "give up", "refund", "WithRules", "SetRules", "pause"}[o]
}

// queues reports whether a leaky bucket has to pace such calls.
func (o op) queues() bool { return o == opWait || o == opWaitAll || o == opReserve }

// A step is one thing that a player does. It names earlier steps by their ids, and does
// nothing if they did not happen, so any part of a list of steps can be played again.
type step struct {
	id     int
	op     op
	claims []claim
	// each asks for TakeEach or WaitEach in place of TakeAll or WaitAll.
	each bool
	// duration is the length of a pause, or the longest delay of a reservation.
	duration time.Duration
	// oversleep makes a pause in fake time wake nobody, as on a busy machine.
	oversleep bool
	// sweep has a local limiter drop its idle keys after a pause.
	sweep bool
	// target is the step to cancel, give up or refund, and units the size of a refund.
	target int
	units  int64
	// rules are for a new plan of that limiter, or for its SetRules.
	limiter int
	rules   []weir.Rule
}

// A claim is a cost on a key, under a limiter that is known by its number.
type claim struct {
	limiter int
	key     string
	n       int64
}

// The numbers of limiters. Plans count up from the root. The quota is a limiter apart, with
// one window, that only TakeAll and WaitAll charge.
const (
	quota    = -1
	root     = 0
	maxPlans = 3
)

// A scene is what a limiter starts with, and how likely each kind of step is.
type scene struct {
	unit    time.Duration // about the time in which a bucket gains a unit
	rules   []weir.Rule
	plans   [][]weir.Rule // made before the first call
	unused  bool          // nobody calls the plans
	late    bool          // waiters may wake after their turns, even in fake time
	weights [opCount]int
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func newScene(random *rand.Rand, unit time.Duration, plans Plans) scene {
	sc := scene{unit: unit, unused: plans == UnusedPlan}
	token, leaky := weir.AlgorithmTokenBucket, weir.AlgorithmLeakyBucket
	for i, algorithm := range oneOf(random, [][]weir.Algorithm{{token}, {token}, {leaky}, {token, token}, {token, token}, {leaky, token}, {leaky, leaky}}...) {
		sc.rules = append(sc.rules, sc.renumbered(random, weir.Rule{Name: string(rune('a' + i)), Algorithm: algorithm}))
	}
	if random.IntN(4) == 0 {
		sc.rules = append(sc.rules, sc.window(random))
	}

	// Each scene leaves out some kinds of step, so that the others meet more often.
	for o := range sc.weights {
		sc.weights[o] = oneOf(random, 0, 1, 2, 4)
	}
	sc.weights[oneOf(random, opTake, opTakeAll, opWait, opWaitAll, opReserve)] += 2
	sc.weights[opPause] = oneOf(random, 1, 2, 4, 8)

	count := oneOf(random, 0, 0, 1, 2)
	switch plans {
	case NoPlan:
		count, sc.weights[opPlan], sc.weights[opSetRules] = 0, 0, 0
	case UnusedPlan:
		count, sc.weights[opPlan], sc.weights[opSetRules] = 1, 0, 0
	case Changing:
		sc.weights[opPlan] = oneOf(random, 0, 0, 1)
		sc.weights[opSetRules] = oneOf(random, 0, 0, 1, 3)
	}
	for range count {
		sc.plans = append(sc.plans, sc.planRules(random, sc.rules))
	}
	return sc
}

// renumbered returns a bucket with another burst, and most often another rate.
func (sc scene) renumbered(random *rand.Rand, r weir.Rule) weir.Rule {
	r.Burst = oneOf[int64](random, 1, 1, 2, 3, 6, 8)
	if r.Limit > 0 && random.IntN(4) == 0 {
		return r
	}
	r.Limit = oneOf[int64](random, 1, 1, 1, 2, 2, 3, 7, 100)
	r.Period = sc.unit * oneOf[time.Duration](random, 1, 1, 2, 5)
	return r
}

func (sc scene) window(random *rand.Rand) weir.Rule {
	return oneOf(random, weir.FixedWindow, weir.SlidingWindow, weir.SlidingLog)(8, 5*sc.unit).Named("window")
}

func isBucket(r weir.Rule) bool { return r.Burst > 0 }

// planRules returns other numbers for the buckets among rules, or for one of them.
func (sc scene) planRules(random *rand.Rand, rules []weir.Rule) (plan []weir.Rule) {
	for _, r := range rules {
		if isBucket(r) {
			plan = append(plan, sc.renumbered(random, r))
		}
	}
	if random.IntN(4) == 0 {
		return []weir.Rule{oneOf(random, plan...)}
	}
	return plan
}

// rootRules returns rules in another order, with a window added or dropped, or with other
// numbers for a bucket.
func (sc scene) rootRules(random *rand.Rand, rules []weir.Rule) []weir.Rule {
	rules = slices.Clone(rules)
	switch i := random.IntN(len(rules)); {
	case random.IntN(8) == 0:
		slices.Reverse(rules)
	case !isBucket(rules[i]):
		return slices.Delete(rules, i, i+1)
	case random.IntN(12) == 0 && allBuckets(rules):
		return append(rules, sc.window(random))
	case random.IntN(2) == 0 && rules[i].Limit < 100:
		rules[i].Limit *= 2
	default:
		rules[i] = sc.renumbered(random, rules[i])
	}
	return rules
}

func allBuckets(rules []weir.Rule) bool {
	return !slices.ContainsFunc(rules, func(r weir.Rule) bool { return !isBucket(r) })
}

// choose returns a step that suits what p has done so far.
func (sc scene) choose(random *rand.Rand, p *player, id int) step {
	s := step{id: id, op: sc.chooseOp(random), target: -1}
	if p.gaveBack && random.IntN(3) > 0 {
		s.op = oneOf(random, opReserve, opReserve, opWait, opTake) // to use any units that were not due
	}
	switch s.op {
	case opTake, opWait:
		s.claims = []claim{sc.chooseClaim(random, p, oneOf(random, "k", "k", "k", "k", "k", "other"))}
	case opAllow:
		s.claims = []claim{sc.chooseClaim(random, p, "k")}
		s.claims[0].n = 1
	case opReserve:
		s.claims = []claim{sc.chooseClaim(random, p, "k")}
		s.duration = oneOf(random, weir.Never, weir.Never, weir.Never, 3*sc.unit)
	case opTakeAll, opWaitAll:
		s.claims, s.each = []claim{sc.chooseClaim(random, p, "k")}, random.IntN(2) == 0
		if s.op == opTakeAll || p.stage.canWaitForSeveral() {
			s.claims = append(s.claims, oneOf(random, claim{quota, "k", 1}, sc.chooseClaim(random, p, "other")))
			random.Shuffle(2, func(i, j int) { s.claims[i], s.claims[j] = s.claims[j], s.claims[i] })
		}
	case opCancel:
		s.target = chooseTarget(random, p.reserved())
	case opGiveUp:
		s.target = chooseTarget(random, p.waiting())
	case opRefund:
		s.target, s.units = chooseTarget(random, p.refundable()), oneOf[int64](random, 1, 2, 8, 8)
	case opPlan:
		s.limiter = random.IntN(p.stage.limiterCount())
		s.rules = sc.planRules(random, p.stage.limiter(s.limiter).Rules())
	case opSetRules:
		s.limiter = random.IntN(p.stage.limiterCount())
		if rules := p.stage.limiter(s.limiter).Rules(); s.limiter == root {
			s.rules = sc.rootRules(random, rules)
		} else {
			s.rules = sc.planRules(random, rules)
		}
	default:
		s.duration = sc.unit / 100 * oneOf[time.Duration](random, 1, 10, 25, 50, 50, 100, 100, 100, 200, 300)
		if p.stage.isFake() && random.IntN(8) == 0 {
			s.duration *= 20 // so that queues run out
		}
		s.oversleep = sc.late && random.IntN(3) > 0
		s.sweep = s.id%3 == 0
	}
	return s
}

func (sc scene) chooseOp(random *rand.Rand) op {
	var choices []op
	for o, weight := range sc.weights {
		choices = append(choices, slices.Repeat([]op{op(o)}, weight)...)
	}
	return oneOf(random, choices...)
}

func (sc scene) chooseClaim(random *rand.Rand, p *player, key string) claim {
	c := claim{limiter: root, key: key, n: oneOf[int64](random, 1, 1, 1, 2, 3, 5, 8)}
	if !sc.unused {
		c.limiter = random.IntN(p.stage.limiterCount())
	}
	for _, r := range p.stage.limiter(c.limiter).Rules() {
		c.n = min(c.n, r.Capacity())
	}
	return c
}

// chooseTarget returns one of ids, most often a late one, or -1 if there is none.
func chooseTarget(random *rand.Rand, ids []int) int {
	if len(ids) == 0 {
		return -1
	}
	back := oneOf(random, 0, 1, 2, random.IntN(len(ids)))
	return ids[max(len(ids)-1-back, 0)]
}
