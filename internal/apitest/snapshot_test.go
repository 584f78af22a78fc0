package apitest

import (
	"bytes"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	_ "time/tzdata" // the stored snapshot names a zone

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/snapshot"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

var savedAt = time.Date(2030, time.May, 5, 12, 0, 10, 0, time.UTC)

// steadyClock puts a limiter on the fast path.
type steadyClock struct {
	weir.Clock
	hook.Steady
}

func configOf(t *testing.T, clock weir.Clock, texts ...string) weir.Config {
	t.Helper()
	c := weir.Config{Clock: clock, SweepInterval: -1}
	for _, text := range texts {
		rule, err := weir.ParseRule(text)
		require.NoError(t, err)
		c.Rules = append(c.Rules, rule)
	}
	return c
}

func limiterOf(t *testing.T, c weir.Config) *weir.Limiter {
	t.Helper()
	l, err := weir.New(c)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func saved(t *testing.T, l *weir.Limiter) []byte {
	t.Helper()
	var b bytes.Buffer
	require.NoError(t, l.Save(&b))
	return b.Bytes()
}

func restored(t *testing.T, c weir.Config, data []byte) *weir.Limiter {
	t.Helper()
	l, err := weir.Restore(c, bytes.NewReader(data))
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// inUse returns key's units under each rule, debt included.
func inUse(l *weir.Limiter, key string) (units []int64) {
	for _, d := range l.Usage(key) {
		units = append(units, d.Limit-d.Remaining+d.Debt)
	}
	return units
}

func TestSnapshotKeepsBlocksButNotUnitsThatAreOut(t *testing.T) {
	c := configOf(t, weirtest.NewClock(savedAt), "5/min concurrent")
	l := limiterOf(t, c)
	for _, key := range []string{"busy", "blocked"} {
		require.True(t, l.Take(key, 5).Allowed)
	}
	require.NoError(t, l.Block("blocked", time.Hour))

	l = restored(t, c, saved(t, l))
	require.Equal(t, 1, l.Len())
	require.True(t, l.Take("busy", 5).Allowed)
	d := l.Take("blocked", 1)
	require.Equal(t, weir.ReasonBlocked, d.Reason)
	require.Equal(t, time.Hour, d.RetryAfter)
	require.EqualValues(t, 5, d.Remaining)
}

func TestSnapshotKeepsQueuedReservationsAsDebt(t *testing.T) {
	for _, texts := range [][]string{{"1/min burst 5"}, {"1/min leaky burst 5"}, {"1/min burst 5", "1/min burst 5"}} {
		c := configOf(t, steadyClock{Clock: weirtest.NewClock(savedAt)}, texts...)
		l := limiterOf(t, c)
		for key, n := range map[string]int{"short": 8, "long": 1000, "blocked": 6} {
			for range n {
				r := l.Reserve(key, 1, weir.Never)
				require.True(t, r.OK())
			}
		}
		require.NoError(t, l.Block("blocked", time.Hour))

		l = restored(t, c, saved(t, l))
		require.EqualValues(t, 8, inUse(l, "short")[0])
		require.EqualValues(t, 1000, inUse(l, "long")[0])
		require.Equal(t, time.Hour, l.Peek("blocked", 1).RetryAfter)
		r := l.Reserve("short", 1, weir.Never)
		require.Equal(t, 9*time.Minute, l.Peek("short", 0).ResetAfter)
		r.Cancel()
		require.EqualValues(t, 8, inUse(l, "short")[0])
	}
}

// keysOfEveryLength has a key for each way of hashing one.
var keysOfEveryLength = []string{"", "k", "10.0.0.1", "sixteen bytes ..", strings.Repeat("u", 36), strings.Repeat("v", 256), strings.Repeat("w", 1000)}

// One limiter is restarted again and again, and must go on answering as one that never
// is. Where the rules change, the second gets them by SetRules.
func TestRestoredLimiterAnswersAsOneThatNeverStopped(t *testing.T) {
	for _, texts := range [][]string{
		{"7/min"}, {"7/min leaky burst 9"}, {"7/min fixed"}, {"7/min sliding"}, {"7/min log"}, {"70/day calendar Asia/Tokyo"},
		{"9999999967/s burst 99999999977"}, // whose ticks are no whole number of nanoseconds
		{"9/min log", "7/50s", "8/min sliding", "30/5m fixed", "400/month", "11/min leaky"},
	} {
		for _, mode := range []string{"general", "fast", "new rules", "plans"} {
			t.Run(texts[0]+"/"+mode, func(t *testing.T) {
				random, clock := rand.New(rand.NewPCG(1, 2)), weirtest.NewClock(savedAt)
				c := configOf(t, steadyClock{Clock: clock}, texts...)
				if mode == "general" {
					c.Clock = clock
				}
				first := c.Rules
				scaled := func(by int64) (rules []weir.Rule) {
					for _, r := range first {
						r.Limit, r.Burst = max(r.Limit*by/8, 1), (r.Burst*by+7)/8
						if r.Validate() != nil {
							return first
						}
						rules = append(rules, r)
					}
					return rules
				}
				steady, restarted := limiterOf(t, c), limiterOf(t, c)
				for range 40 {
					for range 25 {
						pair := []*weir.Limiter{steady, restarted}
						if mode == "plans" {
							rules := scaled([]int64{3, 8, 400}[random.IntN(3)])
							pair = []*weir.Limiter{planOf(t, steady, rules...), planOf(t, restarted, rules...)}
						}
						key, unit := keysOfEveryLength[random.IntN(len(keysOfEveryLength))], pair[0].Rules()[0].Capacity()/7+1
						n, delta, op := unit*random.Int64N(3), unit*(random.Int64N(9)-2), random.IntN(30)
						var taken [2]weir.Decision
						for i, l := range pair {
							switch taken[i] = l.Take(key, n); {
							case op == 0:
								require.NoError(t, l.Block(key, time.Minute))
							case op == 1:
								l.Reset(key)
							case op < 12:
								l.Settle(key, taken[i], delta)
							}
						}
						require.Equal(t, taken[0], taken[1])
						clock.Advance(time.Duration(random.Int64N(2e9)))
					}
					data := saved(t, restarted)
					clock.Advance(time.Duration(random.Int64N([]int64{1, 3e9, 9e10, 4e13}[random.IntN(4)])))
					if mode == "new rules" {
						c.Rules = scaled(1 + random.Int64N(16))
						require.NoError(t, steady.SetRules(c.Rules...))
					}
					c.MaxKeys = 100 << random.IntN(10)
					restarted = restored(t, c, data)
					for _, key := range keysOfEveryLength {
						require.Equal(t, steady.Usage(key), restarted.Usage(key))
					}
				}
			})
		}
	}
}

func TestRestoreMatchesRulesAsSetRulesDoes(t *testing.T) {
	clock := weirtest.NewClock(savedAt)
	l := limiterOf(t, configOf(t, clock, "a=50/hour", "50/hour fixed", "50/hour log", "50/day calendar"))
	l.Take("k", 30)
	require.NoError(t, l.Block("blocked", time.Hour))
	l = restored(t, configOf(t, clock, "50/hour log", "50/2h fixed", "a=50/hour burst 10", "50/day calendar Asia/Tokyo", "50/hour sliding"), saved(t, l))
	require.Equal(t, []int64{30, 0, 20, 30, 30}, inUse(l, "k"))
	require.Equal(t, time.Hour, l.Take("blocked", 1).RetryAfter)
	require.NoError(t, l.SetRules(weir.FixedWindow(1, time.Second)), "there were no plans")
}

func TestRestoreCarriesUsageToARuleOfAnotherShape(t *testing.T) {
	for _, c := range []struct {
		from, to string
		downtime time.Duration
		used     int64
		reset    time.Duration // after the save
	}{
		{"q=10/day fixed", "q=10/day calendar", time.Hour, 9, 12*time.Hour - 10*time.Second},
		{"q=10/day calendar", "q=10/day calendar Asia/Tokyo", time.Hour, 9, 3*time.Hour - 10*time.Second},
		{"q=10/day calendar", "q=10/month", time.Hour, 9, 26*oneDay + 12*time.Hour - 10*time.Second},
		{"q=10/day calendar", "q=10/day log", time.Hour, 9, 25 * time.Hour},
		{"q=10/day calendar", "q=10/month", oneDay, 0, oneDay},
		{"q=10/month", "q=10/day calendar", time.Hour, 0, time.Hour},
	} {
		clock := weirtest.NewClock(savedAt)
		l := limiterOf(t, configOf(t, clock, c.from))
		l.Take("k", 9)
		data := saved(t, l)
		clock.Advance(c.downtime)
		l = restored(t, configOf(t, clock, c.to), data)
		require.Equal(t, []int64{c.used}, inUse(l, "k"), c)
		require.Equal(t, c.reset-c.downtime, l.Peek("k", 0).ResetAfter, c)
	}
}

func TestRestoreKeepsWhatPlansCharged(t *testing.T) {
	clock := weirtest.NewClock(savedAt)
	large := configOf(t, clock, "6000/min", "9000/hour fixed", "9000/hour sliding", "9000/hour log", "9000/month").Rules
	l := limiterOf(t, configOf(t, clock, "2/min", "2/hour fixed", "2/hour sliding", "2/hour log", "2/month"))
	plan := planOf(t, l, large...)
	require.True(t, plan.Take("k", 5000).Allowed)
	data := saved(t, plan)
	clock.Advance(10 * time.Second)

	// The second restart comes before any plan has been made again.
	c := configOf(t, clock, "1/min", "1/hour fixed", "1/hour sliding", "1/hour log", "1/month")
	l = restored(t, c, saved(t, restored(t, c, data)))
	require.Equal(t, []int64{4000, 5000, 5000, 5000, 5000}, inUse(planOf(t, l, large...), "k"))
	clock.Advance(10 * time.Second)
	require.EqualValues(t, 3000, inUse(l, "k")[0], "the bucket refills at the plan's rate")
}

// The clock is behind by less than a window.
func TestRestoreUnderAClockThatWentBack(t *testing.T) {
	for _, text := range []string{"5/hour", "5/hour fixed", "5/hour sliding", "5/hour log", "5/day calendar"} {
		t.Run(text+"/supplied", func(t *testing.T) {
			clock := weirtest.NewClock(savedAt)
			c := configOf(t, clock, text)
			l := limiterOf(t, c)
			l.Take("k", 5)
			data, free := saved(t, l), savedAt.Add(l.Take("k", 1).RetryAfter)
			clock.Set(savedAt.Add(-49 * time.Minute))
			for l = restored(t, c, data); clock.Now().Before(free); clock.Advance(7 * time.Minute) {
				require.Equal(t, free.Sub(clock.Now()), l.Take("k", 1).RetryAfter)
			}
			require.True(t, l.Allow("k"))
		})
		// The built-in clock goes on from the time of the save, and a calendar by the wall.
		t.Run(text+"/built in", func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const ahead = 49*time.Minute + time.Second
				c := configOf(t, weirtest.NewClock(time.Now().Add(ahead)), text)
				l := limiterOf(t, c)
				l.Take("k", 5)
				wait := l.Take("k", 1).RetryAfter
				if c.Clock = nil; c.Rules[0].Algorithm == weir.AlgorithmCalendar {
					wait += ahead
				}
				l = restored(t, c, saved(t, restored(t, c, saved(t, l))))
				time.Sleep(wait - 1)
				require.False(t, l.Allow("k"))
				time.Sleep(time.Nanosecond)
				require.True(t, l.Allow("k"))
			})
		})
	}
}

