// Package testrig is what the tests of package weir share: a limiter on a manual
// clock, on either of its two paths.
package testrig

import (
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/tsc"
	"github.com/weir/weir/weirtest"
)

// A Rig is a limiter on a manual clock that starts with every usual window.
type Rig struct {
	*weir.Limiter
	Clock *Clock
	Start time.Time
}

// A Clock counts its readings, and can let other calls overtake one.
type Clock struct {
	weirtest.Clock
	Reads atomic.Int64
	// Overtake, if set, runs once, after the next reading is taken and before
	// its caller gets it.
	Overtake atomic.Pointer[func()]
}

// Now returns the time.
func (c *Clock) Now() time.Time {
	now := c.Clock.Now()
	c.Reads.Add(1)
	if c.Overtake.Load() != nil {
		if f := c.Overtake.Swap(nil); f != nil {
			(*f)()
		}
	}
	return now
}

// A Path makes limiters that take the general path or the fast one.
type Path func(weir.Config) (*weir.Limiter, error)

// Config returns a Rig for c, with no background sweeper.
func (p Path) Config(t *testing.T, c weir.Config) *Rig {
	t.Helper()
	r := &Rig{Clock: new(Clock)}
	r.Start, c.Clock, c.SweepInterval = r.Clock.Clock.Now(), r.Clock, -1
	var err error
	r.Limiter, err = p(c)
	require.NoError(t, err)
	return r
}

// Rules returns a Rig with those rules.
func (p Path) Rules(t *testing.T, rules ...weir.Rule) *Rig {
	t.Helper()
	return p.Config(t, weir.Config{Rules: rules})
}

// At sets the clock to that long after its start.
func (r *Rig) At(d time.Duration) *Rig {
	r.Clock.Set(r.Start.Add(d))
	return r
}

// OnBothPaths runs test on the general path and on the fast one.
func OnBothPaths(t *testing.T, test func(t *testing.T, p Path)) {
	t.Run("general", func(t *testing.T) { test(t, weir.New) })
	t.Run("fast", func(t *testing.T) { test(t, NewFast) })
}

// EveryAlgorithm returns a rule of each algorithm but calendar and concurrency, holding
// n units a period.
func EveryAlgorithm(n int64, period time.Duration) []weir.Rule {
	return []weir.Rule{
		weir.TokenBucket(n, period, n), weir.LeakyBucket(n, period, n),
		weir.FixedWindow(n, period), weir.SlidingWindow(n, period), weir.SlidingLog(n, period),
	}
}

// OnEveryAlgorithm runs test for each rule of EveryAlgorithm, on both paths.
func OnEveryAlgorithm(t *testing.T, n int64, period time.Duration, test func(t *testing.T, p Path, rule weir.Rule)) {
	for _, rule := range EveryAlgorithm(n, period) {
		t.Run(rule.Algorithm.String(), func(t *testing.T) {
			OnBothPaths(t, func(t *testing.T, p Path) { test(t, p, rule) })
		})
	}
}

// Key returns the key of that number in a series.
func Key(prefix string, i int) string { return prefix + strconv.Itoa(i) }

// Drain takes single units until one is denied, and returns how many passed.
func Drain(l *weir.Limiter, key string) (passed int64) {
	for passed < 1e6 && l.Allow(key) {
		passed++
	}
	return passed
}

// AllAtOnce runs work on n goroutines that start together, and waits for them.
func AllAtOnce(n int, work func(i int)) {
	var wg sync.WaitGroup
	start := make(chan struct{})
	for i := range n {
		wg.Go(func() {
			<-start
			work(i)
		})
	}
	close(start)
	wg.Wait()
}

// RequireCharged checks that every rule holds exactly that many units of key.
func RequireCharged(t *testing.T, l *weir.Limiter, key string, units int64) {
	t.Helper()
	for _, d := range l.Usage(key) {
		require.Equal(t, units, d.Limit-d.Remaining, "key %q, rule %q", key, d.Rule)
	}
}

// Forgotten returns which of the first n numbered keys are as good as new.
func (r *Rig) Forgotten(prefix string, n int) (gone []int) {
	for i := range n {
		if d := r.Peek(Key(prefix, i), 0); d.Allowed && d.Remaining == d.Limit {
			gone = append(gone, i)
		}
	}
	return gone
}

// Stall runs call, and runs meanwhile while call is stopped at its first reading of the clock.
func (r *Rig) Stall(t *testing.T, call, meanwhile func()) {
	t.Helper()
	r.Clock.Overtake.Store(&meanwhile)
	call()
	require.Nil(t, r.Clock.Overtake.Load(), "the call did not read the clock")
}

// NewFast is weir.New for a supplied clock that never steps back. The limiter
// takes the fast path, which is otherwise kept for the built-in clock, and has no
// background sweeper.
func NewFast(c weir.Config) (*weir.Limiter, error) {
	c.SweepInterval = -1
	if c.Clock != nil {
		c.Clock = steadyClock{Clock: c.Clock}
	}
	return weir.New(c)
}

type steadyClock struct {
	weir.Clock
	hook.Steady
}

// Calibrate uses l until it reads the time-stamp counter, if it ever will. Only then does it
// run its assembly. A reading that is interrupted does not count, so it takes many.
func Calibrate(l *weir.Limiter) {
	if !l.Stats().TSC {
		return
	}
	for _, pause := range []time.Duration{0, tsc.CalibrateFor} {
		time.Sleep(pause)
		for range 1000 {
			l.Peek("", 0)
		}
	}
}

// Rebuild has SetRules rebuild every shard, with the same rules but for the first
// one's name.
func Rebuild(l *weir.Limiter) error {
	rules := l.Rules()
	if rules[0].Name == "renamed" {
		rules[0].Name = ""
	} else {
		rules[0].Name = "renamed"
	}
	return l.SetRules(rules...)
}

// ContendedRules returns each algorithm alone, and stacks whose tightest rule
// comes last, so that racing calls have charges to undo. Each set admits n.
func ContendedRules(n int64) map[string][]weir.Rule {
	tight, loose := EveryAlgorithm(n, time.Hour), EveryAlgorithm(n+3, time.Hour)
	sets := map[string][]weir.Rule{
		"bucket+fixed":       {loose[0], tight[2]},
		"windows+bucket":     {loose[2], loose[3], tight[0]},
		"log+bucket+sliding": {loose[4], loose[1], tight[3]},
		"eight":              append(slices.Clone(loose), tight[2:]...),
	}
	for _, r := range tight {
		sets[r.Algorithm.String()] = []weir.Rule{r}
	}
	for _, rules := range sets {
		for i := range rules {
			rules[i].Name = Key("r", i)
		}
	}
	return sets
}
