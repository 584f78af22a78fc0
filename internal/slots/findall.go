package slots

import "github.com/weir/weir/internal/hook"

// A Search is one tag's part in [Directory.FindAll].
type Search struct {
	// State is the first state word of the tag's slot, or Frozen if that was not found.
	State uint64

	first      *Word  // the directory entry's Words
	length, at uint32 // its Len, and the index of a slot
}

// Slot returns the slot that was found.
func (s *Search) Slot() Ref { return refFrom(s.first, int(s.at)) }

// ExtraColumn returns the column that the slot has if its array is wide, and otherwise 0.
func (s *Search) ExtraColumn(d *Directory) int { return int(s.length>>WideBit) * d.Stride }

// nowhere stands in for a missing array. It is an empty tag, and is never written.
var nowhere Word

// FindAll looks up many tags. It takes each step for all of them in turn, so that their
// cache misses overlap.
func (d *Directory) FindAll(found []Search, tags []uint64) {
	found = found[:len(tags)]
	entries, mask := d.Entries, d.Mask
	for i, tag := range tags {
		e := &entries[tag>>EntryShift&mask]
		first := e.Words.Load()
		hook.At(hook.ReadDirectory)
		length := e.Len.Load()
		if first != e.Words.Load() || first == nil {
			first, length = &nowhere, 0
		}
		n, stride := d.Shape(length)
		found[i].first, found[i].length, found[i].at = first, length, uint32(Home(tag, n)*stride)
	}
	for i := range found { // with no branch that waits for memory
		found[i].State = found[i].Slot().Word(0).Load()
	}
	for i, tag := range tags {
		hook.At(hook.Load)
		s := &found[i]
		if s.State == tag {
			s.State = s.Slot().Word(First).Load()
			continue
		}
		n, stride := d.Shape(s.length)
		words := WordsFrom(s.first, n*stride)
		at, ok := Probe(words, stride, tag, int(s.at))
		if s.State = Frozen; ok {
			s.at, s.State = uint32(at), words[at+First].Load()
		}
	}
}