// A suspend moves the wall clock and not the limiter's. It is not downtime.
func TestSnapshotTimesAreTheWallClocks(t *testing.T) {
	now := time.Now()
	c := configOf(t, funcClock(func() time.Time { return now }), "60/hour", "60/hour log")
	l := limiterOf(t, c)
	l.Take("k", 60)
	require.NoError(t, l.Block("blocked", time.Hour))
	now = withWallMoved(now, 8*time.Hour)
	data := saved(t, l)
	c.Clock = weirtest.NewClock(now.Round(0).Add(10 * time.Minute))
	l = restored(t, c, data)
	require.Equal(t, []int64{50, 60}, inUse(l, "k"))
	require.Equal(t, 50*time.Minute, l.Take("blocked", 1).RetryAfter)
}

func TestRestoreDropsKeysThatHaveGoneIdle(t *testing.T) {
	clock := weirtest.NewClock(savedAt)
	c := configOf(t, clock, "5/hour", "5/day calendar")
	c.MaxKeys = 8000
	l := limiterOf(t, c)
	for i := range 4000 {
		l.Allow(testrig.Key("k", i))
	}
	require.NoError(t, l.Block("blocked", 24*time.Hour))
	data, size := saved(t, l), l.Stats().Bytes
	clock.Advance(12*time.Hour - 10*time.Second - 1)
	require.Equal(t, 4001, restored(t, c, data).Len())
	clock.Advance(1)
	st := restored(t, c, data).Stats()
	require.Equal(t, 1, st.Keys)
	require.Less(t, st.Bytes, size/10)

	clock.Advance(100 * 365 * 24 * time.Hour) // far past the span of the saver's base
	require.Zero(t, restored(t, c, saved(t, l)).Len())
}

