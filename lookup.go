package weir

import (
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// This file finds a key for the hot path: by a shortcut if it can, and otherwise
// by way of the key's shard.

// A spot is what the hot path needs to decide on a key that is not blocked. It
// has only four fields, so that the compiler keeps it in registers.
//
// If y is nil there is no spot. The rest is then zero, or says how far the
// search for a new key got: slot is an array's first, and t the index of a slot.
type spot struct {
	y    *layout
	slot slots.Ref
	old  uint64 // the first state word, which may be frozen or vacant
	t    int64  // from y's base, within its span and not before the array's floor
}

// glanceInGo returns a key's tag and, if a shortcut leads to the key, its spot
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
func glanceInGo(l *table, key string, long uint64) (tag uint64, p spot) {
	cal := l.clock.counter.Calibration.Load()
	if n := len(key); keyhash.IsShort(n) {
		tag = keyhash.Scramble(l.hasher.Short(keyhash.Word(key), keyhash.Word(key[n-8:]), n))
	} else {
		tag = max(long, 1)
	}
	if p = l.layout.Load().follow(tag); p.y == nil {
		return tag, p
	}
	if cal == nil {
		return tag, p.at(l.clock.read().now)
	}
	hook.At(hook.Clock)
	if now, ok := cal.Convert(tsc.Read()); ok {
		return tag, p.at(now)
	}
	return tag, spot{}
}

// follow returns the spot that a shortcut leads to, as yet without a time.
func (y *layout) follow(tag uint64) spot {
	c := y.shortcuts
	if c == nil {
		return spot{}
	}
	cut := &c.Entries[tag>>shardShift&c.Mask]
	first := cut.Words.Load()
	hook.At(hook.ReadDirectory)
	n := int(cut.Len.Load())
	if first != cut.Words.Load() || first == nil {
		return spot{}
	}
	words := slots.WordsFrom(first, n*c.Stride)
	at, found := slots.Probe(words, c.Stride, tag, slots.Home(tag, n)*c.Stride)
	if !found {
		return spot{slot: slots.RefTo(words, 0), t: int64(at)}
	}
	hook.At(hook.Load)
	p := spot{y: y, slot: slots.RefTo(words, at)}
	p.old = p.slot.Word(slots.First).Load()
	return p
}

// at returns a spot from follow at a Unix time, or none if that is out of range.
func (p spot) at(now int64) spot {
	if p.t = now - p.y.base; p.t < p.y.shortcuts.NotBefore.Load() || p.t >= p.y.span {
		return spot{}
	}
	return p
}

// seek returns a key's spot by way of its shard, at a time read after old. It
// takes up where missed left off, and gives a new key a slot if insert is set.
// There is no spot if a cost of n is for the general path.
func (l *table) seek(tag uint64, missed spot, n int64, insert bool) spot {
	a := l.arrayOf(tag)
	y := a.rules()
	if !y.isQuick(n) {
		return spot{}
	}
	at := int(missed.t)
	if !missed.slot.IsFirstOf(&a.Array) {
		at = a.Home(tag)
	}
	at, found := a.Probe(tag, at)
	if !found && insert { // a new key has room for any cost that got this far
		at = l.insert(a, tag, at)
		found = at >= 0
	}
	if !found {
		return spot{}
	}
	hook.At(hook.Load)
	old := a.Word(at + slots.First).Load()
	now := l.clock.read().now
	if now-y.base >= y.span || now < a.notBefore() || a.hasBlocks() && a.blockEnd(at) > now {
		return spot{}
	}
	return spot{y: y, slot: a.Ref(at), old: old, t: now - y.base}
}

func (p spot) tag() uint64 { return p.slot.Word(0).Load() }

// prev returns a sliding window's second word, and 0 for any other rule.
func (p spot) prev(g *gate) uint64 {
	if !g.sliding {
		return 0
	}
	hook.At(hook.Load)
	return p.slot.Word(g.column + 1).Load()
}

func (p spot) step(i int, old uint64, n int64) (uint64, verdict) {
	return p.y.meters[i].step(old, p.prev(&p.y.gates[i]), p.t, n)
}
