package weir

import (
	"fmt"
	"math/bits"
	"slices"
	"sync/atomic"

	"github.com/weir/weir/internal/keyhash"
)

// AllowBatch sets allowed[i] to what Allow(keys[i]) would return, for each key in
// order, if all the calls were made at one instant. So of a key's repeats, the first
// that fit pass. It is faster than a loop, since it seldom reads the clock and waits
// for many keys' memory at once. It panics if allowed is shorter than keys.
//
// A batch is not a transaction: other calls may come between its keys. With the
// built-in clock, different keys may be decided at different times during the call.
func (l *Limiter) AllowBatch(allowed []bool, keys []string) {
	if len(allowed) < len(keys) {
		panic(fmt.Sprintf("weir: AllowBatch has room for %d results but %d keys; make allowed as long as keys", len(allowed), len(keys)))
	}
	b, ok := l.batches.Get().(*batch)
	if !ok {
		b = new(batch)
	}
	b.group(&l.hasher, keys)
	if l.clock.supplied != nil {
		l.clock.precise() // the only reading; see keyTxn.batched
	}
	for chunk := range slices.Chunk(b.keys, batchChunk) {
		l.decideChunk(&l.plan, chunk)
	}
	for i, at := range b.keyOf {
		k := &b.keys[at]
		allowed[i] = k.calls > 0
		k.calls--
	}
	l.batches.Put(b)
}

// batchChunk is how many keys share a reading of the built-in clock. Their slots fit
// the first-level cache.
const batchChunk = 64

// A batch is the working memory of one call of AllowBatch.
type batch struct {
	keys  []batchKey // the distinct keys, in order of their first calls
	keyOf []int      // for each call, its place in keys
	index []int      // an open-addressed set of places in keys, plus 1
}

// A batchKey is a key's calls in a batch: first all of them, and then those that pass.
type batchKey struct {
	tag   uint64
	calls int64
}

// group hashes the keys and counts the calls of each.
func (b *batch) group(h *keyhash.Hasher, keys []string) {
	width := bits.Len(uint(len(keys))) + 2
	distinct := slices.Grow(b.keys[:0], len(keys))
	keyOf := slices.Grow(b.keyOf[:0], len(keys))[:len(keys)]
	index := slices.Grow(b.index[:0], 1<<width)[:1<<width]
	clear(index)
	for i, key := range keys {
		tag := h.Tag(key)
		at := int(tag >> (64 - width))
		for index[at] != 0 && distinct[index[at]-1].tag != tag {
			at = (at + 1) & (len(index) - 1)
		}
		if index[at] == 0 {
			distinct = append(distinct, batchKey{tag: tag})
			index[at] = len(distinct)
		}
		keyOf[i] = index[at] - 1
		distinct[keyOf[i]].calls++
	}
	b.keys, b.keyOf, b.index = distinct, keyOf, index
}

// decideChunk charges each key for as many of its calls as pass, and lowers its count
// to that. It does what lookup and takeFast do, but each step for all keys in turn.
func (tb *table) decideChunk(numbers *atomic.Pointer[plan], keys []batchKey) {
	var entries [batchChunk]entry
	var now int64
	p, rs := numbers.Load(), tb.ruleSet.Load()
	if rs.directory != nil {
		for i := range keys {
			rs.directory.Prefetch(keys[i].tag>>shardShift, keys[i].tag)
		}
		for i := range keys {
			entries[i] = rs.follow(keys[i].tag)
		}
		now = tb.clock.read().now
	}
	for i := range keys {
		k, e := &keys[i], entries[i]
		if e.rules != nil {
			e = e.atTime(now)
		}
		if e.rules != nil || k.calls == 1 && tb.clock.supplied == nil {
			if p == nil && tb.takeFast(k.tag, e, k.calls, nil) || p != nil && tb.takePlanned(numbers, p, k.tag, e, k.calls, nil) {
				continue
			}
			if k.calls == 1 {
				k.calls = 0
				continue
			}
		}
		k.calls = tb.takeUpTo(numbers, k.tag, k.calls)
	}
}

// takeUpTo decides that many calls of one unit at one instant, and returns how many pass.
func (tb *table) takeUpTo(numbers *atomic.Pointer[plan], tag uint64, calls int64) int64 {
	tx := keyTxn{tb: tb, tag: tag, plan: numbers, precise: true, batched: true}
	for {
		tx.open()
		d := tx.evaluate(1, allRules)
		if !d.Allowed {
			if tx.recordDenials(d.Reason, calls) {
				return 0
			}
			continue
		}
		if n := min(calls, d.Remaining); tx.ensureSlot() && tx.commit(n, allRules) {
			for n < calls && tx.at >= 0 && !tx.recordDenials(ReasonLimited, calls-n) {
				tx.open()
			}
			return n
		}
	}
}
