package apitest

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

// A lobby runs callers of Wait on the key "k", inside a synctest bubble.
type lobby struct {
	*weir.Limiter
	t       *testing.T
	start   time.Time
	callers []*lobbyCaller
}

type lobbyCaller struct {
	n      int64
	came   time.Duration
	cancel func()
	done   chan struct{}
	// Set before done is closed.
	left time.Duration
	d    weir.Decision
	err  error
}

// rulesOf parses rules that are separated by commas.
func rulesOf(t *testing.T, text string) (rules []weir.Rule) {
	t.Helper()
	for s := range strings.SplitSeq(text, ",") {
		r, err := weir.ParseRule(s)
		require.NoError(t, err)
		rules = append(rules, r)
	}
	return rules
}

func inLobby(t *testing.T, rules string, test func(t *testing.T, b *lobby)) {
	t.Helper()
	inLobbyWith(t, weir.Config{Rules: rulesOf(t, rules)}, test)
}

// inLobbyWith runs test, and checks that it leaves no waiter behind.
func inLobbyWith(t *testing.T, c weir.Config, test func(t *testing.T, b *lobby)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		c.SweepInterval = -1
		l, err := weir.New(c)
		require.NoError(t, err)
		defer l.Close()
		test(t, &lobby{Limiter: l, t: t, start: time.Now()})
		synctest.Wait()
		l.Reset("k")
		require.NoError(t, l.Wait(endingIn(t, 1), "k", 1), "the key's next caller had to queue")
	})
}

// join starts a caller for each cost, each once the last is asleep or gone.
func (b *lobby) join(costs ...int64) {
	for _, n := range costs {
		ctx, cancel := context.WithCancel(b.t.Context())
		c := &lobbyCaller{n: n, came: time.Since(b.start), cancel: cancel, done: make(chan struct{})}
		b.callers = append(b.callers, c)
		go func() {
			defer close(c.done)
			c.d, c.err = b.WaitContext(ctx, "k", n)
			c.left = time.Since(b.start)
		}()
		synctest.Wait()
	}
}

// at sleeps until some milliseconds from the start.
func (b *lobby) at(ms int) {
	time.Sleep(time.Until(b.start.Add(time.Duration(ms) * time.Millisecond)))
	synctest.Wait()
}

// expect waits for every caller, and checks the millisecond at which each was
// let out: -1 for one that failed.
func (b *lobby) expect(ms ...int) {
	b.t.Helper()
	var want, got []time.Duration
	for _, m := range ms {
		want = append(want, time.Duration(m)*time.Millisecond)
	}
	for _, c := range b.callers {
		<-c.done
		require.Equal(b.t, c.err == nil, c.d.Allowed)
		if c.err != nil {
			c.left = -time.Millisecond
		}
		got = append(got, c.left)
	}
	require.Equal(b.t, want, got)
}

// gone returns how many callers have returned.
func (b *lobby) gone() (n int) {
	synctest.Wait()
	for _, c := range b.callers {
		select {
		case <-c.done:
			n++
		default:
		}
	}
	return n
}

// failure checks that a wait fails at once and charges nothing.
func (b *lobby) failure(ctx context.Context, n int64, want error) weir.Decision {
	b.t.Helper()
	now, before := time.Now(), b.Usage("k")
	d := waitDenial(b.t, b.Wait(ctx, "k", n), want)
	require.Zero(b.t, time.Since(now))
	require.Equal(b.t, before, b.Usage("k"))
	return d
}

func waitDenial(t *testing.T, err, want error) weir.Decision {
	t.Helper()
	require.ErrorIs(t, err, want)
	var failed *weir.WaitError
	require.ErrorAs(t, err, &failed)
	require.False(t, failed.Decision.Allowed)
	return failed.Decision
}

