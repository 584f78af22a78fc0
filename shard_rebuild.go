package weir

import (
	"math"
	"runtime"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slidinglog"
	"github.com/weir/weir/internal/slots"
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

// A move is an offer of an array to follow a frozen one. One offer wins, and
// anyone may publish it.
type move struct {
	to *array

	swept, evicted, evictedThrottled int64
	sweptTo                          int64 // see upkeep
}

// moved takes the place of a move that has been published.
var moved = new(move)

// makeRoom rebuilds tag's array, a, with room for one more key.
func (l *table) makeRoom(tag uint64, a *array, now int64) {
	a.upkeep.wantRoom.Store(true)
	l.replace(l.shard(tag), a, now)
}

// addBlocks rebuilds tag's array, a, with block words, and with room if the key is new.
func (l *table) addBlocks(tag uint64, a *array, isNew bool, now int64) {
	a.upkeep.wantBlocks.Store(true)
	if isNew {
		a.upkeep.wantRoom.Store(true)
	}
	l.replace(l.shard(tag), a, now)
}

// changeRules returns once shard s is under y, the table's newest rules. It takes
// and returns the last array made by sharedArray, or nil.
func (l *table) changeRules(s *shard, y *layout, unused *array) *array {
	for a := s.current.Load(); a.layout.version != y.version; a = s.current.Load() {
		if a.shared {
			unused = sharedArray(y, a.most, unused)
			s.current.CompareAndSwap(a, unused)
			continue
		}
		a.upkeep.wantRules.Store(true)
		l.replace(s, a, unread)
	}
	return unused
}

// unread stands for a time that the caller has not read.
const unread = math.MinInt64

// replace returns once shard s holds a later array than a. It starts a move or
// joins the one under way, and depends on no other goroutine to finish it.
func (l *table) replace(s *shard, a *array, now int64) {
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
		a.Freeze(a.freezeLogs)
		a.backOff()
		if m = l.plan(s, a, now); m == nil || !a.move.CompareAndSwap(nil, m) {
			m = a.move.Load()
		}
	}
	if m == moved {
		return
	}
	a.upkeep.sweptTo.Store(m.sweptTo)
	hook.At(hook.Publish)
	won := s.current.CompareAndSwap(a, m.to)
	if a.move.Store(moved); won {
		l.swept.Add(m.swept)
		l.evicted.Add(m.evicted)
		l.evictedThrottled.Add(m.evictedThrottled)
		if s.renew(m.to.layout.shortcuts); m.to.layout != a.layout {
			s.renew(a.layout.shortcuts)
		}
	}
}

// freezeLogs freezes the logs of a range of slot numbers.
func (a *array) freezeLogs(from, to int) {
	for i := from * int(a.logWidth); i < to*int(a.logWidth); i++ {
		for g := a.logs[i].Load(); !g.IsFrozen(); g = a.logs[i].Load() {
			hook.At(hook.FreezeLog)
			a.logs[i].CompareAndSwap(g, g.Freeze())
		}
	}
}

