package monitor

import (
	"cmp"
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
	names  *namer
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

func newTopKeys(window time.Duration, names *namer) *topKeys {
	return &topKeys{names: names, start: time.Now(), window: window, parts: make([]topPart, stripeCount(2, 4, 32))}
}

// current returns the number of the window under way.
func (t *topKeys) current() int64 { return int64(time.Since(t.start) / t.window) }

func (t *topKeys) add(key string) {
	hash, window, first := t.names.hash(key), t.current(), goroutineHash()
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

// A deniedKey is what the summaries hold of one key.
type deniedKey struct {
	start   string
	hash    uint64
	denials int64
}

// list returns the names of up to limit keys, most denied first.
func (t *topKeys) list(limit int) *Top {
	top, merged := t.merge()
	// Ties are not broken by the keys' text, or their order would tell something of it.
	keys := slices.SortedFunc(maps.Values(merged), func(a, b deniedKey) int {
		return cmp.Or(cmp.Compare(b.denials, a.denials), cmp.Compare(a.hash, b.hash))
	})
	top.Keys = make([]KeyCount, min(len(keys), limit))
	for i := range top.Keys {
		top.Keys[i] = KeyCount{t.names.nameFrom(keys[i].start, keys[i].hash), keys[i].denials}
	}
	slices.SortFunc(top.Keys, func(a, b KeyCount) int {
		return cmp.Or(cmp.Compare(b.Denials, a.Denials), cmp.Compare(a.Key, b.Key))
	})
	return top
}

// merge returns the totals of the period covered, and its keys by their hashes.
func (t *topKeys) merge() (*Top, map[uint64]deniedKey) {
	now := t.current()
	oldest := max(now-1, 0)
	top := &Top{Since: t.start.Add(time.Duration(oldest) * t.window).Round(0)}
	for window := oldest; window <= now; window++ {
		top.Slack += int64(missedIn(t.missed[window&1].Load(), window))
	}
	top.Denials = top.Slack

	merged := map[uint64]deniedKey{}
	for i := range t.parts {
		t.parts[i].mergeInto(merged, top, oldest)
	}
	return top, merged
}

func (p *topPart) mergeInto(merged map[uint64]deniedKey, top *Top, oldest int64) {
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
				merged[s.hashes[j]] = deniedKey{s.keys[j].String(), s.hashes[j], merged[s.hashes[j]].denials + count}
			}
		}
	}
}
