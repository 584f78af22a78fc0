package processes

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/program"
)

const (
	nodes    = 4
	limit    = 1600
	maxBatch = 16
	// held is the most units that the nodes hold unspent.
	held = 2 * nodes * maxBatch
	day  = 24 * time.Hour
)

// No lease expires, and no refill times out, on a slow machine.
var leaseConfig = fleet.LeaseConfig{MaxBatch: maxBatch, TTL: time.Hour, Timeout: time.Minute}

// None of these gives a unit back within a test, unless a day ends.
var rules = []weir.Rule{
	weir.TokenBucket(24, day, limit),
	weir.LeakyBucket(24, day, limit),
	weir.FixedWindow(limit, day),
	weir.SlidingWindow(limit, day),
	weir.SlidingLog(limit, day),
}

func TestFourProcesses(t *testing.T) {
	f := startFleet(t)
	for _, rule := range rules {
		t.Run(rule.Algorithm.String(), func(t *testing.T) {
			t.Run("exact without leases", func(t *testing.T) {
				var got outcome
				f.withinOneDay(t, settings{Rule: rule}, func(settings) {
					// No node makes enough calls to spend the limit alone.
					got = f.tell(t, nodes, order{Calls: limit / 2 / callers, Close: true})
				})
				assert.Equal(t, outcome{Admitted: limit, Asked: nodes * limit / 2}, got)
			})
			t.Run("leases, all busy", func(t *testing.T) { f.testLeases(t, rule, nodes) })
			t.Run("leases, three fall silent", func(t *testing.T) { f.testLeases(t, rule, 1) })
		})
	}
	t.Run("leases on a bucket that refills", f.testRefill)
}

// testLeases has every node take leases, and then some of them call until the
// key is spent.
func (f *testFleet) testLeases(t *testing.T, rule weir.Rule, busy int) {
	var first, rest outcome
	var left int64
	f.withinOneDay(t, settings{Rule: rule, Leases: true}, func(s settings) {
		first = f.tell(t, nodes, order{Calls: limit / 8 / callers})
		rest = f.tell(t, busy, order{Calls: limit / callers})
		f.tell(t, nodes, order{Close: true})
		left = remaining(t, s)
	})
	admitted, least := first.Admitted+rest.Admitted, int64(limit-held)
	if rule.Algorithm == weir.AlgorithmSlidingWindow {
		least -= held
	}
	t.Logf("admitted %d of %d; the first %d took %d calls to the server", admitted, limit, first.Admitted, first.Asked)
	assert.EqualValues(t, limit/2, first.Admitted, "half the limit must pass whole")
	assert.Less(t, first.Asked, first.Admitted/2, "leases must have decided most calls")
	assert.LessOrEqual(t, admitted, int64(limit), "nothing refilled, so nothing may be over-admitted")
	assert.GreaterOrEqual(t, admitted, least)
	assert.Equal(t, limit-admitted, left, "Close must give back all that was not spent")
	if busy < nodes {
		assert.Positive(t, left, "the silent nodes must have held units")
	}
}

// testRefill is the case in which leases can over-admit: the nodes hold units
// while the bucket fills up behind them, and then spend both.
func (f *testFleet) testRefill(t *testing.T) {
	const burst, perSecond = 16 * maxBatch * 2, 500
	s := f.open(t, settings{Rule: weir.TokenBucket(perSecond, time.Second, burst), Leases: true})
	f.tell(t, nodes, order{Calls: burst / 2 / nodes / callers})
	for deadline := time.Now().Add(time.Minute); remaining(t, s) < burst; time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "the bucket did not refill")
	}
	start := time.Now()
	got := f.tell(t, nodes, order{Calls: burst / callers})
	exact := burst + int64(time.Since(start).Seconds()*perSecond)
	f.tell(t, nodes, order{Close: true})
	t.Logf("admitted %d; an exact limiter admits at most %d", got.Admitted, exact)
	assert.LessOrEqual(t, got.Admitted, exact+held)
	assert.GreaterOrEqual(t, got.Admitted, int64(burst-held))
}

