package weir

import (
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// This file finds a key for the hot path: by a shortcut if it can, and otherwise
// by way of the key's shard.

// A entry is what the hot path needs to decide on a key that is not blocked. It
// has only four fields, so that the compiler keeps it in registers.
//
// If y is nil there is no spot. The rest is then zero, or says how far the
// search for a new key got: slot is an array's first, and t the index of a slot.
type entry struct {
	rules *ruleSet
	slot  slots.Ref
	old   uint64 // the first state word, which may be frozen or vacant
	t     int64  // from y's base, within its span and not before the array's floor
}

// lookupGeneric returns a key's tag and, if a shortcut leads to the key, its spot
// at a time read after old. Long is what hasher.unlessShort gives for the key.
//
// With a calibrated counter, it and the assembly load the same shared words, as
// often and in the same order, and write none:
//
//  1. the clock's calibration
//  2. the limiter's layout
//  3. the shortcut's words, its slots, and its words again
//  4. each tag that the probe passes, once
//  5. the slot's first state word
//  6. the counter, then the calibration's anchor and, if trusted, its offset
//  7. the shortcuts' floor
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
	if cal == nil {
		return tag, e.atTime(tb.clock.read().now)
	}
	hook.At(hook.Clock)
	if now, ok := cal.Convert(tsc.Read()); ok {
		return tag, e.atTime(now)
	}
	return tag, entry{}
}

// follow returns the spot that a shortcut leads to, as yet without a time.
func (rs *ruleSet) follow(tag uint64) entry {
	dir := rs.directory
	if dir == nil {
		return entry{}
	}
	de := &dir.Entries[tag>>shardShift&dir.Mask]
	first := de.Words.Load()
	hook.At(hook.ReadDirectory)
	n := int(de.Len.Load())
	if first != de.Words.Load() || first == nil {
		return entry{}
	}
	words := slots.WordsFrom(first, n*dir.Stride)
	at, found := slots.Probe(words, dir.Stride, tag, slots.Home(tag, n)*dir.Stride)
	if !found {
		return entry{slot: slots.RefTo(words, 0), t: int64(at)}
	}
	hook.At(hook.Load)
	e := entry{rules: rs, slot: slots.RefTo(words, at)}
	e.old = e.slot.Word(slots.First).Load()
	return e
}

// atTime returns a spot from follow at a Unix time, or none if that is out of range.
func (e entry) atTime(now int64) entry {
	if e.t = now - e.rules.base; e.t < e.rules.directory.NotBefore.Load() || e.t >= e.rules.span {
		return entry{}
	}
	return e
}

// lookupInShard returns a key's spot by way of its shard, at a time read after old. It
// takes up where missed left off, and gives a new key a slot if insert is set.
// There is no spot if a cost of n is for the general path.
func (tb *table) lookupInShard(tag uint64, missed entry, n int64, insert bool) entry {
	a := tb.arrayOf(tag)
	rs := a.rules()
	if !rs.isFast(n) {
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

func (e entry) step(i int, old uint64, n int64) (uint64, verdict) {
	return e.rules.meters[i].step(old, e.prev(&e.rules.checks[i]), e.t, n)
}