func endingIn(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func TestWaitSchedules(t *testing.T) {
	for _, c := range []struct {
		rules string
		costs []int64
		ms    []int
	}{
		{"1/s burst 2", []int64{1, 1, 1, 1, 1}, []int{0, 0, 1000, 2000, 3000}},
		{"1/s burst 5", []int64{4, 5, 1, 2, 0}, []int{0, 4000, 5000, 7000, 0}},
		{"10/s leaky burst 3", []int64{1, 1, 1, 1, 1}, []int{0, 100, 200, 300, -1}},
		{"10/s leaky burst 5", []int64{5, 1, 3, 2, 1, 1}, []int{0, 500, 600, -1, 900, -1}},
		{"2/s fixed", []int64{1, 1, 1, 1, 2, 1}, []int{0, 0, 1000, 1000, 2000, 3000}},
		{"2/s sliding", []int64{2, 1, 1}, []int{0, 1500, 2000}},
		{"2/s log", []int64{1, 1, 1, 2, 1}, []int{0, 0, 1000, 2000, 3000}},
		{"10/s burst 1,1/s burst 3", []int64{1, 1, 1, 1, 1}, []int{0, 100, 200, 1000, 2000}},
		{"1/s burst 4,10/s leaky burst 9", []int64{4, 4, 1}, []int{0, 4000, 5000}},
		{"10/s leaky burst 9,3/s fixed", []int64{1, 1, 1, 1, 1, 1, 1}, []int{0, 100, 200, 1000, 1100, 1200, 2000}},
		{"2/s log,10/s burst 1", []int64{1, 1, 1, 1, 1}, []int{0, 100, 1000, 1100, 2000}},
	} {
		t.Run(c.rules, func(t *testing.T) {
			inLobby(t, c.rules, func(_ *testing.T, b *lobby) {
				b.join(c.costs...)
				b.expect(c.ms...)
			})
		})
	}
}

func TestWaitIsNotOvertaken(t *testing.T) {
	for name, meanwhile := range map[string]func(b *lobby) error{
		"nothing":     func(*lobby) error { return nil },
		"sweep":       func(b *lobby) error { b.Sweep(); return nil },
		"same rules":  func(b *lobby) error { return b.SetRules(b.Rules()...) },
		"renamed":     func(b *lobby) error { return testrig.Rebuild(b.Limiter) },
		"no block":    func(b *lobby) error { return b.Block("k", 0) },
		"short block": func(b *lobby) error { return b.Block("k", time.Millisecond) },
	} {
		t.Run(name, func(t *testing.T) {
			inLobby(t, "1/s burst 5", func(t *testing.T, b *lobby) {
				b.join(5, 5)
				b.at(3000)
				require.NoError(t, meanwhile(b))
				require.False(t, b.Allow("k"))
				b.at(4000)
				require.Equal(t, 2*time.Second, b.Take("k", 1).RetryAfter)
				require.NoError(t, b.Wait(t.Context(), "other", 5))
				b.join(1)
				b.expect(0, 5000, 6000)
			})
		})
	}
}

func TestWaitDoesNotDrift(t *testing.T) {
	for _, rules := range []string{"3/s leaky burst 300", "3/s burst 1", "3/s leaky burst 300,7/s burst 1"} {
		inLobby(t, rules, func(t *testing.T, b *lobby) {
			b.join(slices.Repeat([]int64{1}, 301)...)
			for i, c := range b.callers {
				<-c.done
				require.NoError(t, c.err)
				require.Equal(t, (time.Duration(i)*time.Second+2)/3, c.left, rules)
			}
		})
	}
	inLobby(t, "3/s leaky burst 1", func(t *testing.T, b *lobby) {
		for range 301 {
			require.NoError(t, b.Wait(t.Context(), "k", 1))
		}
		require.Equal(t, 100*time.Second, time.Since(b.start), "one caller in a loop")
	})
}

func TestWaitQueueFull(t *testing.T) {
	inLobby(t, "out=1/s leaky burst 2", func(t *testing.T, b *lobby) {
		b.join(1, 1, 1)
		b.at(400)
		d := b.failure(t.Context(), 1, weir.ErrQueueFull)
		require.Equal(t, "out", d.Rule)
		require.Equal(t, 600*time.Millisecond, d.RetryAfter)
		require.Equal(t, 1600*time.Millisecond, b.failure(t.Context(), 2, weir.ErrQueueFull).RetryAfter)
		b.at(1000)
		b.join(1)
		require.NoError(t, b.Block("k", 9*time.Second))
		b.at(9000)
		require.Equal(t, time.Second, b.failure(t.Context(), 1, weir.ErrQueueFull).RetryAfter)
		b.expect(0, 1000, 10000, 11000)
	})
}

func TestWaitFailsAtOnce(t *testing.T) {
	for _, algorithm := range []string{"", "leaky", "fixed", "sliding", "log"} {
		inLobby(t, "api=5/s "+algorithm, func(t *testing.T, b *lobby) {
			cancelled, cancel := context.WithCancel(t.Context())
			cancel()
			require.EqualValues(t, 5, b.failure(cancelled, 1, context.Canceled).Remaining)
			b.failure(endingIn(t, 0), 1, context.DeadlineExceeded)
			for _, n := range []int64{-1, 6, math.MaxInt64, math.MinInt64} {
				d := b.failure(t.Context(), n, weir.ErrImpossible)
				require.Equal(t, weir.Never, d.RetryAfter)
				require.Equal(t, weir.ReasonImpossible, d.Reason)
			}
			require.EqualError(t, b.Wait(t.Context(), "k", 6), `weir: waiting on rule "api": the cost can never fit; use a cost from 0 to 5`)
			require.Zero(t, b.Len())

			require.NoError(t, b.Wait(t.Context(), "k", 5))
			d := b.failure(endingIn(t, time.Second-1), 5, context.DeadlineExceeded)
			require.Equal(t, b.Peek("k", 5), d)
			require.ErrorContains(t, b.Wait(endingIn(t, 1), "k", 5), "retry after "+d.RetryAfter.String())
			require.NoError(t, b.Wait(endingIn(t, d.RetryAfter+1), "k", 5))
			require.Equal(t, d.RetryAfter, time.Since(b.start))
		})
	}
}

func TestWaitDeadlineCountsThoseAhead(t *testing.T) {
	for _, rules := range []string{"1/s burst 1", "1/s leaky burst 9"} {
		inLobby(t, rules, func(t *testing.T, b *lobby) {
			b.join(1, 1, 1)
			require.Equal(t, 3*time.Second, b.failure(endingIn(t, 2500*time.Millisecond), 1, context.DeadlineExceeded).RetryAfter)
			require.NoError(t, b.Block("k", time.Minute))
			synctest.Wait()
			d := b.failure(endingIn(t, 61*time.Second), 1, context.DeadlineExceeded)
			require.Equal(t, weir.ReasonBlocked, d.Reason)
			require.Equal(t, 62*time.Second, d.RetryAfter)
			b.expect(0, 60000, 61000)
		})
	}
}

func TestWaitCancelled(t *testing.T) {
	for _, rules := range []string{"slow=1/s burst 1", "slow=1/s leaky burst 3", "9/s burst 1,slow=1/s burst 1,9/s log"} {
		for _, ms := range [][]int{{0, -1, 1000, 2000}, {0, 1000, -1, 2000}, {0, 1000, 2000, -1}, {0, -1, -1, 1000}, {0, -1, -1, -1}} {
			inLobby(t, rules, func(t *testing.T, b *lobby) {
				b.join(1, 1, 1, 1)
				b.at(500)
				next := 4000
				for i, c := range b.callers {
					if ms[i] < 0 {
						c.cancel()
						next -= 1000
					}
				}
				synctest.Wait()
				for i, c := range b.callers {
					if ms[i] < 0 {
						require.Equal(t, "slow", waitDenial(t, c.err, context.Canceled).Rule)
						require.Equal(t, 500*time.Millisecond, c.left)
					}
				}
				b.join(1)
				b.expect(append(ms, next)...)
			})
		}
	}
}

func TestWaitPacesFromWhenTheHeadGaveUp(t *testing.T) {
	inLobby(t, "1/s burst 5,2/s leaky burst 9", func(_ *testing.T, b *lobby) {
		b.join(5, 5, 1, 1)
		b.at(4000)
		b.callers[1].cancel()
		b.expect(0, -1, 4000, 4500)
	})
}

func TestWaitAndBlock(t *testing.T) {
	for _, rules := range []string{"1/s burst 1", "1/s leaky burst 5", "1/s log"} {
		for _, lifted := range []bool{false, true} {
			inLobby(t, rules, func(t *testing.T, b *lobby) {
				b.join(1, 1, 1)
				b.at(500)
				require.NoError(t, b.Block("k", 9500*time.Millisecond))
				b.join(1)
				if b.at(5000); lifted {
					require.NoError(t, b.Block("k", 0))
					b.expect(0, 5000, 6000, 7000)
				} else {
					b.expect(0, 10000, 11000, 12000)
				}
			})
		}
	}
	inLobby(t, "1/min leaky burst 5", func(t *testing.T, b *lobby) {
		b.join(5)
		require.NoError(t, b.Block("k", time.Second))
		b.join(0, 1)
		b.expect(0, 1000, 300000) // a cost of 0 waits for the block alone
	})
	inLobby(t, "1/s", func(t *testing.T, b *lobby) {
		require.NoError(t, b.Block("k", math.MaxInt64))
		b.join(1, 1)
		b.at(1000)
		b.Reset("k")
		b.expect(1000, 2000)
	})
}

func TestWaitAndReset(t *testing.T) {
	inLobby(t, "1/s burst 2", func(t *testing.T, b *lobby) {
		b.join(2, 1, 1, 1)
		b.at(300)
		b.Reset("k")
		require.False(t, b.Allow("k"))
		b.expect(0, 300, 300, 1300)
	})
}

func TestWaitAndSetRules(t *testing.T) {
	for rules, ms := range map[string][]int{
		"10/s burst 2":      {0, 550, 750, 850},
		"1/10s burst 2":     {0, 5500, 25500, 35500},
		"1/s burst 1":       {0, 2000, -1, 3000},
		"2/s fixed":         {0, 1000, 2000, 3000},
		"1/s leaky burst 9": {0, 2000, 3000, 5000},
	} {
		inLobby(t, "1/s burst 2", func(t *testing.T, b *lobby) {
			b.join(2, 1, 2, 1)
			b.at(500)
			require.NoError(t, b.SetRules(rulesOf(t, rules)...))
			if ms[2] < 0 {
				require.Equal(t, 2, b.gone(), "a cost that no longer fits fails at once")
				require.Equal(t, weir.Never, waitDenial(t, b.callers[2].err, weir.ErrImpossible).RetryAfter)
			}
			b.expect(ms...)
		})
	}
	inLobby(t, "1/s burst 2", func(t *testing.T, b *lobby) {
		b.join(2, 2, 2)
		require.NoError(t, b.SetRules(rulesOf(t, "1/s burst 1")...))
		b.join(1)
		b.expect(0, -1, -1, 2000)
	})
}

func TestWaitQueueTooLongToCount(t *testing.T) {
	const year = 365 * 24 * time.Hour
	inLobbyWith(t, weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, year, 1)}}, func(t *testing.T, b *lobby) {
		b.join(slices.Repeat([]int64{1}, 30)...)
		refused := 0
		for i, c := range b.callers {
			if <-c.done; c.err != nil {
				waitDenial(t, c.err, weir.ErrQueueFull)
				require.Zero(t, c.left)
				refused++
			} else {
				require.Equal(t, time.Duration(i)*year, c.left)
			}
		}
		require.Equal(t, 10, refused)
	})
}