func TestProcessesNeverExceedAFairCeiling(t *testing.T) {
	for _, rule := range []weir.Rule{weir.TokenBucket(24, day, limit), weir.Concurrency(limit, day)} {
		f := startFleet(t)
		s := f.open(t, settings{Rule: rule, Fair: true})
		got := f.tell(t, nodes, order{Calls: limit / callers, Close: true})
		s.Key = ""
		assert.Equal(t, limit-got.Admitted, remaining(t, s), rule)
		assert.Greater(t, got.Admitted, int64(limit/5), "every key may use what is above the reserve")
		assert.Less(t, got.Admitted, int64(limit), "some is kept for a key that has used nothing")
	}
}

func TestOnlyAKilledProcessLosesItsPlaces(t *testing.T) {
	const hold, each = time.Second, 2
	f := startFleet(t)
	s := f.open(t, settings{Rule: weir.Concurrency(nodes*each, hold)})
	f.tell(t, nodes, order{Hold: each})
	staysAt := func(free int64) {
		for end := time.Now().Add(3 * hold); time.Now().Before(end); time.Sleep(hold / 10) {
			require.Equal(t, free, remaining(t, s))
		}
	}
	staysAt(0)

	f.nodes[0].Stop()
	// The server is on this machine, so it has the same clock.
	time.Sleep(2*hold + hold/10)
	staysAt(each)
}

// A testFleet is a server and the processes that share it.
type testFleet struct {
	url   string
	nodes []*program.Server
	keys  int
}

func startFleet(t *testing.T) *testFleet {
	server := program.Redis(t)
	self, err := os.Executable()
	require.NoError(t, err)
	f := &testFleet{url: "redis://" + server.Addr}
	for range nodes {
		node := program.Serve(t, func(addr, _ string) *exec.Cmd {
			cmd := exec.Command(self)
			cmd.Env = append(os.Environ(), addrVariable+"="+addr)
			return cmd
		})
		t.Cleanup(func() { assert.NotContains(t, node.Output(), "DATA RACE") })
		f.nodes = append(f.nodes, node)
	}
	return f
}

// open gives every node a new backend, on a new key.
func (f *testFleet) open(t *testing.T, s settings) settings {
	f.keys++
	s.URL, s.Key = f.url, fmt.Sprint("key-", f.keys)
	f.tell(t, nodes, order{Open: &s})
	return s
}

// withinOneDay opens a key and calls run, and does both again if a window ended
// meanwhile. The server is on this machine, so it has the same clock.
func (f *testFleet) withinOneDay(t *testing.T, s settings, run func(settings)) {
	for {
		// The margins are for leases, which may end short of their window.
		start := time.Now().Add(-time.Second)
		run(f.open(t, s))
		if start.Truncate(day).Equal(time.Now().Add(time.Second).Truncate(day)) {
			return
		}
	}
}

// tell gives the first n nodes an order at once, and adds up the outcomes.
func (f *testFleet) tell(t *testing.T, n int, o order) (sum outcome) {
	t.Helper()
	body, err := json.Marshal(o)
	require.NoError(t, err)
	outcomes := make([]outcome, n)
	var group errgroup.Group
	for i, node := range f.nodes[:n] {
		group.Go(func() error {
			res, err := http.Post(node.URL(), "application/json", bytes.NewReader(body))
			if err != nil {
				return err
			}
			defer res.Body.Close()
			if res.StatusCode != http.StatusOK {
				text, _ := io.ReadAll(res.Body)
				return fmt.Errorf("node %d: %s", i, text)
			}
			return json.NewDecoder(res.Body).Decode(&outcomes[i])
		})
	}
	require.NoError(t, group.Wait())
	for _, each := range outcomes {
		sum.Admitted += each.Admitted
		sum.Asked += each.Asked
	}
	return sum
}

// remaining asks the server how many units the key has left.
func remaining(t *testing.T, s settings) int64 {
	l, err := redislimit.Dial(s.URL, redislimit.Config{Prefix: "weir", Rules: []weir.Rule{s.Rule}})
	require.NoError(t, err)
	defer l.Close()
	d, err := l.TakeContext(t.Context(), s.Key, 0)
	require.NoError(t, err)
	return d.Remaining
}
