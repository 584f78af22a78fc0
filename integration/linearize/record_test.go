package linearize

import (
	"cmp"
	"math/rand/v2"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

const (
	key     = "contended"
	tick    = 500 * time.Nanosecond // the clocks move by multiples of this
	period  = 12 * tick
	callers = 4
	rounds  = 4  // in a history
	calls   = 12 // by each caller in a round
)

// yieldingClock lets others run after each reading, which is between a call's
// load of the state and its write.
type yieldingClock struct{ ticks atomic.Int64 }

func (c *yieldingClock) peek() time.Time {
	return time.Unix(1_800_000_000, c.ticks.Load()*int64(tick))
}

func (c *yieldingClock) Now() time.Time {
	defer runtime.Gosched()
	return c.peek()
}

// A timing says how time passes in a history. Either function may be nil.
type timing struct {
	clock         weir.Clock
	now           func() time.Time
	duringCalls   func()
	betweenRounds func()
	// realPeriod, unless 0, is the period that the limiter's rules have instead of
	// the model's. It is so long that real time changes no count, and the model's
	// time stands still.
	realPeriod time.Duration
}

// forLimiter returns the rule that stands for one of the model's.
func (tm timing) forLimiter(r weir.Rule) weir.Rule {
	r.Period = cmp.Or(tm.realPeriod, r.Period)
	return r
}

// A recorder makes calls on one key of a limiter, and keeps their history.
type recorder struct {
	timing
	limiter *weir.Limiter
	isLog   bool
	events  atomic.Int64 // orders the starts and ends of calls

	history [callers + 1][]porcupine.Operation // by goroutine
	grown   int                                // times the table was seen to grow
}

func (r *recorder) do(client int, c call, f func() weir.Decision) weir.Decision {
	c.inRealTime = r.realPeriod != 0
	c.first = r.now().UnixNano()
	start := r.events.Add(1)
	d := f()
	end := r.events.Add(1)
	c.last = r.now().UnixNano()
	r.history[client] = append(r.history[client], porcupine.Operation{ClientId: client, Input: c, Call: start, Output: d, Return: end})
	return d
}

func (r *recorder) makeCalls(client int, rng *rand.Rand) {
	var taken weir.Decision
	for range calls {
		if r.duringCalls != nil && rng.IntN(3) == 0 {
			r.duringCalls()
		}
		switch n, pick := 1+rng.Int64N(3), rng.IntN(16); {
		case pick == 0:
			r.do(client, call{method: reset}, func() (none weir.Decision) { r.limiter.Reset(key); return none })
		case pick < 4:
			r.do(client, call{method: peek, n: n}, func() weir.Decision { return r.limiter.Peek(key, n) })
		case pick < 9 && taken.Allowed:
			delta := [...]int64{-n, -n, -n, n, 3 * n}[pick-4]
			if r.realPeriod != 0 && r.isLog {
				delta = max(delta, -delta) // a refund names an entry by its time, which the model lacks
			}
			if r.realPeriod != 0 {
				taken.Level = 0 // the exact level is read from ResetAfter, which the model lacks too
			}
			r.do(client, call{method: settle, n: delta, taken: taken}, func() (none weir.Decision) {
				r.limiter.Settle(key, taken, delta)
				return none
			})
		default:
			if d := r.do(client, call{method: take, n: n}, func() weir.Decision { return r.limiter.Take(key, n) }); d.Allowed {
				taken = d
			}
		}
	}
}

// churn makes the table grow with idle keys, and sweeps them out again.
func (r *recorder) churn() {
	for i := range 12 {
		other, before := strconv.Itoa(i), r.limiter.Stats().Bytes
		r.limiter.Settle(other, r.limiter.Take(other, 1), -1)
		if r.limiter.Stats().Bytes > before {
			r.grown++
		}
		if i%6 == 5 {
			r.limiter.Sweep()
		}
	}
}

// A tally counts what happened in some histories.
type tally struct {
	overlaps     int // pairs of callers' calls
	ruleOverlaps int // calls that overlapped SetRules
	allowed      int
	denied       int
	grown, swept int
}

// record returns a history that starts under the first rule, and adds to sum.
func record(t *testing.T, rules [2]weir.Rule, tm timing, seed uint64, sum *tally) (history []porcupine.Operation) {
	// So few keys make one shard: every move carries the contended key.
	l, err := weir.New(weir.Config{Rules: []weir.Rule{tm.forLimiter(rules[0])}, Clock: tm.clock, MaxKeys: 1000, SweepInterval: -1})
	require.NoError(t, err)
	testrig.Calibrate(l)
	r := &recorder{timing: tm, limiter: l, isLog: rules[0].Algorithm == weir.AlgorithmSlidingLog}
	for round := range rounds {
		var wg sync.WaitGroup
		var ready, running atomic.Int32
		start := func(f func()) {
			wg.Go(func() {
				for ready.Add(1); ready.Load() < callers+2; {
					runtime.Gosched()
				}
				// A round is over sooner than a second core wakes, so start in pairs.
				for n, spins := running.Add(1), 0; n%2 == 1 && running.Load() == n && spins < 20_000; {
					spins++
				}
				f()
			})
		}
		for client := range callers {
			start(func() { r.makeCalls(client, rand.New(rand.NewPCG(seed, uint64(round*callers+client)))) })
		}
		start(r.churn)
		start(func() {
			for i := range 3 {
				runtime.Gosched()
				rule := rules[(round+i+1)%2]
				r.do(callers, call{method: setRules, rule: rule}, func() (none weir.Decision) {
					assert.NoError(t, l.SetRules(tm.forLimiter(rule)))
					return none
				})
			}
		})
		wg.Wait()
		if tm.betweenRounds != nil {
			tm.betweenRounds()
		}
	}
	for _, ops := range r.history {
		history = append(history, ops...)
	}
	require.Zero(t, l.Stats().Evicted)
	sum.grown += r.grown
	sum.swept += int(l.Stats().Swept)
	sum.add(history)
	return history
}

func (s *tally) add(history []porcupine.Operation) {
	for i, op := range history {
		if d := op.Output.(weir.Decision); d.Allowed {
			s.allowed++
		} else if d.Reason == weir.ReasonLimited {
			s.denied++
		}
		for _, other := range history[:i] {
			switch {
			case op.Call > other.Return || other.Call > op.Return:
			case op.ClientId == callers:
				s.ruleOverlaps++
			default:
				s.overlaps++
			}
		}
	}
}

func (s *tally) isEnough() bool {
	return s.overlaps >= 100 && min(s.ruleOverlaps, s.allowed, s.denied, s.grown, s.swept) >= 10
}
