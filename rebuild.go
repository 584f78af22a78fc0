package weir

import (
	"math"
	"runtime"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
)

// upkeep is what callers ask of an array's move, before they freeze it. A move
// that was planned earlier ignores them, so they check its result and ask again.
type upkeep struct {
	wantRoom   atomic.Bool   // for one more key
	wantBlocks atomic.Bool   // a block word in every slot
	wantRules  atomic.Bool   // the limiter's newest; see layoutFor
	tickets    atomic.Uint32 // drawn by those who would plan the move; see backOff
	// full is nil, or the last finding that no key is idle.
	full atomic.Pointer[fullNote]

	// sweepTo, less minTime, is a time by which keys that are idle should go.
	sweepTo atomic.Int64
	// sweptTo is that time for the move that won, stored before it is published.
	sweptTo atomic.Int64
}

// unread stands for a time that the caller has not read.
const unread = math.MinInt64

// replace returns once shard s holds a later array than a. It starts a move or
// joins the one under way, and depends on no other goroutine to finish it.
func (l *Limiter) replace(s *shard, a *array, now int64) {
	if a.shared { // nothing to freeze or copy
		own := &array{layout: a.layout, floor: minTime, most: a.most}
		if y := l.layout.Load(); y.version == a.layout.version && y.span > 0 {
			own.layout, own.floor = y, y.base
		}
		s.current.CompareAndSwap(a, own)
		return
	}
	m := a.move.Load()
	if m == nil {
		a.freeze()
		a.backOff()
		if m = l.plan(s, a, now); m == nil || !a.move.CompareAndSwap(nil, m) {
			m = a.move.Load()
		}
	}
	if m == moved {
		return
	}
	a.upkeep.sweptTo.Store(m.sweptTo)
	if m.publish(s, a) {
		l.swept.Add(m.swept)
		l.evicted.Add(m.evicted)
		l.evictedThrottled.Add(m.evictedThrottled)
		if m.to.layout.shortcuts.renew(s); m.to.layout != a.layout {
			a.layout.shortcuts.renew(s)
		}
	}
}

// backOff thins out the callers who plan one move. Planning allocates, and while
// the garbage collector holds up allocations every caller of a frozen shard
// would otherwise queue for an array of its own. So callers draw tickets, and
// those without a winning one yield and draw again. That depends on nobody:
// a caller left alone draws a winner itself, and winners are only far apart
// once several planners are stalled.
func (a *array) backOff() {
	for a.move.Load() == nil {
		if n := a.upkeep.tickets.Add(1); n <= 2 || n == 64 || n == 2048 || n%(1<<15) == 0 {
			return
		}
		runtime.Gosched()
	}
}

// layoutFor returns the layout for the array that follows a, and now or its base
// if later. A shard keeps its rules until SetRules asks it for the new ones,
// which it does with no units held for the shard's sleepers.
func (l *Limiter) layoutFor(a *array, now int64) (*layout, int64) {
	for {
		y := l.layout.Load()
		if y.version != a.layout.version && !a.upkeep.wantRules.Load() {
			if y = a.layout; !y.covers(now) {
				y = y.rebased(now)
			}
		}
		if y.covers(now) {
			return y, max(now, y.base)
		}
		next := y.rebased(now)
		if hasShortcuts && y.quickMost > 0 {
			next.shortcuts = newShortcuts(len(l.shards), firstWord+y.words)
		}
		l.layout.CompareAndSwap(y, next)
	}
}

// plan decides what becomes of a frozen array, and builds the array to follow it.
// It returns nil if another plan has won meanwhile.
func (l *Limiter) plan(s *shard, a *array, now int64) *move {
	if a.move.Load() != nil {
		return nil
	}
	if now == unread {
		now = l.clock.precise().now
	}
	y, now := l.layoutFor(a, max(now, a.floor))
	wantRoom := a.upkeep.wantRoom.Load()
	full := wantRoom && a.count.Load() >= a.most
	if y != a.layout && a.slots > 0 || full && l.strict {
		// State changes its meaning, and is found to leave no room, at a time no
		// earlier than its last write.
		y, now = l.layoutFor(a, max(now, l.clock.precise().now))
	}

	// Growth keeps idle keys: under a fast refill a busy key is idle between
	// any two calls, and dropping it would only bring it back.
	sweepTo := min(a.upkeep.sweepTo.Load()+minTime, now)
	if full || y != a.layout {
		sweepTo = now
	}
	m := new(move)
	keep, blocks := m.survey(a, now, sweepTo)
	kept := keep.count()
	// Evicting only when a sweep frees little keeps the moves far apart.
	if full && !l.strict && kept > a.most-max(a.most/32, 1) {
		// With one salt for good, those who had survived would win every tie against newer keys.
		m.evict(a, keep, now, kept, l.salt+uint64(l.evicted.Load()))
		kept -= m.evicted
	}

	if a.move.Load() != nil {
		return nil
	}
	m.to = &array{layout: y, floor: now, most: a.most, stride: firstWord + y.words, logWidth: int32(y.logs)}
	if blocks || a.upkeep.wantBlocks.Load() {
		m.to.block = m.to.stride
		m.to.stride++
	}
	switch {
	case m.evicted > 0:
		m.to.allocate(l.sizeFor(s, a.most, a.most), a) // it will fill again
	case wantRoom:
		m.to.allocate(l.sizeFor(s, withRoom(kept), a.most), a)
	case kept > 0:
		m.to.allocate(l.sizeFor(s, kept+1, a.most), a)
	}
	if y == a.layout && a.logWidth == 0 && a.block == 0 {
		m.to.fill(a, keep)
	} else {
		for slot := keep.next(0, a.slots); slot < a.slots; slot = keep.next(slot+1, a.slots) {
			hook.At(hook.Copy)
			convertSlot(a, slot*a.stride, m.to)
		}
	}
	m.to.count.Store(kept)
	m.sweptTo = sweepTo - minTime
	if full && l.strict && kept > a.most-a.most/8 {
		m.to.upkeep.full.Store(m.to.newFullNote(now + m.to.rest()))
	}
	hook.At(hook.Offer)
	return m
}