func TestWaitWhenTakePassesALeakyQueue(t *testing.T) {
	inLobby(t, "1/10s leaky burst 9,1/s burst 2", func(t *testing.T, b *lobby) {
		b.join(1, 1)
		b.at(9900)
		require.True(t, b.Take("k", 2).Allowed)
		b.expect(0, 10900) // the second bucket is empty at 10 s
	})
	inLobby(t, "1/s leaky burst 9", func(t *testing.T, b *lobby) {
		b.join(1, 1, 1)
		require.True(t, b.Take("k", 3).Allowed)
		b.at(4000)
		b.callers[2].cancel()
		b.expect(0, 1000, -1)
		require.Equal(t, time.Second, b.Peek("k", 0).ResetAfter)
	})
}

func TestWaitDecisionSettles(t *testing.T) {
	inLobby(t, "2/s log,2/s", func(t *testing.T, b *lobby) {
		b.join(2, 2)
		b.expect(0, 1000)
		b.at(1001)
		b.Settle("k", b.callers[1].d, -2)
		require.True(t, b.Take("k", 2).Allowed)
	})
}

func TestWaitIsShortenedByARefund(t *testing.T) {
	for rules, last := range map[string]int{"1/s burst 5": 5000, "5/min log": 64000} {
		inLobby(t, rules, func(_ *testing.T, b *lobby) {
			b.join(5, 5, 1)
			b.at(4000)
			b.Settle("k", b.callers[0].d, -5)
			b.expect(0, 4000, last)
		})
	}
}

