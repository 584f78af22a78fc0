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

func TestStaleReadsUnderCount(t *testing.T) {
	store := &mapStore{stale: map[string]string{}}
	l := limiterFor(t, Config{Store: store, PerMinute: limitOf(2)})
	for range 4 {
		require.Zero(t, waitOf(t, l, "a"))
	}
	require.Equal(t, "1", store.values[sampleMinuteKey])
	store.stale = nil
	require.Zero(t, waitOf(t, l, "a"))
	store.stale = map[string]string{}
	require.Equal(t, 60, waitOf(t, l, "a"), "a stale read does not reopen a full window")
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

func TestMemoryOfCallsOutOfOrder(t *testing.T) {
	var known fullClients
	now := windowPair{15, 1}
	known.remember("a", now, fullness{minute: true})
	known.remember("a", now, fullness{ten: true})
	known.remember("a", windowPair{14, 1}, fullness{minute: true})
	known.remember("a", windowPair{9, 0}, fullness{minute: true})
	require.Equal(t, fullness{true, true}, known.lookup("a", now))
	require.Zero(t, known.lookup("a", windowPair{14, 1}))
}

func TestMemoryIsBounded(t *testing.T) {
	var known fullClients
	for i := range maxFullClients + 100 {
		known.remember(strconv.Itoa(i), windowPair{}, fullness{ten: true})
	}
	require.Equal(t, maxFullClients, len(known.clients))
	require.True(t, known.lookup(strconv.Itoa(maxFullClients+99), windowPair{}).ten)
	known.remember("a", windowPair{10, 1}, fullness{ten: true})
	require.Equal(t, 1, len(known.clients))
}