// survey returns the keys of a that are to live on, and whether any is blocked.
func (m *move) survey(a *array, now, sweepTo int64) (keep bitmap, blocks bool) {
	// In the two commonest cases the first words alone tell.
	switch y := a.layout; {
	case a.block != 0:
	case sweepTo == minTime: // growth, which keeps every key if all are in use
		if keep = a.slotsFrom(blank); keep.count() == a.count.Load() {
			return keep, false
		}
	case y.loneBucket && y.covers(sweepTo):
		keep = a.slotsFrom(uint64(y.meters[0].bucket.ticks(max(sweepTo-y.base, 0))) + 1)
		m.swept = a.slotsFrom(blank).count() - keep.count()
		return keep, false
	}
	keep = newBitmap(a.slots)
	for slot, at := 0, 0; slot < a.slots; slot, at = slot+1, at+a.stride {
		if a.words[at].Load() == 0 {
			continue
		}
		if !a.droppable(at, now, sweepTo) {
			keep.set(slot)
			blocks = blocks || a.blockEnd(at) > now
		} else if a.inUse(at) {
			m.swept++
		}
	}
	return keep, blocks
}

// droppable reports whether a slot was idle by sweepTo, or was reset or never
// charged and is idle now.
func (a *array) droppable(at int, now, sweepTo int64) bool {
	if !a.inUse(at) {
		return a.idleAt(at) <= now
	}
	return sweepTo > minTime && a.idleAt(at) <= sweepTo
}

// idleAt returns the first Unix time at which a slot equals a new key's.
func (a *array) idleAt(at int) int64 {
	idle := a.blockEnd(at)
	for i := range a.layout.meters {
		m := &a.layout.meters[i]
		idle = max(idle, m.base+m.idleAt(a.state(at, m)))
	}
	return idle
}

func (a *array) blockEnd(at int) int64 {
	if a.block == 0 {
		return minTime
	}
	return blockEnd(a.words[at+a.block].Load())
}

func (a *array) state(at int, m *meter) state {
	var c cell
	c.load(a, at, m)
	return c.state()
}

// convertSlot writes a frozen slot into a private array that may be
// laid out otherwise.
func convertSlot(from *array, at int, to *array) {
	toAt := place(to.words, to.slots, to.stride, from.words[at].Load())
	put := func(column int, word uint64) {
		if word != 0 {
			to.words[toAt+column] = atomicWord(word)
		}
	}
	first := uint64(blank)
	for i := range to.layout.meters {
		m := &to.layout.meters[i]
		switch s := carried(from, at, m, to); {
		case s.log != nil:
			to.log(toAt, m.column).Store(s.log)
		case s.word == 0:
		case m.column == firstWord:
			put(m.column+1, uint64(s.prev))
			first = uint64(s.word)
		default:
			put(m.column+1, uint64(s.prev))
			put(m.column, uint64(s.word))
		}
	}
	put(firstWord, first|from.words[at+firstWord].Load()&refusedBit)
	if end := from.blockEnd(at); end > to.floor {
		put(to.block, blockWord(end, 0))
	}
}

// carried returns a slot's state under meter m of the array that replaces it.
func carried(from *array, at int, m *meter, to *array) state {
	i := from.layout.index(m)
	if i < 0 {
		return state{}
	}
	old := &from.layout.meters[i]
	s := from.state(at, old)
	if old == m {
		return s
	}
	return m.carry(old, s, to.floor, to.layout.version != from.layout.version)
}