func TestRestoreIntoASmallerTable(t *testing.T) {
	c := configOf(t, weirtest.NewClock(savedAt), "5/hour")
	l := limiterOf(t, c)
	for i := range 10_000 {
		l.Take(testrig.Key("full", i), 5) // uses as much as a refused key does
	}
	for i := range 300 {
		testrig.Drain(l, testrig.Key("refused", i))
		require.NoError(t, l.Block(testrig.Key("blocked", i), time.Hour))
	}
	data := saved(t, l)
	c.MaxKeys = 2500
	l = restored(t, c, data)
	st := l.Stats()
	require.LessOrEqual(t, st.Keys, 2500)
	require.Greater(t, st.Keys, 1250)
	require.EqualValues(t, 10_600-st.Keys, st.Evicted)
	for i := range 10_000 {
		require.True(t, l.Allow(testrig.Key("new", i)))
	}
	require.LessOrEqual(t, l.Len(), 2500)
	for i := range 300 {
		require.Equal(t, weir.ReasonLimited, l.Peek(testrig.Key("refused", i), 1).Reason)
		require.Equal(t, weir.ReasonBlocked, l.Peek(testrig.Key("blocked", i), 1).Reason)
	}

	c.WhenFull = weir.DenyNewKeys
	_, err := weir.Restore(c, bytes.NewReader(data))
	require.ErrorContains(t, err, "raise MaxKeys")
}

