package kvlimit

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// slowStore takes a second over each call, and then returns err.
func slowStore(err error) *mapStore {
	return &mapStore{before: func(ctx context.Context, _, _ string) error {
		select {
		case <-time.After(time.Second):
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}}
}

// together makes n overlapping calls, and counts each outcome.
func together(n int, call func(i int) int) map[int]int {
	outcomes := make([]int, n)
	var callers sync.WaitGroup
	for i := range outcomes {
		callers.Go(func() { outcomes[i] = call(i) })
	}
	callers.Wait()
	counts := map[int]int{}
	for _, outcome := range outcomes {
		counts[outcome]++
	}
	return counts
}

func TestOverlappingCallsAreExactOnASlowStore(t *testing.T) {
	for name, stale := range map[string]map[string]string{"fresh reads": nil, "stale reads": {}} {
		synctest.Test(t, func(t *testing.T) {
			store := slowStore(nil)
			store.stale = stale
			l := limiterFor(t, Config{Store: store})
			require.Equal(t, map[int]int{0: 5, 60: 45}, together(50, func(int) int { return waitOf(t, l, "a") }), name)
			require.Equal(t, map[string]string{sampleMinuteKey: "5", sampleTenKey: "5"}, store.values, name)
			require.Equal(t, 10, store.gets, name)
			require.Empty(t, l.stored.turns.lines, name)
		})
	}
}

func TestClientsDoNotWaitForOneAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := limiterFor(t, Config{Store: slowStore(nil)}), time.Now()
		require.Equal(t, map[int]int{0: 1000}, together(1000, func(i int) int { return waitOf(t, l, fmt.Sprint(i)) }))
		require.Equal(t, 3*time.Second, time.Since(start), "the reads, and each write")
	})
}

func TestACallThatGivesUpLeavesTheOthersTheirTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := limiterFor(t, Config{Store: slowStore(nil)}), time.Now()
		var callers sync.WaitGroup
		// The first gives up in the Store, and the second while it waits for the first.
		for _, patience := range []time.Duration{500 * time.Millisecond, 100 * time.Millisecond} {
			callers.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				_, err := l.Check(ctx, sampleIP, "a")
				assert.ErrorIs(t, err, context.DeadlineExceeded)
				assert.Equal(t, patience, time.Since(start))
			})
			synctest.Wait()
		}
		require.Equal(t, map[int]int{0: 5, 60: 4}, together(9, func(int) int { return waitOf(t, l, "a") }))
		callers.Wait()
		require.Empty(t, l.stored.turns.lines)
	})
}

func TestCallsDoNotQueueForAStoreThatTimesOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := slowStore(context.DeadlineExceeded)
		l, start := limiterFor(t, Config{Store: store}), time.Now()
		together(50, func(int) int {
			_, err := l.Check(t.Context(), sampleIP, "a")
			assert.ErrorIs(t, err, context.DeadlineExceeded)
			return 0
		})
		require.Equal(t, time.Second, time.Since(start))
		store.before = nil
		require.Zero(t, waitOf(t, l, "a"))
	})
}

func TestStaleReadsDoNotUndoTheLimitersOwnWrites(t *testing.T) {
	store := &mapStore{stale: map[string]string{}}
	store.before = func(_ context.Context, op, key string) error {
		if op == "put" && strings.Contains(key, ":t:") {
			return errors.New("broken")
		}
		return nil
	}
	l := limiterFor(t, Config{Store: store})
	_, err := l.Check(t.Context(), sampleIP, "a")
	require.Error(t, err)
	store.before = nil
	require.Zero(t, waitOf(t, l, "a"))
	require.Equal(t, map[string]string{sampleMinuteKey: "2", sampleTenKey: "1"}, store.values)

	store.stale = map[string]string{sampleMinuteKey: "4"}
	require.Zero(t, waitOf(t, l, "a"))
	require.Equal(t, map[string]string{sampleMinuteKey: "5", sampleTenKey: "2"}, store.values, "others' higher counts are taken up")
	require.Equal(t, 60, waitOf(t, l, "a"))
}
