package weir

import (
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slidinglog"
)

// A view is one call's picture of one key: its state under every rule, and a
// time read after that state. Every operation but those of quick.go opens a
// view, computes with the meters and stores by CAS, opening it again if that
// fails.
type view struct {
	l   *Limiter
	tag uint64

	a  *array
	at int // the key's slot, or -1; the cells are then zero

	read    reading
	precise bool  // read by the runtime's clock, not the counter
	now     int64 // Unix time: read, raised to whatever the state has seen
	t       int64 // now, from the layout's base
	lag     int64 // now, less what the clock itself says

	block uint64 // the block word as loaded, or 0
	cells [maxRules]cell
}

// A cell is a rule's words or log as loaded, flags included.
type cell struct {
	word, prev uint64
	log        *slidinglog.Log
}

func (c *cell) state() state {
	return state{word: payload(c.word), prev: payload(c.prev), log: c.log.Thawed()}
}

func (c *cell) isFrozen() bool { return (c.word|c.prev)&frozenBit != 0 || c.log.IsFrozen() }

// load reads a rule's cell from a slot.
func (c *cell) load(a *array, at int, m *meter) {
	switch m.kind {
	case kindLog:
		*c = cell{log: a.log(at, m.column).Load()}
	case kindSliding:
		// The two words belong together if the first has not changed meanwhile.
		for first := &a.words[at+m.column]; ; {
			*c = cell{word: first.Load()}
			hook.At(hook.Load)
			if c.prev = a.words[at+m.column+1].Load(); c.prev == 0 || c.word == first.Load() {
				return
			}
		}
	default:
		*c = cell{word: a.words[at+m.column].Load()}
	}
}

// A block word holds the end of the block, in nanoseconds from minTime.
// So 0 and blank are blocks that ended long ago.
func blockWord(now, d int64) uint64 { return min(uint64(now-minTime)+uint64(d), frozenBit-1) }

func blockEnd(word uint64) int64 { return int64(word&^frozenBit) + minTime }

func (v *view) meters() []meter { return v.a.layout.meters }

// open loads the key's state and then the time, finishing any move in the way.
func (v *view) open() {
	s := v.l.shard(v.tag)
	for {
		wasAbsent := v.a != nil && v.at < 0
		if v.a = s.current.Load(); !v.load() {
			v.l.replace(s, v.a, unread)
			continue
		}
		switch {
		case v.precise:
			v.read = v.l.clock.precise()
		case !wasAbsent || v.at >= 0 || v.read.now < v.a.floor: // else nothing is newer than the last reading
			v.read = v.l.clock.read()
		}
		y := v.a.layout
		v.now, v.t = max(v.read.now, v.a.floor), 0
		if y.covers(v.now) {
			v.t = v.now - y.base
			for i := range y.meters {
				v.t = max(v.t, y.meters[i].notBefore(v.cells[i].state()))
			}
			v.now = y.base + v.t
		} else if v.at >= 0 {
			v.l.replace(s, v.a, v.now)
			continue
		}
		v.lag = v.now - v.read.raw()
		return
	}
}

// load finds the key in v.a, and reports false if its state is frozen.
func (v *view) load() bool {
	a, meters := v.a, v.meters()
	v.at, v.block = a.find(v.tag), 0
	if v.at < 0 {
		clear(v.cells[:len(meters)])
		return true
	}
	for i := range meters {
		hook.At(hook.Load)
		if v.cells[i].load(a, v.at, &meters[i]); v.cells[i].isFrozen() {
			return false
		}
	}
	if a.block != 0 {
		hook.At(hook.Load)
		v.block = a.words[v.at+a.block].Load()
	}
	return v.block&frozenBit == 0
}

// fullUntil returns a Unix time after now if the key is new and cannot be
// stored before then.
func (v *view) fullUntil() int64 {
	if v.at >= 0 || !v.l.strict {
		return minTime
	}
	return v.a.fullUntil(v.now)
}

// claim gives the key a slot if it has none. If it cannot, it makes room and
// reports false, and the view must be opened again.
func (v *view) claim() bool {
	if v.at < 0 && v.a.layout.covers(v.now) {
		v.at = v.l.insert(v.l.shard(v.tag), v.a, v.tag, v.a.home(v.tag))
	}
	if v.at < 0 {
		v.a.upkeep.wantRoom.Store(true)
		v.l.replace(v.l.shard(v.tag), v.a, v.now)
		return false
	}
	return true
}

// store replaces the state of rule i, and reports false if it had changed.
func (v *view) store(i int, next state) bool {
	a, m, c := v.a, &v.meters()[i], &v.cells[i]
	if m.kind == kindLog {
		a.touch(v.at)
		hook.At(hook.LogAppend)
		if !a.log(v.at, m.column).CompareAndSwap(c.log, next.log) {
			return false
		}
		c.log = next.log
		return true
	}
	if prev := uint64(next.prev); prev != c.prev {
		// See window for the three steps. Only Move writes a previous count to
		// a word that is unused, and so has nothing to close.
		if m.window.count(payload(c.word)) > 0 {
			if !a.swap(v.at, m.column, c.word, c.word|closedBit) {
				return false
			}
			c.word |= closedBit
		}
		if !a.swap(v.at, m.column+1, c.prev, prev) {
			return false
		}
		c.prev = prev
	}
	word := max(uint64(next.word), blank) | c.word&refusedBit
	if !a.swap(v.at, m.column, c.word, word) {
		return false
	}
	c.word = word
	return true
}

// amend applies change once to the state of each of the given meters that is
// still in force, following it through moves. Index i is into was. It stops,
// reporting false, if the key is new and there is no room for it.
func (v *view) amend(was []meter, change func(i int, m *meter, s state) state) bool {
	for i := 0; i < len(was); {
		j := v.a.layout.index(&was[i])
		if j < 0 {
			i++
			continue
		}
		s := v.cells[j].state()
		switch next := change(i, &v.meters()[j], s); {
		case next == s:
			i++
		case v.fullUntil() > v.now:
			return false
		case v.claim() && v.store(j, next):
			i++
		default:
			v.open()
		}
	}
	return true
}
