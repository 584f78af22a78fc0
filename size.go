package weir

import (
	"math"
	"slices"
	"sync/atomic"

	"github.com/weir/weir/internal/slidinglog"
)

// This file decides how large arrays are, and allocates them.

// growth is the ratio between one size of a shard's array and the next. Each
// shard has its sizes at another phase, so shards do not all move at once and
// the table's bytes per key are the average of an array's life, not its worst:
// 27 for a key of one word.
const growth = 1.8

// A size is a number of slots, and the share of them that may be taken.
type size struct{ slots, num, den int64 }

// sizeFor returns the size for shard s to hold that many keys, or most if that is
// less. A large array moves when four fifths full. A small one costs little, so
// it stays under half full for shorter probes.
func (l *Limiter) sizeFor(s *shard, keys, most int64) size {
	const smallKeys = 32
	z := size{max(4*keys, 8), 1, 2}
	if keys > smallKeys {
		step := smallKeys * math.Pow(growth, float64(s.number)/float64(len(l.shards)))
		for step < float64(keys) {
			step *= growth
		}
		z = size{int64(step)*5/4 + 1, 4, 5}
	}
	z.slots = min(z.slots, (most*z.den+z.num-1)/z.num)
	return z
}

// withRoom returns the keys to allow for when a newcomer has found none. Without
// the margin, keys that come and go could keep an array moving.
func withRoom(keys int64) int64 { return keys + keys/8 + 1 }

// newWords returns n words, with the capacity that the runtime allocates anyway.
func newWords(n int) []atomicWord { return slices.Grow([]atomicWord(nil), n)[:n] }

// allocate gives a its slots, using the spare of the array before it if that fits.
func (a *array) allocate(z size, before *array) {
	if spare := before.spare.Swap(nil); spare != nil && len(*spare) == int(z.slots)*a.stride {
		a.words = *spare
	} else {
		a.words = newWords(int(z.slots) * a.stride)
	}
	a.slots = cap(a.words) / a.stride
	a.words = a.words[:a.slots*a.stride]
	a.limit = min(int64(a.slots)*z.num/z.den, a.most)
	a.logs = make([]atomic.Pointer[slidinglog.Log], a.slots*int(a.logWidth))
}

// insert is array.insert for the array of shard s. The last key that fits a
// large array also allocates the next one's words. That takes as long as the rest
// of the move, so growth splits its cost between two calls, and the shard is not
// frozen during the first.
func (l *Limiter) insert(s *shard, a *array, tag uint64, at int) int {
	const large = 4 << 10 / 8 // words
	at, last := a.insert(tag, at)
	if last && len(a.words) >= large && a.limit < a.most {
		words := newWords(int(l.sizeFor(s, withRoom(a.limit), a.most).slots) * a.stride)
		a.spare.Store(&words)
	}
	return at
}
