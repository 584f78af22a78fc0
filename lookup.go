package weir

import (
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slidinglog"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// This file finds a key for the kernel: through the directory if it can, and
// otherwise through the key's shard.

// An entry is what the kernel needs to decide on a key that is not blocked. It
// has only four fields, so that the compiler keeps it in registers. (It is not a
// slots.Entry, which is one shard's place in the directory.)
//
// If rules is nil, the lookup missed, and old is the key's tag. The other fields are
// then zero, or record where the probe for a new key ended: slot is the array's first
// slot, and t is the index of the empty slot that the probe reached.
type entry struct {
	rules *ruleSet
	slot  slots.Ref
	old   uint64 // the first state word, which may be frozen or cleared
	t     int64  // time from the base of rules; within its span, and not before the array's builtAt
}

// miss returns the entry of a lookup that got nowhere.
func miss(tag uint64) entry { return entry{old: tag} }

// lookupGeneric is the portable version of lookup.
func lookupGeneric(tb *table, key string) entry { return tb.find(key, 0, nil) }

// lookupIDGeneric is the portable version of lookupID. The first result is unused. It
// puts the entry where lookup has its own, so that both can end in the same assembly.
func lookupIDGeneric(tb *table, id uint64) (_ uint64, e entry) {
	return 0, tb.find("", tb.hasher.ID(id), nil)
}

// lookupAtGeneric is the portable version of lookupAt. The key is passed by its address for the
// same reason.
func lookupAtGeneric(tb *table, key *string, ticks *uint64) entry { return tb.find(*key, 0, ticks) }

// find returns the entry of key or, if key is empty and tag is not 0, of tag. It misses
// unless the directory leads there. The entry's time is read after its state word, unless ticks
// has an earlier reading of the TSC. If that is 0 and not nil, find leaves its own reading there.
//
// With a calibrated TSC, this function and the assembly load the same shared words,
// as often and in the same order, and write none of them:
//
//  1. the clock's Calibration
//  2. the table's ruleSet
//  3. the directory entry's Words, its Len, and its Words again
//  4. each tag that the probe passes, once
//  5. the slot's first state word
//  6. the TSC, then the calibration's Anchor and, if trusted, its Offset
//  7. the directory's NotBefore
//  8. the slot's block word, if it has one
func (tb *table) find(key string, tag uint64, ticks *uint64) entry {
	if n := len(key); keyhash.IsShort(n) { // Hasher.Tag, without the call
		tag = keyhash.Scramble(tb.hasher.Short(keyhash.Word(key), keyhash.Word(key[n-8:]), n))
	} else if tag == 0 {
		tag = tb.hasher.NotShort(key)
	}
	cal := tb.clock.tsc.Calibration.Load()
	rs := tb.ruleSet.Load()
	dir := rs.directory
	if dir == nil {
		return miss(tag)
	}
	first, length, ok := dir.Entries[tag>>shardShift&dir.Mask].Load()
	if !ok {
		return miss(tag)
	}
	n, stride := dir.Shape(length)
	words := slots.WordsFrom(first, n*stride)
	at, found := slots.Probe(words, stride, tag, slots.Home(tag, n)*stride)
	if !found {
		return entry{slot: slots.RefTo(words, 0), old: tag, t: int64(at)}
	}
	hook.At(hook.Load)
	slot := slots.RefTo(words, at)
	old := slot.Word(slots.First).Load()

	var now int64
	switch c := &tb.clock; {
	case cal != nil:
		var own uint64
		if ticks == nil {
			ticks = &own
		}
		if hook.At(hook.Clock); *ticks == 0 {
			*ticks = tsc.Read()
		}
		if now, ok = cal.Convert(*ticks); !ok {
			return miss(tag)
		}
	case c.maxLag == 0 && c.supplied == nil: // clock.read, without the call
		now = c.runtime()
	default:
		now = c.read().now
	}
	if t := now - rs.base; rs.admits(t) && (stride == dir.Stride || !hasBeenBlocked(slot, dir)) {
		return entry{rs, slot, old, t}
	}
	return miss(tag)
}

// admits reports whether the slots that the directory has led to may be evaluated at
// time t: it is not before the directory's NotBefore, nor beyond the rule set's span.
func (rs *ruleSet) admits(t int64) bool { return t >= rs.directory.NotBefore.Load() && t < rs.span }

// hasBeenBlocked reports whether the block word of a slot in one of dir's wide arrays is
// set or frozen. Such a key is left to lookupInShard. The word is loaded last, so that
// no call passes by a state or a time from after Block.
func hasBeenBlocked(slot slots.Ref, dir *slots.Directory) bool {
	return slot.Word(dir.Stride).Load() > slots.Touched
}

// lookupInShard is lookup through the key's shard, given the entry of one that has missed, whose
// probe it resumes. It misses too if the general path is needed. A new key gets a slot if the
// kernel is to take n units, and could.
func (tb *table) lookupInShard(missed entry, n int64, want intent) entry {
	tag := missed.old
	if !tb.fast || tb.backlog(tag).units != 0 {
		return miss(tag)
	}
	a, at := tb.arrayOf(tag), int(missed.t)
	rs := a.rules()
	if !missed.slot.IsFirstOf(&a.Array) {
		at = a.Home(tag)
	}
	at, found := a.Probe(tag, at)
	// The kernel can start a key only from plain words: a plan's needs its rate, and a log an entry.
	if canStart := !rs.planned && rs.logs == 0; !found && canStart && want == take && rs.isFastCost(n) {
		at = tb.insert(a, tag, at)
		found = at >= 0
	}
	if !found {
		return miss(tag)
	}
	hook.At(hook.Load)
	e := entry{rules: rs, slot: a.Ref(at), old: a.Word(at + slots.First).Load()}
	now := tb.clock.read().now
	if e.t = now - rs.base; now >= a.notBefore(rs) && e.isOpen(a.hasBlocks()) {
		return e
	}
	return miss(tag)
}

// logRefs lead to the logs of a slot, or nowhere if array is nil.
type logRefs struct {
	array *array
	first int
}

func (r logRefs) of(m *meter) *atomic.Pointer[slidinglog.Log] { return &r.array.logs[r.first+m.column] }

// logsOf returns those of e's slot, which lead nowhere if its array has been replaced.
func (tb *table) logsOf(e entry) logRefs {
	a := tb.arrayOf(e.slot.Word(0).Load())
	if at := a.IndexOf(e.slot); at >= 0 {
		return logRefs{a, a.firstLog(at)}
	}
	return logRefs{}
}

// isOpen reports whether e's time is within its rule set's span, and its key is not blocked then.
// If wide is set, its slot has a block word.
func (e entry) isOpen(wide bool) bool {
	return e.t < e.rules.span && !(wide && blockEnd(e.slot.Word(e.rules.blockColumn()).Load()) > e.rules.base+e.t)
}

// tag returns the key's tag, whether or not the lookup missed.
func (e entry) tag() uint64 {
	if e.rules == nil {
		return e.old
	}
	return e.slot.Word(0).Load()
}