func TestWaitForRoomInTheTable(t *testing.T) {
	c := weir.Config{Rules: rulesOf(t, "1/s"), MaxKeys: 1, WhenFull: weir.DenyNewKeys}
	inLobbyWith(t, c, func(t *testing.T, b *lobby) {
		require.True(t, b.Allow("other"))
		require.Equal(t, weir.ReasonFull, b.failure(endingIn(t, time.Millisecond), 1, context.DeadlineExceeded).Reason)
		b.join(1, 1, 0)
		b.expect(1000, 2000, 0)
		require.Equal(t, 1, b.Len())
	})
}

func TestWaitStaysPacedAfterEviction(t *testing.T) {
	inLobbyWith(t, weir.Config{Rules: rulesOf(t, "1/s"), MaxKeys: 1}, func(t *testing.T, b *lobby) {
		b.join(1, 1, 1, 1)
		require.True(t, b.Allow("other"))
		require.EqualValues(t, 1, b.Stats().Evicted)
		b.expect(0, 1000, 2000, 3000)
	})
}

func TestWaitOnAManualClock(t *testing.T) {
	for _, rules := range []string{"1/s burst 1", "1/s leaky burst 9"} {
		clock := new(weirtest.Clock)
		inLobbyWith(t, weir.Config{Rules: rulesOf(t, rules), Clock: clock}, func(t *testing.T, b *lobby) {
			b.join(1, 1, 1, 1, 1, 1)
			require.Equal(t, 5, clock.Sleepers())
			for _, step := range []struct {
				by   time.Duration
				gone int
			}{{time.Second - 1, 1}, {1, 2}, {2 * time.Second, 4}, {-time.Hour, 4}, {time.Second, 4}, {time.Hour - 1, 4}, {1, 5}, {time.Hour, 6}} {
				clock.Advance(step.by)
				require.Equal(t, step.gone, b.gone(), step)
			}
			clock.Advance(-time.Minute)
			b.join(1, 1)
			clock.Advance(time.Minute + time.Second - 1)
			require.Equal(t, 7, b.gone())
			clock.Advance(1)
			b.expect(make([]int, 8)...)
		})
	}
}

