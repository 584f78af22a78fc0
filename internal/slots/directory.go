package slots

import (
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
)

// A Directory lists the words of many arrays, so that a lookup can skip the two cache
// lines that lead to them through an Array. Each has the directory's stride, or is
// wide: it has up to three more words in every slot. A Directory is written only when an array
// is replaced, so its entries need no padding.
//
// It is a cache. An entry that is out of date is harmless, since an array is
// frozen before it is replaced, and nothing is decided by a frozen word.
//
// The fields are exported for the reader, which is written in assembly too.
type Directory struct {
	Entries []Entry
	Mask    uint64 // the number of entries, less one
	Stride  int
	// NotBefore only rises. It is written before an entry, and must be read after it.
	NotBefore atomic.Int64
}

// An Entry leads to an array's words, or nowhere.
type Entry struct {
	// Words is nil while Len changes, and never returns to an array once it has led to a
	// later one. So a Len belongs to a pointer that was read both before and after it.
	Words atomic.Pointer[Word]
	Len   atomic.Uint32 // | more words: 2 bits | slots: 30 bits |
	// Locked admits one writer. Nobody waits for it: other writers leave their
	// work to that one, and readers do without the entry meanwhile.
	Locked atomic.Bool
}

const (
	// EntryShift is the lowest of the bits of a tag that pick its Entry.
	EntryShift = 32
	// WideShift is the position in an Entry's Len of its words beyond the stride.
	WideShift = 30
)

// Load returns e's Words and Len, and whether they belong together and lead anywhere.
func (e *Entry) Load() (first *Word, length uint32, ok bool) {
	first = e.Words.Load()
	hook.At(hook.ReadDirectory)
	length = e.Len.Load()
	return first, length, first == e.Words.Load() && first != nil
}

// Shape returns the number of slots and the stride that an Entry's Len stands for.
func (d *Directory) Shape(length uint32) (slots, stride int) {
	return int(length & (1<<WideShift - 1)), d.Stride + int(length>>WideShift)
}

// NewDirectory returns a Directory of n entries, a power of two, that lead nowhere.
func NewDirectory(n, stride int) *Directory {
	return &Directory{Entries: make([]Entry, n), Mask: uint64(n - 1), Stride: stride}
}

// RaiseNotBefore makes NotBefore at least t.
func (d *Directory) RaiseNotBefore(t int64) {
	for seen := d.NotBefore.Load(); seen < t && !d.NotBefore.CompareAndSwap(seen, t); {
		seen = d.NotBefore.Load()
	}
}

func (d *Directory) entry(tag uint64) *Entry { return &d.Entries[tag>>EntryShift&d.Mask] }

// Extra returns the words beyond the stride in the array that tag's entry last led to.
func (d *Directory) Extra(tag uint64) int { return int(d.entry(tag).Len.Load() >> WideShift) }

// TryLock reports whether it has locked entry i. A writer that gets the lock must
// look again for changes after Set, on behalf of those that did not.
func (d *Directory) TryLock(i int) bool {
	hook.At(hook.LockDirectory)
	return d.Entries[i].Locked.CompareAndSwap(false, true)
}

// Set makes the locked entry i lead to a, or nowhere if a is nil or has no slots,
// and unlocks it. It first raises NotBefore to notBefore, if the entry leads to a.
func (d *Directory) Set(i int, a *Array, notBefore int64) {
	e := &d.Entries[i]
	e.Words.Store(nil)
	if a != nil && a.slots > 0 {
		d.RaiseNotBefore(notBefore)
		e.Len.Store(uint32(a.slots) | uint32(a.stride-d.Stride)<<WideShift)
		hook.At(hook.WriteDirectory)
		e.Words.Store(&a.words[0])
	}
	hook.At(hook.LockDirectory)
	e.Locked.Store(false)
}
