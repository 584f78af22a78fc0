//go:build !purego

package slots

import "unsafe"

// This file holds the limiter's only use of unsafe. Its twin is ref_purego.go.

// HasDirectory says whether this build can use a [Directory], which needs WordsFrom.
const HasDirectory = true

// WordsFrom returns the n words of an array, given the first.
func WordsFrom(first *Word, n int) []Word { return unsafe.Slice(first, n) }

// A Ref points to one slot. It is a single word, so that it fits a register.
type Ref struct{ tag *Word }

// RefTo returns a Ref to the slot at an index.
func RefTo(words []Word, at int) Ref { return Ref{&words[at]} }

// refFrom returns a Ref to the slot at an index, given the array's first word. Nothing
// checks the index.
func refFrom(first *Word, at int) Ref { return Ref{Ref{first}.Word(at)} }

// Ref returns a Ref to the slot at an index.
func (a *Array) Ref(at int) Ref { return Ref{&a.words[at]} }

// Word returns one of the slot's words. Nothing checks that the column is less
// than the array's stride.
func (r Ref) Word(column int) *Word { return (*Word)(unsafe.Add(unsafe.Pointer(r.tag), 8*column)) }

// IsFirstOf reports whether r is known to be the first slot of a.
func (r Ref) IsFirstOf(a *Array) bool { return len(a.words) > 0 && r.tag == &a.words[0] }

// IndexOf returns the index of r's slot, or -1 if that is another array's.
func (a *Array) IndexOf(r Ref) int {
	if at := (uintptr(unsafe.Pointer(r.tag)) - uintptr(unsafe.Pointer(unsafe.SliceData(a.words)))) / 8; at < uintptr(len(a.words)) {
		return int(at)
	}
	return -1
}