type clockWithoutAfter struct{}

func (clockWithoutAfter) Now() time.Time { return time.Now().Add(time.Hour) }

func TestWaitOnAClockWithoutAfter(t *testing.T) {
	inLobbyWith(t, weir.Config{Rules: rulesOf(t, "1/s"), Clock: clockWithoutAfter{}}, func(_ *testing.T, b *lobby) {
		b.join(1, 1, 1)
		b.expect(0, 1000, 2000)
	})
}

func TestWaitTenThousandSleepers(t *testing.T) {
	inLobby(t, "1000/s leaky burst 10000", func(_ *testing.T, b *lobby) {
		b.join(slices.Repeat([]int64{1}, 10_000)...)
		want := make([]int, len(b.callers))
		for i, c := range b.callers {
			if want[i] = i / 2; i%2 == 1 {
				c.cancel()
				want[i] = -1
			}
		}
		b.expect(want...)
	})
}

// What passes under random traffic must also pass a second limiter, by Take.
func TestWaitNeverExceedsARule(t *testing.T) {
	choices := rulesOf(t, "10/s burst 3,4/s burst 6,20/s leaky burst 8,5/s leaky burst 20,2/s leaky burst 30,5/s fixed,9/2s sliding,4/700ms log")
	seen := map[string]int{}
	for seed := range uint64(waitSeeds) {
		r := rand.New(rand.NewPCG(seed, 3))
		var rules []weir.Rule
		for _, i := range r.Perm(len(choices))[:1+r.IntN(3)] {
			rules = append(rules, choices[i])
		}
		inLobbyWith(t, weir.Config{Rules: rules}, func(t *testing.T, b *lobby) {
			b.audit(fmt.Sprint("seed ", seed, rules), b.randomTraffic(r, seen), seen)
		})
	}
	for _, event := range []string{"slept", "cancelled", "queue full", "blocked", "taken past waiters"} {
		require.Greater(t, seen[event], 50, event)
	}
}