// renew brings s's entry in a directory up to date, unless dir is nil. It must
// follow every rebuild to or from dir's rules, or an old array would be kept alive.
// The entry leads nowhere if the array has block words or other rules.
func (s *shard) renew(dir *slots.Directory) {
	for dir != nil && dir.TryLock(s.number) {
		a := s.current.Load()
		if a.layout.shortcuts == dir && a.block == 0 {
			dir.Set(s.number, &a.Array, a.floor-a.layout.base)
		} else {
			dir.Set(s.number, nil, 0)
		}
		if s.current.Load() == a {
			return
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
func (l *table) layoutFor(a *array, now int64) (*layout, int64) {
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
		if slots.HasDirectory && y.quickMost > 0 {
			next.shortcuts = slots.NewDirectory(len(l.shards), slots.First+y.words)
		}
		l.layout.CompareAndSwap(y, next)
	}
}

// plan decides what becomes of a frozen array, and builds the array to follow it.
// It returns nil if another plan has won meanwhile.
func (l *table) plan(s *shard, a *array, now int64) *move {
	if a.move.Load() != nil {
		return nil
	}
	if now == unread {
		now = l.clock.precise().now
	}
	y, now := l.layoutFor(a, max(now, a.floor))
	wantRoom := a.upkeep.wantRoom.Load()
	full := wantRoom && a.Count() >= a.most
	if y != a.layout && a.Len() > 0 || full && l.strict {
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
	kept := keep.Count()
	// Evicting only when a sweep frees little keeps the moves far apart.
	if full && !l.strict && kept > a.most-max(a.most/32, 1) {
		// With one salt for good, those who had survived would win every tie against newer keys.
		m.evict(a, keep, now, kept, l.salt+uint64(l.evicted.Load()))
		kept -= m.evicted
	}

	if a.move.Load() != nil {
		return nil
	}
	m.to = &array{layout: y, floor: now, most: a.most, logWidth: int32(y.logs)}
	stride := slots.First + y.words
	if blocks || a.upkeep.wantBlocks.Load() {
		m.to.block = stride
		stride++
	}
	switch {
	case m.evicted > 0:
		m.to.Allocate(l.sizeFor(s, a.most, a.most), stride, &a.Array) // it will fill again
	case wantRoom:
		m.to.Allocate(l.sizeFor(s, withRoom(kept), a.most), stride, &a.Array)
	case kept > 0:
		m.to.Allocate(l.sizeFor(s, kept+1, a.most), stride, &a.Array)
	}
	m.to.logs = make([]atomic.Pointer[slidinglog.Log], m.to.Len()*y.logs)
	if y == a.layout && a.logWidth == 0 && a.block == 0 {
		m.to.Fill(&a.Array, keep)
	} else {
		for slot := keep.Next(0, a.Len()); slot < a.Len(); slot = keep.Next(slot+1, a.Len()) {
			hook.At(hook.Copy)
			convertSlot(a, slot*a.Stride(), m.to)
		}
	}
	m.to.SetCount(kept)
	m.sweptTo = sweepTo - minTime
	if full && l.strict && kept > a.most-a.most/8 {
		m.to.upkeep.full.Store(m.to.newFullNote(now + m.to.rest()))
	}
	hook.At(hook.Offer)
	return m
}

// sizeFor returns the size for shard s to hold that many keys, or most if that is less.
func (l *table) sizeFor(s *shard, keys, most int64) slots.Size {
	return slots.SizeFor(keys, most, float64(s.number)/float64(len(l.shards)))
}

// withRoom returns the keys to allow for when a newcomer has found no room. Without
// the margin, keys that come and go could cause one rebuild after another.
func withRoom(keys int64) int64 { return keys + keys/8 + 1 }

// survey returns the keys of a that are to live on, and whether any is blocked.
func (m *move) survey(a *array, now, sweepTo int64) (keep slots.Set, blocks bool) {
	// In the two commonest cases the first words alone tell.
	switch y := a.layout; {
	case a.block != 0:
	case sweepTo == minTime: // growth, which keeps every key if all are in use
		if keep = a.AtLeast(slots.Touched); keep.Count() == a.Count() {
			return keep, false
		}
	case y.loneBucket && y.covers(sweepTo):
		keep = a.AtLeast(uint64(y.meters[0].bucket.ticks(max(sweepTo-y.base, 0))) + 1)
		m.swept = a.AtLeast(slots.Touched).Count() - keep.Count()
		return keep, false
	}
	keep = slots.NewSet(a.Len())
	for slot, at := 0, 0; slot < a.Len(); slot, at = slot+1, at+a.Stride() {
		if a.Tag(at) == 0 {
			continue
		}
		if !a.droppable(at, now, sweepTo) {
			keep.Add(slot)
			blocks = blocks || a.blockEnd(at) > now
		} else if a.InUse(at) {
			m.swept++
		}
	}
	return keep, blocks
}

// droppable reports whether a slot was idle by sweepTo, or was reset or never
// charged and is idle now.
func (a *array) droppable(at int, now, sweepTo int64) bool {
	if !a.InUse(at) {
		return a.idleAt(at) <= now
	}
	return sweepTo > minTime && a.idleAt(at) <= sweepTo
}

// convertSlot writes a frozen slot into a private array that may be
// laid out otherwise.
func convertSlot(from *array, at int, to *array) {
	toAt := to.Place(from.Tag(at))
	put := func(column int, word uint64) {
		if word != 0 {
			*to.Word(toAt + column) = slots.Word(word)
		}
	}
	first := uint64(slots.Touched)
	for i := range to.layout.meters {
		m := &to.layout.meters[i]
		switch s := carried(from, at, m, to); {
		case s.log != nil:
			to.log(toAt, m.column).Store(s.log)
		case s.word == 0:
		case m.column == slots.First:
			put(m.column+1, uint64(s.prev))
			first = uint64(s.word)
		default:
			put(m.column+1, uint64(s.prev))
			put(m.column, uint64(s.word))
		}
	}
	put(slots.First, first|from.Word(at+slots.First).Load()&slots.Refused)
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
