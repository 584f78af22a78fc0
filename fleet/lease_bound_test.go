package fleet_test

import (
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

// A leaseAudit holds a fleet to the bounds in the package comment.
type leaseAudit struct {
	t     *testing.T
	held  int64         // H
	loose *weir.Limiter // the rule plus the stated excess: must pass all that is admitted
	exact *weir.Limiter // the rule itself, charged for all that is admitted

	mu                sync.Mutex
	over, early       int // calls that exact would have decided otherwise
	calls, admitted   int
	shortfall, excess int64
}

func (a *leaseAudit) admit(n int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.admitted++
	d := a.loose.Take("k", n)
	if !d.Allowed {
		a.t.Errorf("over-admitted at %v: %+v", time.Now(), d)
	}
	a.excess = max(a.excess, d.Limit-d.Remaining-a.exact.Rules()[0].Capacity())
	if !a.exact.Take("k", n).Allowed {
		a.over++
		a.exact.Settle("k", a.exact.Take("k", 0), n)
	}
}

func (a *leaseAudit) refuse(n int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	left := a.exact.Peek("k", 0).Remaining
	if left >= n+a.held {
		a.t.Errorf("refused %d with %d left; the bound is %d", n, left, a.held)
	}
	if left >= n {
		a.early++
		a.shortfall = max(a.shortfall, left)
	}
}

// Nodes go busy and idle at random, so that they are often caught holding
// units. The backend's clock is not theirs, and on odd seeds it is far away.
func TestLeasesStayWithinTheirBounds(t *testing.T) {
	const limit, period, nodes = 2000, 2 * time.Second, 3
	for _, rule := range []weir.Rule{
		weir.TokenBucket(limit, period, limit), weir.LeakyBucket(limit, period, limit),
		weir.FixedWindow(limit, period), weir.SlidingWindow(limit, period), weir.SlidingLog(limit, period),
	} {
		t.Run(rule.String(), func(t *testing.T) {
			t.Parallel()
			var over, early int
			for seed := range uint64(4) {
				synctest.Test(t, func(t *testing.T) {
					config := fleet.LeaseConfig{MaxKeys: 1, MaxBatch: []int64{limit / 16, 20}[seed/2]}
					clock := shiftedClock(time.Hour + time.Duration(seed)*377*time.Millisecond)
					audit := &leaseAudit{t: t, held: 2 * nodes * config.MaxBatch, exact: leaseLimiter(t, clock, rule)}
					loose := rule
					if rule.Burst > 0 {
						loose.Burst += audit.held
					} else if rule.Algorithm == weir.AlgorithmSlidingLog {
						loose.Limit += audit.held
					}
					audit.loose = leaseLimiter(t, clock, loose)
					shared := leaseLimiter(t, clock, rule)

					var running sync.WaitGroup
					var all []*lessee
					for i := range uint64(nodes) {
						n := newLessee(t, shared, config)
						all = append(all, n)
						n.link.delay.Store(int64(seed%2) * int64(200*time.Microsecond))
						running.Go(func() { audit.drive(n, rand.New(rand.NewPCG(seed, i)), 7*period) })
					}
					running.Wait()
					var takes int64
					for _, n := range all {
						takes += n.link.takes.Load()
						assert.LessOrEqual(t, n.link.largest.Load(), config.MaxBatch)
						require.NoError(t, n.Close())
					}
					assert.Less(t, takes, int64(audit.calls*3/4))
					t.Logf("H %d: at most %d over and %d left at a refusal; %d calls, %d admitted, %d to the backend",
						audit.held, audit.excess, audit.shortfall, audit.calls, audit.admitted, takes)
					over, early = over+audit.over, early+audit.early
				})
			}
			assert.Positive(t, early, "no call was refused for units held elsewhere")
			if rule.Algorithm != weir.AlgorithmFixedWindow && rule.Algorithm != weir.AlgorithmSlidingWindow {
				assert.Positive(t, over, "no call was admitted late enough to exceed the rule")
			}
		})
	}
}

// drive runs one node's caller for a time.
func (a *leaseAudit) drive(n *lessee, random *rand.Rand, span time.Duration) {
	var mu sync.Mutex
	var cost int64
	var counted bool
	var deniedUntil [4]time.Time
	// The cost alone counts as admitted when the backend says so, as it would
	// without leases. Any batch is larger.
	n.link.observe = func(asked int64, d weir.Decision) {
		mu.Lock()
		defer mu.Unlock()
		switch {
		case asked != cost:
		case d.Allowed:
			counted = true
			a.admit(cost)
		default:
			a.refuse(cost)
			deniedUntil[cost] = time.Now().Add(max(d.RetryAfter, time.Duration(n.link.delay.Load())+1))
		}
	}
	for end := time.Now().Add(span); time.Now().Before(end); {
		pause := 3 * time.Second // lets a bucket fill while units are held
		if time.Until(end) < span/4 {
			pause = time.Second // keeps it drained
		}
		time.Sleep(time.Duration(random.Int64N(int64(pause))))
		gap := []int64{0, 0, 300_000, 2_000_000}[random.IntN(4)]
		for range random.IntN(700) {
			time.Sleep(time.Duration(1 + random.Int64N(gap+1000)))
			if random.IntN(300) == 0 {
				time.Sleep(time.Duration(random.Int64N(int64(time.Second))))
			}
			mu.Lock()
			cost, counted = 1+random.Int64N(3), false
			mu.Unlock()
			start := time.Now()
			d, err := n.TakeContext(a.t.Context(), "k", cost)
			mu.Lock()
			switch {
			case err != nil:
				a.t.Error(err)
			case d.Allowed && !counted:
				a.admit(cost)
			case !d.Allowed && !start.Before(deniedUntil[cost]):
				a.t.Errorf("denied a cost of %d past the backend's RetryAfter", cost)
			}
			mu.Unlock()
			a.mu.Lock()
			a.calls++
			a.mu.Unlock()
		}
	}
}
