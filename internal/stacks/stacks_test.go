package stacks_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/stacks"
	"github.com/weir/weir/weirtest"
)

func newLimiter(t *testing.T, rules []weir.Rule, clock weir.Clock) *weir.Limiter {
	l, err := weir.New(weir.Config{Rules: rules, Clock: clock, MaxKeys: 1024, SweepInterval: -1})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, l.Close()) })
	return l
}

func newStore(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
	return newLimiter(t, rules, clock)
}

func TestEveryStackConforms(t *testing.T) {
	require.Len(t, stacks.All(), 1+3+6+6)
	stacks.Conform(t, newStore)
}

func TestEveryStackEqualsTheBareLimiter(t *testing.T) { stacks.Compare(t, newStore) }

// inFakeTime runs test on each stack. The function wrap puts it round a new limiter.
func inFakeTime(t *testing.T, test func(t *testing.T, wrap func(weir.Rule) (weir.Backend, *weir.Limiter))) {
	for _, s := range stacks.All() {
		t.Run(s.String(), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				test(t, func(r weir.Rule) (weir.Backend, *weir.Limiter) {
					l := newLimiter(t, []weir.Rule{r}, nil)
					return s.Wrap(t, l, fleet.LeaseConfig{}), l
				})
			})
		})
	}
}

// A foreign wrapper has only what a Backend must, and Unwrap.
type foreign struct{ weir.Backend }

func (f foreign) Unwrap() weir.Backend { return f.Backend }

func TestEveryStackPacesWaiters(t *testing.T) {
	inFakeTime(t, func(t *testing.T, wrap func(weir.Rule) (weir.Backend, *weir.Limiter)) {
		stack, _ := wrap(weir.LeakyBucket(20, time.Second, 10_000))
		for key, b := range map[string]weir.Backend{"stack": stack, "foreign": foreign{stack}} {
			start := time.Now()
			for range 100 { // which is enough for Leases to want a batch
				_, err := stack.TakeContext(t.Context(), key, 1)
				require.NoError(t, err)
				synctest.Wait()
			}
			for i := range time.Duration(10) {
				_, err := weir.WaitAll(t.Context(), weir.Claim{Backend: b, Key: key, N: 1})
				require.NoError(t, err)
				require.Equal(t, (100+i)*50*time.Millisecond, time.Since(start), key)
			}
		}
	})
}

func TestEveryStackKeepsATicketsPlace(t *testing.T) {
	inFakeTime(t, func(t *testing.T, wrap func(weir.Rule) (weir.Backend, *weir.Limiter)) {
		stack, l := wrap(weir.Concurrency(1, time.Second))
		ticket, err := weir.Acquire(t.Context(), weir.Claim{Backend: stack, Key: "k", N: 1})
		require.NoError(t, err)
		time.Sleep(10 * time.Second)
		assert.False(t, l.Peek("k", 1).Allowed)
		require.NoError(t, ticket.Release())
		assert.True(t, l.Peek("k", 1).Allowed)
	})
}

func TestNoStackChargesAKeyForADeniedRequest(t *testing.T) {
	inFakeTime(t, func(t *testing.T, wrap func(weir.Rule) (weir.Backend, *weir.Limiter)) {
		first, l := wrap(weir.FixedWindow(1, time.Hour))
		second, spent := wrap(weir.FixedWindow(1, time.Hour))
		spent.Take("k", 1)
		for _, key := range []string{"a", "b", "c"} {
			d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: first, Key: key, N: 1}, weir.Claim{Backend: second, Key: "k", N: 1})
			require.NoError(t, err)
			require.False(t, d.Allowed)
		}
		assert.Zero(t, l.Len())
	})
}
