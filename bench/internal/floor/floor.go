// Package floor does the least that an exact per-key limiter must: it hashes
// the key, loads a word, reads the clock and swaps the word. It has no table
// and limits nothing.
package floor

import (
	"hash/maphash"
	"sync/atomic"
)

// A Floor stands in for a limiter.
type Floor struct {
	seed  maphash.Seed
	clock clock
	word  atomic.Uint64 // the last call's time plus its key's hash
}

// New returns a Floor. It may take some milliseconds to calibrate its clock.
func New() *Floor { return &Floor{seed: maphash.MakeSeed(), clock: newClock()} }

// Allow returns true unless another call overlaps it.
func (f *Floor) Allow(key string) bool {
	hash := maphash.String(f.seed, key)
	old := f.word.Load()
	return f.word.CompareAndSwap(old, f.clock.nanos()+hash)
}
