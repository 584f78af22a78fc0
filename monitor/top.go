package monitor

import (
	"cmp"
	"hash/maphash"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// topKeys tracks the most-denied keys of the current window and the previous one.
// It is split into parts, each with its own lock. A caller records its key in the
// first part that is not locked, and never waits for a lock.
type topKeys struct {
	seed   maphash.Seed
	start  time.Time
	window time.Duration
	parts  []topPart // a power of two of them
	// missed counts the denials that found every part locked. It is indexed by
	// window number modulo 2. Each word holds the low 32 bits of the window
	// number in its high half, and the count in its low half.
	missed [2]atomic.Uint64
}

type topPart struct {
	mu        sync.Mutex
	windows   [2]int64 // the window that each summary covers; both are indexed by window modulo 2
	summaries [2]summary
}

func newTopKeys(window time.Duration) *topKeys {
	return &topKeys{seed: maphash.MakeSeed(), start: time.Now(), window: window, parts: make([]topPart, stripeCount(2, 4, 32))}
}

// current returns the number of the window under way.
func (t *topKeys) current() int64 { return int64(time.Since(t.start) / t.window) }

func (t *topKeys) add(key string) {
	hash, window, first := maphash.String(t.seed, key), t.current(), goroutineHash()
	for i := range t.parts {
		if p := &t.parts[(first+i)&(len(t.parts)-1)]; p.mu.TryLock() {
			p.add(window, hash, key)
			p.mu.Unlock()
			return
		}
	}
	for word := &t.missed[window&1]; ; {
		old := word.Load()
		if word.CompareAndSwap(old, uint64(window)<<32+missedIn(old, window)+1) {
			return
		}
	}
}

func missedIn(word uint64, window int64) uint64 {
	if uint32(word>>32) != uint32(window) {
		return 0
	}
	return uint64(uint32(word))
}

func (p *topPart) add(window int64, hash uint64, key string) {
	i := window & 1
	if p.windows[i] < window {
		p.windows[i] = window
		p.summaries[i].clear()
	}
	p.summaries[i].add(hash, key)
}

// list returns up to limit keys, most denied first, formatted by displayKey.
func (t *topKeys) list(limit int, redact func(string) string) *Top {
	now := t.current()
	oldest := max(now-1, 0)
	top := &Top{Since: t.start.Add(time.Duration(oldest) * t.window).Round(0)}
	for window := oldest; window <= now; window++ {
		top.Slack += int64(missedIn(t.missed[window&1].Load(), window))
	}
	top.Denials = top.Slack

	merged := map[uint64]KeyCount{}
	for i := range t.parts {
		t.parts[i].mergeInto(merged, top, oldest)
	}
	keys := slices.SortedFunc(maps.Values(merged), func(a, b KeyCount) int {
		return cmp.Or(cmp.Compare(b.Denials, a.Denials), cmp.Compare(a.Key, b.Key))
	})
	top.Keys = make([]KeyCount, min(len(keys), limit))
	for i := range top.Keys {
		top.Keys[i] = KeyCount{displayKey(keys[i].Key, redact), keys[i].Denials}
	}
	return top
}

func (p *topPart) mergeInto(merged map[uint64]KeyCount, top *Top, oldest int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range p.summaries {
		if p.windows[i] < oldest {
			continue
		}
		s := &p.summaries[i]
		top.Denials += s.total
		top.Slack += s.slack
		for j, count := range s.counts {
			if count > 0 {
				merged[s.hashes[j]] = KeyCount{s.keys[j].String(), merged[s.hashes[j]].Denials + count}
			}
		}
	}
}
