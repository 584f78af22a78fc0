package redislimit_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

// firstRelease is the commit whose redislimit first wrote layout 1.
const firstRelease = "b7c3f85"

// An oldNode is a Backend with one rule, in a process that runs firstRelease.
type oldNode struct {
	weir.Backend // for the methods that the tests do not call
	in           *json.Encoder
	out          *json.Decoder
	clock        weir.Clock
	rule         weir.Rule
}

func startOldNode(t *testing.T, s *server, clock weir.Clock) oldNode {
	if exec.Command("git", "cat-file", "-e", firstRelease).Run() != nil && os.Getenv("CI") != "true" {
		t.Skipf("this is not a clone with commit %s", firstRelease)
	}
	dir := t.TempDir()
	out, err := exec.Command("sh", "-ec", `git -C ../.. archive "$1" | tar -x -C "$2"
		cp -R testdata/node "$2/contrib/redislimit"
		go -C "$2/contrib/redislimit" build "$3" -buildvcs=false -o "$2/node" ./node`, "sh", firstRelease, dir, testrig.RaceFlag).CombinedOutput()
	require.NoError(t, err, "%s", out)
	cmd := exec.Command(dir+"/node", "redis://"+s.addr)
	cmd.Stderr = os.Stderr
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = stdin.Close()
		_ = cmd.Wait()
	})
	return oldNode{in: json.NewEncoder(stdin), out: json.NewDecoder(stdout), clock: clock}
}

func (o oldNode) with(rule weir.Rule) weir.Backend {
	o.rule = rule
	return o
}

func (o oldNode) call(op, key string, n int64, taken weir.Decision) (d weir.Decision, err error) {
	err = o.in.Encode(struct {
		Op, Key string
		Rule    weir.Rule
		Now     time.Time
		N       int64
		Taken   weir.Decision
	}{op, key, o.rule, o.clock.Now(), n, taken})
	if err == nil {
		err = o.out.Decode(&d)
	}
	return d, err
}

func (o oldNode) TakeContext(_ context.Context, key string, n int64) (weir.Decision, error) {
	return o.call("take", key, n, weir.Decision{})
}

func (o oldNode) SettleContext(_ context.Context, key string, taken weir.Decision, delta int64) error {
	_, err := o.call("settle", key, delta, taken)
	return err
}

func (o oldNode) BlockContext(_ context.Context, key string, d time.Duration) error {
	_, err := o.call("block", key, int64(d), weir.Decision{})
	return err
}

func TestBesideTheFirstRelease(t *testing.T) {
	t.Parallel()
	s, clock, ctx := startRedis(t), new(weirtest.Clock), t.Context()
	process := startOldNode(t, s, clock)
	for a := range weir.AlgorithmSlidingLog + 1 {
		for _, name := range []string{"", "q"} {
			rule := hourly(a, 20).Named(name)
			old, current := process.with(rule), s.dial(t, clock, rule)

			// One key is called by the old release alone, and its twin by that, then by both.
			t.Run(fmt.Sprint("SameAnswers/", rule), func(t *testing.T) {
				r, alone, shared := rand.New(rand.NewPCG(uint64(a), 9)), t.Name(), t.Name()+"'s twin"
				taken, seen := []weir.Decision{{}}, map[weir.Reason]bool{}
				for step := range 300 {
					node := old
					if step > 40 && r.IntN(2) == 0 {
						node = current
					}
					switch n, op := r.Int64N(8), r.IntN(20); {
					case step%40 == 0:
						require.NoError(t, old.BlockContext(ctx, alone, 10*time.Minute))
						require.NoError(t, node.BlockContext(ctx, shared, 10*time.Minute))
					case op < 12:
						d := take(t, old, alone, n)
						require.Equal(t, d, take(t, node, shared, n), "step %d", step)
						taken, seen[d.Reason] = append(taken[max(len(taken)-5, 0):], d), true
					case op < 16:
						d, delta := pick(r, taken...), pick(r, n, -n)
						require.NoError(t, old.SettleContext(ctx, alone, d, delta))
						require.NoError(t, node.SettleContext(ctx, shared, d, delta))
					default:
						clock.Advance(time.Duration(r.IntN(1500)) * time.Second)
					}
				}
				require.Len(t, seen, 3)
			})

			t.Run(fmt.Sprint("NoMoreAdmitted/", rule), func(t *testing.T) {
				for _, limit := range []int64{3, 19, 21} {
					other := hourly(a, limit).Named(name)
					admitted := func(key string, nodes ...weir.Backend) (passed int) {
						r := rand.New(rand.NewPCG(uint64(limit), 10))
						for range 120 {
							node := pick(r, nodes...)
							if d := take(t, node, key, 1); d.Allowed {
								passed++
							} else if r.IntN(8) == 0 {
								require.NoError(t, node.SettleContext(ctx, key, weir.Decision{Allowed: true}, 1))
							}
						}
						return passed
					}
					key := fmt.Sprint(t.Name(), limit)
					require.LessOrEqual(t, admitted(key+" mixed", current, process.with(other)), admitted(key, old, process.with(other)), limit)
				}
			})
		}
	}

	t.Run("NewRulesAreNotForeignData", func(t *testing.T) {
		old := process.with(weir.TokenBucket(1, time.Hour, 9))
		current := []weir.Backend{s.dial(t, clock, weir.Calendar(3, weir.Month, nil)), s.dial(t, clock, weir.Concurrency(3, time.Hour))}
		for left := int64(2); left >= 0; left-- {
			for _, l := range current {
				require.Equal(t, left, take(t, l, "new", 1).Remaining)
			}
			require.True(t, take(t, old, "new", 1).Allowed)
		}
	})
}
