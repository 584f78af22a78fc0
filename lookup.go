package weir

import (
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// This file finds a key for the fast path: through the directory if it can, and
// otherwise through the key's shard.

// An entry is what the fast path needs to decide on a key that is not blocked. It
// has only four fields, so that the compiler keeps it in registers. (It is not a
// slots.Entry, which is one shard's place in the directory.)
//
// If rules is nil, the lookup missed. The other fields are then zero, or record
// where the probe for a new key ended: slot is the array's first slot, and t is the
// index of the empty slot that the probe reached.
type entry struct {
	rules *ruleSet
	slot  slots.Ref
	old   uint64 // the first state word, which may be frozen or cleared
	t     int64  // time from the base of rules; within its span, and not before the array's builtAt
}

// lookupGeneric is the portable version of lookup. It returns a key's tag and, if
// the directory leads to the key, its entry, with a time read after the state word.
// The caller passes Hasher.UnlessShort(key) as long, or an empty key and any tag.
//
// With a calibrated TSC, this function and the assembly load the same shared words,
// as often and in the same order, and write none:
//
//  1. the clock's Calibration
//  2. the table's ruleSet
//  3. the directory entry's Words, its Len, and its Words again
//  4. each tag that the probe passes, once
//  5. the slot's first state word
//  6. the TSC, then the calibration's Anchor and, if trusted, its Offset
//  7. the directory's NotBefore
//  8. the slot's block word, if it has one
func lookupGeneric(tb *table, key string, long uint64) (tag uint64, e entry) {
	cal := tb.clock.tsc.Calibration.Load()
	if n := len(key); keyhash.IsShort(n) {
		tag = keyhash.Scramble(tb.hasher.Short(keyhash.Word(key), keyhash.Word(key[n-8:]), n))
	} else {
		tag = max(long, 1)
	}
	if e = tb.ruleSet.Load().follow(tag); e.rules == nil {
		return tag, e
	}
	var now int64
	if cal == nil {
		now = tb.clock.read().now
	} else {
		hook.At(hook.Clock)
		var ok bool
		if now, ok = cal.Convert(tsc.Read()); !ok {
			return tag, entry{}
		}
	}
	block := int(e.t)
	if e = e.atTime(now); e.rules != nil && hasBeenBlocked(e.slot, block) {
		return tag, entry{}
	}
	return tag, e
}

// follow looks tag up through the directory. The entry has no time yet: its t is the
// column of the slot's block word, or 0.
func (rs *ruleSet) follow(tag uint64) entry {
	dir := rs.directory
	if dir == nil {
		return entry{}
	}
	de := &dir.Entries[tag>>shardShift&dir.Mask]
	first := de.Words.Load()
	hook.At(hook.ReadDirectory)
	n, stride := dir.Shape(de.Len.Load())
	if first != de.Words.Load() || first == nil {
		return entry{}
	}
	words := slots.WordsFrom(first, n*stride)
	at, found := slots.Probe(words, stride, tag, slots.Home(tag, n)*stride)
	if !found {
		return entry{slot: slots.RefTo(words, 0), t: int64(at)}
	}
	hook.At(hook.Load)
	e := entry{rules: rs, slot: slots.RefTo(words, at)}
	e.old = e.slot.Word(slots.First).Load()
	if stride != dir.Stride {
		e.t = int64(dir.Stride)
	}
	return e
}

// atTime completes an entry from follow with a Unix time. It returns a miss if the
// time is before the directory's NotBefore or beyond the rule set's span.
func (e entry) atTime(now int64) entry {
	if e.t = now - e.rules.base; e.t < e.rules.directory.NotBefore.Load() || e.t >= e.rules.span {
		return entry{}
	}
	return e
}

// hasBeenBlocked reports whether a slot's block word, at a column that is 0 if it has
// none, is set or frozen. Such a key is left to lookupInShard. The word is loaded last,
// so that no call passes by a state or a time from after Block.
func hasBeenBlocked(slot slots.Ref, column int) bool {
	return column != 0 && slot.Word(column).Load() > slots.Touched
}

// lookupInShard finds a key's entry through its shard, with a time read after the
// state word. It resumes the probe recorded in missed, and gives a new key a slot if
// insert is set. It returns a miss if the rules, or that new key's cost of n, need
// the general path.
func (tb *table) lookupInShard(tag uint64, missed entry, n int64, insert bool) entry {
	a := tb.arrayOf(tag)
	rs := a.rules()
	if !rs.fast || insert && !rs.isFast(n) {
		return entry{}
	}
	at := int(missed.t)
	if !missed.slot.IsFirstOf(&a.Array) {
		at = a.Home(tag)
	}
	at, found := a.Probe(tag, at)
	if !found && insert { // a new key has room for any cost that got this far
		at = tb.insert(a, tag, at)
		found = at >= 0
	}
	if !found {
		return entry{}
	}
	hook.At(hook.Load)
	old := a.Word(at + slots.First).Load()
	now := tb.clock.read().now
	if now-rs.base >= rs.span || now < a.notBefore() || a.hasBlocks() && a.blockEnd(at) > now {
		return entry{}
	}
	return entry{rules: rs, slot: a.Ref(at), old: old, t: now - rs.base}
}

func (e entry) tag() uint64 { return e.slot.Word(0).Load() }

// prev returns a sliding window's second word, and 0 for any other rule.
func (e entry) prev(fc *fastCheck) uint64 {
	if !fc.sliding {
		return 0
	}
	hook.At(hook.Load)
	return e.slot.Word(fc.column + 1).Load()
}

// step runs the exact test of rule i, whose word is old, at the entry's time.
func (e entry) step(i int, old uint64, n int64) (uint64, verdict) {
	return e.rules.meters[i].step(old, e.prev(&e.rules.checks[i]), e.t, n)
}
