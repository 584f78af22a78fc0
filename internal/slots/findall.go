package slots

import (
	"math/bits"

	"github.com/weir/weir/internal/hook"
)

// MaxSearches is the most tags that one call of [Directory.FindAll] takes. Their slots fit
// the first-level cache.
const MaxSearches = 64

// cachedSlots is the size of array up to which a whole table is likely to be in the cache.
const cachedSlots = 32

// A Search is one tag's result from [Directory.FindAll].
type Search struct {
	Slot Ref
	// State is the first state word of the slot, or Frozen if the tag was not found.
	State uint64
}

// nowhere stands in for a slot of an array that is missing. It is an empty tag, and
// is never written.
var nowhere Word

// Prefetch begins to load the first slot that a lookup of tag will probe.
func (d *Directory) Prefetch(tag uint64) {
	if first, length, ok := d.entry(tag).Load(); ok {
		n, stride := d.Shape(length)
		prefetch(refFrom(first, Home(tag, n)*stride).Word(0))
	}
}

// FindAll looks up many tags. It takes each step for all of them in turn, so that their
// cache misses overlap. Bit i of the result is set if tag i was found in a wide array.
func (d *Directory) FindAll(all *[MaxSearches]Search, tags []uint64) (wide uint64) {
	found, entries, mask, stride := all[:len(tags)], d.Entries, d.Mask, d.Stride
	for i, tag := range tags {
		switch first, length, ok := entries[tag>>EntryShift&mask].Load(); {
		case !ok:
			found[i].Slot = refFrom(&nowhere, 0)
		case length < 1<<WideShift:
			found[i].Slot = refFrom(first, Home(tag, int(length))*stride)
		default:
			n, stride := d.Shape(length)
			found[i].Slot, wide = refFrom(first, Home(tag, n)*stride), wide|1<<(i%MaxSearches)
		}
	}
	// Prefetch the slots, with no branch that waits for one. The first tag's array stands
	// for the table's size, and counts as large if it is wide.
	if len(tags) > 0 && entries[tags[0]>>EntryShift&mask].Len.Load() > cachedSlots {
		for i := range found {
			found[i].Slot.Word(0).Load()
		}
	}
	var rest uint64 // the tags that are not in their first slots
	for i, tag := range tags {
		hook.At(hook.Load)
		if s := &found[i]; s.Slot.Word(0).Load() == tag {
			s.State = s.Slot.Word(First).Load()
		} else {
			s.State, rest = Frozen, rest|1<<(i%MaxSearches)
		}
	}
	for wide &^= rest; rest != 0; rest &= rest - 1 {
		i := bits.TrailingZeros64(rest)
		tag := tags[i]
		if first, length, ok := entries[tag>>EntryShift&mask].Load(); ok {
			n, stride := d.Shape(length)
			words := WordsFrom(first, n*stride)
			if at, ok := Probe(words, stride, tag, Home(tag, n)*stride); ok {
				found[i] = Search{RefTo(words, at), words[at+First].Load()}
				wide |= uint64(min(length>>WideShift, 1)) << (i % MaxSearches)
			}
		}
	}
	return wide
}