const waitSeeds = 200 / testrig.SeedDivisor

type lobbyHistory struct {
	taken  []*lobbyCaller
	blocks [][2]time.Duration
}

func (b *lobby) randomTraffic(r *rand.Rand, seen map[string]int) (h lobbyHistory) {
	for range 80 {
		time.Sleep(time.Duration(r.IntN(3)*r.IntN(300)) * time.Millisecond)
		synctest.Wait()
		now, n := time.Since(b.start), 1+r.Int64N(3)
		switch op := r.IntN(20); {
		case op < 9:
			b.join(n)
		case op < 12 && len(b.callers) > 0:
			b.callers[max(len(b.callers)-1-r.IntN(6), 0)].cancel()
		case op < 17:
			if b.Take("k", n).Allowed {
				h.taken = append(h.taken, &lobbyCaller{n: n, left: now})
				seen["taken past waiters"] += min(len(b.callers)-b.gone(), 1)
			}
		case op == 17:
			d := time.Duration(r.IntN(3)*r.IntN(900)) * time.Millisecond
			require.NoError(b.t, b.Block("k", d))
			for i := 0; i < len(h.blocks) && d == 0; i++ {
				h.blocks[i][1] = min(h.blocks[i][1], now)
			}
			h.blocks = append(h.blocks, [2]time.Duration{now, now + d})
			seen["blocked"]++
		case op == 18:
			require.NoError(b.t, testrig.Rebuild(b.Limiter))
		default:
			b.Sweep()
		}
	}
	return h
}

func (b *lobby) audit(name string, h lobbyHistory, seen map[string]int) {
	t, rules := b.t, b.Rules()
	var served []*lobbyCaller
	for _, c := range b.callers {
		switch <-c.done; {
		case errors.Is(c.err, context.Canceled):
			seen["cancelled"]++
		case errors.Is(c.err, weir.ErrQueueFull):
			seen["queue full"]++
		default:
			require.NoError(t, c.err, name)
			served = append(served, c)
			if c.left > c.came {
				seen["slept"]++
			}
		}
	}
	for _, rule := range rules {
		for i := 1; i < len(served) && rule.Burst > 0; i++ {
			var gap time.Duration // arrival order, and for a leaky bucket its pace
			if rule.Algorithm == weir.AlgorithmLeakyBucket {
				gap = time.Duration(served[i-1].n) * rule.Period / time.Duration(rule.Limit)
			}
			require.GreaterOrEqual(t, served[i].left-served[i-1].left, gap, name)
		}
	}
	clock := weirtest.NewClock(b.start)
	second, err := weir.New(weir.Config{Rules: rules, Clock: clock, SweepInterval: -1})
	require.NoError(t, err)
	passed := slices.Concat(served, h.taken)
	slices.SortStableFunc(passed, func(a, b *lobbyCaller) int { return int(min(max(a.left-b.left, -1), 1)) })
	for _, c := range passed {
		clock.Set(b.start.Add(c.left))
		d := second.Take("k", c.n)
		require.True(t, d.Allowed, "%s: at %v: %+v", name, c.left, d)
		for _, block := range h.blocks {
			require.False(t, block[0] < c.left && c.left < block[1], "%s: at %v, in the block %v", name, c.left, block)
		}
	}
}
