//go:build !purego

package weir

import "unsafe"

// This file is all of the package's use of unsafe.

const hasShortcuts = true

// wordsFrom returns the n words of an array, given the first.
func wordsFrom(first *atomicWord, n int) []atomicWord { return unsafe.Slice(first, n) }

// A slotRef is a slot's words, as the address of the first.
type slotRef struct{ tag *atomicWord }

func refTo(words []atomicWord, at int) slotRef { return slotRef{&words[at]} }

// word returns one of the slot's words. The column must be one that the slot's
// own layout gives.
func (s slotRef) word(column int) *atomicWord {
	return (*atomicWord)(unsafe.Add(unsafe.Pointer(s.tag), 8*column))
}

func (s slotRef) isFirstOf(words []atomicWord) bool { return len(words) > 0 && s.tag == &words[0] }