func TestRestoreOfAFullTableLosesNothing(t *testing.T) {
	c := configOf(t, weirtest.NewClock(savedAt), "5/hour")
	c.MaxKeys, c.WhenFull = 4096, weir.DenyNewKeys
	l := limiterOf(t, c)
	for i := range 6000 {
		l.Allow(testrig.Key("k", i))
	}
	data := saved(t, l)
	require.LessOrEqual(t, len(data), 20*4096)
	l = restored(t, c, data)
	require.Equal(t, 4096, l.Len())
	require.Equal(t, weir.ReasonFull, l.Take("new", 1).Reason)
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(b []byte) (int, error) { return f(b) }

// Each write stalls Save while the table is rebuilt under other rules.
func TestSaveAcrossChangesOfRules(t *testing.T) {
	clock := weirtest.NewClock(savedAt)
	c := configOf(t, clock, "a=5/hour", "b=5/hour log")
	c.MaxKeys = 16_000 // eight shards, of which a section holds three
	l := limiterOf(t, c)
	for i := range 5000 {
		l.Take(testrig.Key("k", i), 3)
	}
	steps := []func(){
		func() {
			require.NoError(t, l.SetRules(configOf(t, clock, "9/hour fixed", "b=7/hour log", "a=7/hour").Rules...))
		},
		func() { planOf(t, l, l.Rules()...) },
	}
	var b bytes.Buffer
	require.NoError(t, l.Save(writerFunc(func(p []byte) (int, error) {
		if len(steps) > 0 {
			steps[0]()
			steps = steps[1:]
		}
		return b.Write(p)
	})))
	require.Empty(t, steps)
	l = restored(t, c, b.Bytes())
	for i := range 5000 {
		require.Equal(t, []int64{3, 3}, inUse(l, testrig.Key("k", i)))
	}
}

// No rule refills while this runs, so a key's usage is the number of its charges.
func TestSaveUnderTrafficHoldsEveryFinishedCharge(t *testing.T) {
	for _, texts := range [][]string{{"1/day burst 1800"}, {"1800/1800d log", "1/day burst 1800"}} {
		c := configOf(t, nil, texts...)
		c.MaxKeys, c.SweepInterval = 1<<17, time.Millisecond
		l := limiterOf(t, c)
		const keys, workers = 6000, 3
		var begun, finished [keys]atomic.Int64
		var calls atomic.Int64
		var stop atomic.Bool
		var traffic sync.WaitGroup
		for w := range workers {
			traffic.Go(func() {
				for !stop.Load() {
					n := calls.Add(1)
					i := rand.IntN(int(min(n/8+1, keys))) // more keys as time goes on
					if begun[i].Add(1); l.Allow(testrig.Key("k", i)) {
						finished[i].Add(1)
					}
					passing := testrig.Key("passing", int(n)) // for the sweeps to drop
					l.Allow(passing)
					if l.Reset(passing); w == 0 && n%512 == 0 {
						l.Sweep()
						assert.NoError(t, testrig.Rebuild(l))
					}
				}
			})
		}
		for round := 0; round < 5 || calls.Load() < 10*keys; round++ {
			var least [keys]int64
			for i := range least {
				least[i] = finished[i].Load()
			}
			again := restored(t, c, saved(t, l))
			for i := range least {
				for _, units := range inUse(again, testrig.Key("k", i)) {
					// A call that loses a race has its first rule charged twice for a moment.
					if units < least[i] || units > begun[i].Load()+workers {
						stop.Store(true)
						t.Fatalf("key %d has %d units; %d charges had finished and %d begun", i, units, least[i], begun[i].Load())
					}
				}
			}
			_ = again.Close()
		}
		stop.Store(true)
		traffic.Wait()
	}
}

func TestSaveAndRestoreReportMistakes(t *testing.T) {
	c := configOf(t, nil, "5/hour")
	l, full := limiterOf(t, c), errors.New("disk full")
	require.Zero(t, restored(t, c, saved(t, l)).Len())
	l.Allow("k")
	require.ErrorIs(t, l.Save(writerFunc(func([]byte) (int, error) { return 0, full })), full)
	require.ErrorIs(t, l.Save(writerFunc(func([]byte) (int, error) { return 1, nil })), io.ErrShortWrite)
	require.ErrorContains(t, l.Save(nil), "the writer is nil")
	_, err := weir.Restore(c, nil)
	require.ErrorContains(t, err, "the reader is nil")
	_, err = weir.Restore(weir.Config{}, bytes.NewReader(saved(t, l)))
	require.ErrorContains(t, err, "no rules")
	l, err = weir.Restore(c, bytes.NewReader(saved(t, l)[:90]))
	require.ErrorContains(t, err, "cut short")
	require.Nil(t, l)
}

// Each of these has true checksums.
func TestRestoreRefusesImpossibleState(t *testing.T) {
	c := configOf(t, weirtest.NewClock(savedAt), "5/hour", "5/hour log", "5/day calendar")
	l := limiterOf(t, c)
	l.Allow("k")
	good := saved(t, l)
	for want, spoil := range map[string]func(*snapshot.Section){
		"it holds a key twice":       func(*snapshot.Section) {},
		"its time":                   func(s *snapshot.Section) { s.At = math.MaxInt64 },
		"a bucket's numbers":         func(s *snapshot.Section) { s.Rates[0].Period = 0 },
		`rule "5/0s`:                 func(s *snapshot.Section) { s.Columns[0].Period = 0 },
		"the window of rule":         func(s *snapshot.Section) { s.Columns[2].End = s.Columns[2].Start },
		`the usage of rule "5/hour"`: func(s *snapshot.Section) { s.Columns[0].Usage = snapshot.AppendLevel(nil, math.MaxInt64, 0) },
		`the usage of rule "5/day`:   func(s *snapshot.Section) { s.Columns[2].Usage = snapshot.AppendCount(nil, 1<<60) },
		`the usage of rule "5/hour log`: func(s *snapshot.Section) { // out of order
			s.Columns[1].Usage = snapshot.EndLog(snapshot.AppendCall(snapshot.AppendCall(nil, 1, 5), 1, 6))
		},
	} {
		snap, err := snapshot.Read(bytes.NewReader(good))
		require.NoError(t, err)
		var b bytes.Buffer
		s, w := &snap.Sections[0], snapshot.NewWriter(&b, snap.Seed)
		spoil(s)
		require.NoError(t, errors.Join(w.Write(s), w.Write(s), w.Close()))
		_, err = weir.Restore(c, &b)
		require.ErrorContains(t, err, "damaged: "+want)
	}
}

// The files were written on amd64 by a limiter that storedLimiter made. They must never
// change: every later release has to open them, on every platform.
func TestStoredSnapshotsOfFormat1Open(t *testing.T) {
	for file, plans := range map[string]bool{"format1.snapshot": false, "format1-plans.snapshot": true} {
		data, err := os.ReadFile("testdata/" + file)
		require.NoError(t, err)
		want, c := storedLimiter(t, plans)
		c.Clock.(*weirtest.Clock).Advance(20 * time.Second)
		l := restored(t, c, data)
		require.Equal(t, len(keysOfEveryLength), l.Len())
		for _, key := range keysOfEveryLength {
			require.NotContains(t, inUse(l, key), int64(0))
			require.Equal(t, want.Usage(key), l.Usage(key))
		}
	}
}

func storedLimiter(t *testing.T, plans bool) (*weir.Limiter, weir.Config) {
	clock := weirtest.NewClock(savedAt)
	c := configOf(t, clock, "api=20/hour", "21/hour leaky", "20/hour fixed", "20/min sliding", "20/hour log", "20/month Europe/Paris")
	l := limiterOf(t, c)
	caller, unit := l, int64(1)
	if plans {
		rules := l.Rules()
		for i := range rules {
			rules[i].Limit, rules[i].Burst = 1000*rules[i].Limit, 1000*rules[i].Burst
		}
		caller, unit = planOf(t, l, rules...), 1000
	}
	for range 2 {
		clock.Advance(45 * time.Second)
		for i, key := range keysOfEveryLength {
			caller.Settle(key, caller.Take(key, unit), 3*unit*int64(i))
			caller.Take(key, 15*unit)
		}
	}
	require.NoError(t, l.Block("k", 24*time.Hour))
	return l, c
}
