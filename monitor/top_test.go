package monitor

import (
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
)

func plainNames() *namer { return newNamer(Config{ShowKeys: true}) }

func TestTopKeepsItsErrorBound(t *testing.T) {
	const total = 50_000
	top, truth := newTopKeys(time.Hour, plainNames()), map[string]int64{}
	zipf := rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 1, 1e6)
	for i := range total {
		key := strconv.FormatUint(zipf.Uint64(), 10)
		truth[key]++
		busy := &top.parts[i%len(top.parts)].mu // so that more than one part is used
		busy.Lock()
		top.add(key)
		busy.Unlock()
	}
	got := top.list(total)
	require.EqualValues(t, total, got.Denials)
	require.Positive(t, got.Slack)
	require.LessOrEqual(t, got.Slack, got.Denials/129)
	require.Equal(t, "0", got.Keys[0].Key)
	for _, k := range got.Keys {
		truth[k.Key] -= k.Denials
	}
	for key, short := range truth {
		require.True(t, short >= 0 && short <= got.Slack, "key %s is short by %d", key, short)
	}
	require.Len(t, top.list(3).Keys, 3)
}

func TestTopWaitsForNobodyAndForgets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		top, start := newTopKeys(time.Minute, plainNames()), time.Now()
		top.add("old")
		for i := range top.parts {
			top.parts[i].mu.Lock()
		}
		top.add("missed")
		for i := range top.parts {
			top.parts[i].mu.Unlock()
		}
		time.Sleep(time.Minute)
		top.add("new")
		require.Equal(t, &Top{start, 3, 1, []KeyCount{{"new", 1}, {"old", 1}}}, top.list(9))
		time.Sleep(time.Minute)
		top.add("new")
		require.Equal(t, &Top{start.Add(time.Minute), 2, 0, []KeyCount{{"new", 2}}}, top.list(9))
		time.Sleep(2 * time.Minute)
		require.Empty(t, top.list(9).Keys)
	})
}

func TestTopCopiesAndCutsKeys(t *testing.T) {
	top, start := newTopKeys(time.Hour, plainNames()), strings.Repeat("x", 128)
	buffer := []byte(start + "tail")
	top.add(unsafe.String(&buffer[0], len(buffer)))
	clear(buffer)
	top.add(start + "other tail")
	top.add(start)
	require.Equal(t, []KeyCount{{start, 1}, {start + "…", 1}, {start + "…", 1}}, top.list(9).Keys)
}

func TestGoroutinesSpreadOverStripes(t *testing.T) {
	counts := newCounters()
	var started, added sync.WaitGroup
	started.Add(32)
	for range 32 {
		added.Go(func() {
			started.Done()
			started.Wait() // so that none is given a stack that another has left
			counts.add(0)
		})
	}
	added.Wait()
	used := int64(0)
	for i := range counts {
		used += min(counts[i][0].Load(), 1)
	}
	require.Greater(t, used, int64(4))
	require.Zero(t, uintptr(unsafe.Pointer(&counts[0]))%128, "alignment")
}
