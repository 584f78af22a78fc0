package kvlimit

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/weirtest"
)

func TestStoreErrorsReachTheCaller(t *testing.T) {
	broken := errors.New("broken")
	for failing, puts := range map[string]int{
		"get" + sampleMinuteKey: 0, "get" + sampleTenKey: 0,
		"put" + sampleMinuteKey: 0, "put" + sampleTenKey: 1,
	} {
		store := &mapStore{before: func(_ context.Context, op, key string) error {
			if op+key == failing {
				return broken
			}
			return nil
		}}
		l := limiterFor(t, Config{Store: store, Per10Minutes: limitOf(1)})
		r, err := l.Check(t.Context(), sampleIP, "a")
		require.ErrorIs(t, err, broken, failing)
		require.Zero(t, r)
		require.Len(t, store.puts, puts)
		store.before = nil
		require.Zero(t, waitOf(t, l, "a"), "a count that was not written is not remembered")
	}
}

func TestReadsOverlapAndTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var both sync.WaitGroup
		both.Add(2)
		l := limiterFor(t, Config{Store: &mapStore{before: func(ctx context.Context, _, _ string) error {
			both.Done()
			both.Wait() // a deadlock, unless the reads overlap
			<-ctx.Done()
			return ctx.Err()
		}}})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := l.Check(ctx, sampleIP, "a")
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
}

func TestLongValueIsAnError(t *testing.T) {
	store := &mapStore{values: map[string]string{sampleTenKey: strings.Repeat("0", 513)}}
	l := limiterFor(t, Config{Store: store})
	_, err := l.Check(t.Context(), sampleIP, "a")
	require.ErrorContains(t, err, "513 bytes")
	store.values[sampleTenKey] = strings.Repeat("0", 510) + "20"
	require.Equal(t, 600, waitOf(t, l, "a"))
}

func TestRemembersWhatOthersFilled(t *testing.T) {
	clock := weirtest.NewClock(windowStart)
	store := &mapStore{values: map[string]string{sampleMinuteKey: "5", sampleTenKey: "20"}}
	l := limiterFor(t, Config{Store: store, Clock: clock})
	for _, step := range []struct {
		at         time.Duration
		wait, gets int
	}{
		{0, 60, 2}, {time.Minute - 1, 60, 2}, {time.Minute, 600, 2}, {10*time.Minute - 1, 600, 2},
		{10 * time.Minute, 0, 4}, {-1, 0, 6},
	} {
		clock.Set(windowStart.Add(step.at))
		require.Equal(t, step.wait, waitOf(t, l, "a"), step.at)
		require.Equal(t, step.gets, store.gets, step.at)
	}
}

func TestMemoryOfOtherWindows(t *testing.T) {
	var known knownCounts
	now := windowPair{15, 1}
	known.remember("a", now, counts{2, 7})
	known.remember("b", windowPair{9, 0}, counts{1, 1})
	require.Equal(t, counts{2, 7}, known.lookup("a", now), "a slow call does not bring its window back")
	require.Equal(t, counts{unknown(), 7}, known.lookup("a", windowPair{16, 1}))
	require.Equal(t, counts{unknown(), unknown()}, known.lookup("a", windowPair{20, 2}))
}

func TestMemoryIsBounded(t *testing.T) {
	var known knownCounts
	for i := range maxKnownClients + 100 {
		known.remember(strconv.Itoa(i), windowPair{}, counts{1, 1})
	}
	require.Equal(t, maxKnownClients, len(known.clients))
	require.Equal(t, counts{1, 1}, known.lookup(strconv.Itoa(maxKnownClients+99), windowPair{}))
	known.remember("a", windowPair{10, 1}, counts{1, 1})
	require.Equal(t, 1, len(known.clients))
}
