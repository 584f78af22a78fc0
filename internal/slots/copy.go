package slots

import (
	"math/bits"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
)

// Freeze returns once every state word is frozen, those of empty slots too: a tag
// may still be written, but no state can follow it. Callers share the work, and
// none waits for another.
//
// An owner that keeps state beside the array freezes it in also, which is called
// with ranges of slot numbers and must be safe to repeat.
//
//go:noinline // the closure of an inlined copy would keep its calls to hook.At
func (a *Array) Freeze(also func(from, to int)) {
	a.freezing.do(a.slots, func(from, to int) {
		words, stride := a.words[from*a.stride:to*a.stride], a.stride
		for column := First; column < stride; column++ {
			for i := column; i < len(words); i += stride {
				hook.At(hook.Freeze)
				atomic.OrUint64((*uint64)(&words[i]), Frozen)
			}
		}
		also(from, to)
	})
}

// sharedWork splits an idempotent job into at most 32 chunks that any goroutine
// can finish. Each caller takes chunks that nobody has begun, then repeats any
// that are still unfinished, so nobody waits.
type sharedWork struct {
	begun atomic.Uint32 // chunks handed out; may exceed their number
	done  atomic.Uint32 // a bit for each chunk that someone has finished
}

// do returns once work has been run over all of [0, n), by anyone.
func (w *sharedWork) do(n int, work func(from, to int)) {
	size := max((n+31)/32, 64)
	chunks := (n + size - 1) / size
	run := func(chunk int) {
		if w.done.Load()&(1<<chunk) == 0 {
			work(chunk*size, min((chunk+1)*size, n))
			w.done.Or(1 << chunk)
		}
	}
	for int(w.begun.Load()) < chunks {
		if chunk := int(w.begun.Add(1)) - 1; chunk < chunks {
			run(chunk)
		}
	}
	for chunk := range chunks {
		run(chunk)
	}
}

// AtLeast returns the slots of a frozen array whose first payload is at least
// least, which is from Touched to PayloadEnd. It does not branch on a slot's
// contents, since that branch would often be mispredicted.
func (a *Array) AtLeast(least uint64) Set {
	found, words, stride := NewSet(a.slots), a.words, a.stride
	for i := range found {
		part := words[64*i*stride : min(64*(i+1)*stride, len(words))]
		var set uint64
		for at := len(part) - stride + First; uint(at) < uint(len(part)); at -= stride {
			_, within := bits.Sub64(part[at].Load()&^(Frozen|Refused)-least, PayloadEnd-least, 0)
			set, _ = bits.Add64(set, set, within)
		}
		found[i] = set
	}
	return found
}

// Place writes a tag to a private array, and returns the index of its slot. The
// caller assigns the state words, and calls SetCount when it has placed them all.
func (a *Array) Place(tag uint64) int { return place(a.words, a.slots, a.stride, tag) }

// PlaceNew is Place for a tag that a may hold already, and reports false if it does.
// It also assigns the first state word.
func (a *Array) PlaceNew(tag uint64, first Word) bool {
	at, found := Probe(a.words, a.stride, tag, a.Home(tag))
	if !found {
		a.words[at], a.words[at+First] = Word(tag), first
	}
	return !found
}

// SetCount tells a private array how many tags it has been given by Place or Fill.
func (a *Array) SetCount(n int64) { a.count.Store(n) }

func place(words []Word, slots, stride int, tag uint64) int {
	at := Home(tag, slots) * stride
	for words[at] != 0 {
		if at += stride; at == len(words) {
			at = 0
		}
	}
	words[at] = Word(tag)
	return at
}

// Fill copies some slots of a frozen array into a, which is private and whose
// slots are at least as wide.
func (a *Array) Fill(from *Array, keep Set) {
	if a.stride == pair {
		fillPairs(a.words, from.words, keep)
		return
	}
	for slot := keep.Next(0, from.slots); slot < from.slots; slot = keep.Next(slot+1, from.slots) {
		hook.At(hook.Copy)
		old := from.words[slot*from.stride:][:from.stride]
		at := place(a.words, a.slots, a.stride, old[0].Load())
		for column := First; column < len(old); column++ {
			a.words[at+column] = thawed(old[column].Load())
		}
	}
}

// pair is the stride of a slot with one state word.
const pair = First + 1

// fillPairs is Fill for that stride. As a constant it saves a quarter of the time.
func fillPairs(words, old []Word, keep Set) {
	for i, rest := range keep {
		for ; rest != 0; rest &= rest - 1 {
			hook.At(hook.Copy)
			at := (i*64 + bits.TrailingZeros64(rest)) * pair
			state := thawed(old[at+First].Load())
			words[place(words, len(words)/pair, pair, old[at].Load())+First] = state
		}
	}
}

// thawed returns the copy of a frozen state word.
func thawed(word uint64) Word {
	if word &^= Frozen; word == 0 || isCleared(word) {
		return Touched
	}
	return Word(word)
}
