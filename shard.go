package weir

import (
	"cmp"
	"math/bits"
	"math/rand/v2"
	"reflect"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slidinglog"
	"github.com/weir/weir/internal/slots"
)

// This file and the other shard*.go files are the table: where each key's state
// is kept. Start here to see how state is stored, and in decide.go to see how a
// call uses it.
//
// Glossary
//
//	tag      a key's secret 64-bit hash, never 0. The key itself is not kept.
//	shard    a pointer to an array, alone on its cache line. The middle bits of a
//	         tag pick the shard, and the high bits the first slot to probe.
//	array    a shard's slots (see package slots), and the rules that their state
//	         is written under.
//	slot     a tag, then the key's state words, then the array's extras: a block word
//	         and a booked word, if some key there needs them.
//	at       in code, the index of a slot's first word, its tag.
//	cell     one rule's part of a slot: one word, two words, a log, or a word
//	         and the rate that it counts in.
//	rebuild  the replacement of one array by another, which is how a shard grows,
//	         shrinks, is swept, evicts and changes rules.
//	idle     of a key: its state equals a new key's, so dropping it changes nothing.
//
// The words that the rest of the package uses:
//
//	meter    one rule, prepared for use: its arithmetic, and its place in a slot.
//	rule set a limiter's meters, and the base from which their times count.
//	plan     one caller's numbers for those rules.
//	kernel   the fast path, for a call whose verdict is clear. Any other takes the
//	         general path, a keyTxn.
//	turn     the time at which a waiter or a reservation may use its units.
//
// The table knows the shape in which each kind of rule is stored, but none of its
// arithmetic. To drop, rank or convert a cell it asks the rule's meter. The
// invariants of package slots hold for logs as they do for words: a
// frozen log never changes, and a log that is not nil never becomes nil.

// A table holds every key's state, and all that a decision on one needs.
type table struct {
	hasher  keyhash.Hasher
	shards  []shard // a power of two of them
	clock   clock
	denyNew bool   // DenyNewKeys
	fast    bool   // the clock never steps back, as the kernel needs
	salt    uint64 // breaks ties between keys to evict

	// ruleSet is what a new array takes, once SetRules has reached its shard. SetRules
	// stores it; others replace it only by CAS, with the same rules on a new base.
	ruleSet atomic.Pointer[ruleSet]

	rates atomic.Pointer[rateSet] // those that planned buckets count in; never nil
	// large says that the table has been unlikely to fit the cache.
	large atomic.Bool

	// maxKeys is the bound on keys, which each new array takes its share of. It never falls.
	maxKeys       atomic.Int64
	maxKeysChosen bool // by the Config, so it does not follow the rules

	waiters interface {
		backlog(tag uint64) backlog // says what a key's waiters have yet to be charged
		first(tag uint64) *waiter   // returns the head of a key's queue, or nil
		notify(tag uint64)          // is called when a key's waiters may be able to leave sooner
		notifyAll()                 // is called after calendar edges have moved
	}

	_ [cacheLine]byte // what follows is written; what precedes is mostly read

	swept, evicted, evictedThrottled, refusedFull atomic.Int64

	// builders counts the callers that are building an array, in all shards.
	builders atomic.Int64

	sweeper sweeper
	// followedLead is by how much the wall clock led the limiter's when calendar edges were last moved.
	followedLead atomic.Int64
}

const (
	cacheLine  = 64
	shardShift = slots.EntryShift // low bit of the shard number in a tag; leaves at least 18 bits above it for the slot
)

// A shard holds the keys whose tags select it.
type shard struct {
	current atomic.Pointer[array] // never nil; changed only by CAS, to a new array
	number  int
	// queues counts the keys on whose buckets callers are waiting. The kernel knows
	// nothing of waiters, so while there are any the directory does not lead to the shard.
	queues atomic.Int32
	// cancels counts the reservations that have been cancelled. It rises after one's units are
	// gone, and before its turn is unbooked. So while it stays the same, a key's state and its
	// booked word can be loaded as a pair.
	cancels atomic.Uint32
	_       [cacheLine - 2*bits.UintSize/8 - 8]byte
}

// A backlog is the units that a key's waiters have yet to be charged.
type backlog struct {
	units int64
	due   int64 // the Unix time at which the first of them is to leave
}

// backlog returns that of a key, which is usually none.
func (tb *table) backlog(tag uint64) backlog {
	if tb.shard(tag).queues.Load() == 0 {
		return backlog{}
	}
	return tb.waiters.backlog(tag)
}

// cancels returns that count of a key's shard.
func (tb *table) cancels(tag uint64) *atomic.Uint32 { return &tb.shard(tag).cancels }

// countQueue adds 1 or -1 to the queues of a key's shard.
func (tb *table) countQueue(tag uint64, delta int32) {
	s := tb.shard(tag)
	s.queues.Add(delta)
	s.refresh(s.current.Load().ruleSet.directory)
}

// An array is a shard's slots and the rules for them. The struct is three cache
// lines long, so that the runtime aligns it to one. A call on a known key reads only
// the first line, and none if the directory leads to the key. The fields that are
// not atomic are fixed before the array is shared.
type array struct {
	ruleSet *ruleSet // says what the state words mean; the method rules gives its latest edition
	// builtAt is when the array was built. A caller's time is raised to it, as its
	// reading may be older than the sweep that dropped its key.
	builtAt int64
	extras  extras
	shared  bool // an empty placeholder, shared by shards that have never held a key
	slots.Array

	logs    []atomic.Pointer[slidinglog.Log] // ruleSet.logs for each slot
	planned *plannedBuckets                  // nil unless the rule set has planned buckets
	maxKeys int64                            // the shard's share of MaxKeys

	request rebuildRequest
	// result is nil, then the rebuild result that won, then the sentinel published, so
	// that a stalled caller keeps no later array alive.
	result atomic.Pointer[rebuildResult]
}

// newTable returns an empty table for a valid Config.
func newTable(c Config, fast bool) *table {
	// The runtime seeds this generator, ChaCha8, from the operating system.
	tb := &table{hasher: keyhash.New(keyhash.NewSeed()), denyNew: c.WhenFull == DenyNewKeys, fast: fast, salt: rand.Uint64()}
	tb.clock.init(c.Clock, c.DisableTSC)
	tb.clock.longestStandstill = tb.shortestQuota
	rs := newRuleSet(c.Rules, new(ruleSet), minTime, false)
	tb.ruleSet.Store(rs)
	tb.rates.Store(new(rateSet))

	maxKeys := cmp.Or(c.MaxKeys, defaultMaxKeysFor(c.Rules))
	tb.maxKeys.Store(int64(maxKeys))
	tb.maxKeysChosen = c.MaxKeys > 0
	tb.shards = make([]shard, shardCount(maxKeys))
	var unused *array
	for i := range tb.shards {
		s := &tb.shards[i]
		s.number = i
		unused = placeholderArray(rs, tb.maxKeysOf(s), unused)
		s.current.Store(unused)
	}
	return tb
}

// maxKeysOf returns a shard's share of the bound on keys.
func (tb *table) maxKeysOf(s *shard) int64 {
	return (tb.maxKeys.Load() + int64(s.number)) / int64(len(tb.shards))
}

// allowFor raises a default bound on keys to that for rules that are coming into force.
func (tb *table) allowFor(rules []Rule) {
	if n := int64(defaultMaxKeysFor(rules)); !tb.maxKeysChosen && n > tb.maxKeys.Load() {
		tb.maxKeys.Store(n)
	}
}

// placeholderArray returns the empty array for a shard that has never held a key. It
// reuses last, the one made before, if that has the same maxKeys.
func placeholderArray(rs *ruleSet, maxKeys int64, last *array) *array {
	if last != nil && last.maxKeys == maxKeys {
		return last
	}
	return &array{ruleSet: rs, builtAt: minTime, maxKeys: maxKeys, shared: true}
}

// shardCount gives each of several shards at least 1,024 keys, so that chance fills
// none while the table is half full. Small shards keep rebuilds short, and leave
// little for a stalled caller to keep alive. Beyond 1,024 shards it adds more only
// sparingly, since each takes room in an idle limiter and in the cache.
func shardCount(maxKeys int) int {
	n := 1
	for maxKeys/n >= 2<<10 && (n < 1<<10 || maxKeys/n > 1<<16) {
		n *= 2
	}
	return n
}

func (tb *table) tag(key string) uint64 { return tb.hasher.Tag(key) }

func (tb *table) shard(tag uint64) *shard { return &tb.shards[shardNumber(tag, len(tb.shards))] }

func shardNumber(tag uint64, shards int) uint64 { return tag >> shardShift & uint64(shards-1) }

// serves reports whether rs can be used at a Unix time, and needs no new base.
func (tb *table) serves(rs *ruleSet, now int64) bool { return rs.covers(now) && !tb.isOutdated(rs) }

// isOutdated reports whether rs needs a new base before its span has run out.
func (tb *table) isOutdated(rs *ruleSet) bool {
	return rs.hasCalendar && rs.wallLead != tb.clock.wallLead.Load()
}

// shortestQuota returns the shortest period among the table's quota rules, or never. It is
// the clock's longestStandstill.
func (tb *table) shortestQuota() int64 {
	shortest, meters := int64(never), tb.ruleSet.Load().meters
	for i := range meters {
		if r := &meters[i].rule; r.isQuota() {
			shortest = min(shortest, int64(r.Period))
		}
	}
	return shortest
}

// arrayOf returns the array that holds a tag, or would.
func (tb *table) arrayOf(tag uint64) *array { return tb.shard(tag).current.Load() }

// insert returns a slot for tag in a, or -1 if a has no room. It starts at tag's
// home, or where a probe for tag ended. The last key that fits allocates the memory
// of the next array, which splits the cost of growth between two calls.
func (tb *table) insert(a *array, tag uint64, at int) int {
	at, last := a.Insert(tag, at)
	if last && a.GrowAt() < a.maxKeys {
		a.AllocateSpare(tb.sizeFor(tb.shard(tag), withRoom(a.GrowAt()), a.maxKeys))
	}
	return at
}

// size returns the number of keys, and the table's memory without log entries.
func (tb *table) size() (keys int, bytes int64) {
	rs := tb.ruleSet.Load()
	bytes = sizeOf[table](1) + sizeOf[shard](len(tb.shards)) + sizeOf[ruleSet](1) + sizeOf[meter](len(rs.meters))
	bytes += sizeOf[rateNode](int(tb.rates.Load().count.Load()))
	if rs.directory != nil {
		bytes += sizeOf[slots.Entry](len(tb.shards))
	}
	for i := range tb.shards {
		if a := tb.shards[i].current.Load(); !a.shared {
			keys += int(a.Keys())
			bytes += sizeOf[array](1) + a.Bytes() + int64(len(a.logs))*bits.UintSize/8
			if p := a.planned; p != nil {
				bytes += sizeOf[plannedBuckets](1) + p.moves.Bytes()
			}
		}
	}
	return keys, bytes
}

// sizeOf returns the bytes in n values of type T.
func sizeOf[T table | shard | ruleSet | meter | slots.Entry | array | plannedBuckets | rateNode](n int) int64 {
	return int64(n) * int64(reflect.TypeFor[T]().Size())
}

// rules returns the rules that a's state is written under.
func (a *array) rules() *ruleSet { return a.ruleSet.latest() }

// notBefore returns the earliest Unix time at which a's state may be evaluated under rs,
// which rules has returned.
func (a *array) notBefore(rs *ruleSet) int64 { return max(a.builtAt, rs.begins) }

// firstLog returns the index of a slot's first log.
func (a *array) firstLog(at int) int { return at / a.Stride() * a.ruleSet.logs }

// log returns one of a slot's logs.
func (a *array) log(at, column int) *atomic.Pointer[slidinglog.Log] {
	return &a.logs[a.firstLog(at)+column]
}

// A cell is a rule's words or log as loaded, flags included.
type cell struct {
	word, prev uint64
	log        *slidinglog.Log
	rate       *gcra       // that word counts in, if it is not the caller's own
	moved      *slots.Pair // where word is, if not in the slot
}

func (c *cell) state() state {
	return state{word: slots.Payload(c.word), prev: slots.Payload(c.prev), log: c.log.Thawed(), rate: c.rate}
}

func (c *cell) isFrozen() bool { return (c.word|c.prev)&slots.Frozen != 0 || c.log.IsFrozen() }

// load reads a rule's cell from a slot.
func (c *cell) load(a *array, at int, m *meter) {
	switch m.kind {
	case kindLog:
		*c = cell{log: a.log(at, m.column).Load()}
	case kindSliding:
		// The two words belong together if the first has not changed meanwhile.
		for first := a.Word(at + m.column); ; {
			*c = cell{word: first.Load()}
			hook.At(hook.Load)
			if c.prev = a.Word(at + m.column + 1).Load(); c.prev == 0 || c.word == first.Load() {
				return
			}
		}
	default:
		*c = cell{word: a.Word(at + m.column).Load()}
		if m.namesRate() {
			c.loadRate(a, at, m)
		}
	}
}

// swap replaces a cell's first word, and reports false if it had changed.
func (a *array) swap(c *cell, at int, m *meter, next uint64) bool {
	if c.moved == nil {
		return a.Swap(at, m.column, c.word, next)
	}
	return a.SwapWord(&c.moved[0], m.column, c.word, next)
}

// isInUse reports whether a slot's first state word has been written and not cleared.
func (a *array) isInUse(at int) bool {
	word := a.Word(at + slots.First).Load()
	if slots.IsLink(word) {
		_, word = a.planned.moves.Follow(word)
	}
	return slots.Payload(word) != 0
}

// idleAt returns the first Unix time at which a slot equals a new key's.
func (a *array) idleAt(at int) int64 {
	idle, meters := a.blockEnd(at), a.rules().meters
	for i := range meters {
		m := &meters[i]
		idle = max(idle, m.base+m.idleAt(a.state(at, m)))
	}
	return idle
}

func (a *array) state(at int, m *meter) state {
	var c cell
	c.load(a, at, m)
	return c.state()
}

// What follows is the words that a slot has only while some key of its array needs them. A caller
// that finds one missing has the array rebuilt with it, and a later rebuild leaves it out again.

// extras is how many such words an array's slots have after their state words.
type extras uint32

const (
	noExtras     extras = iota
	withBlocks          // a block word
	withBookings        // that, and then a booked word
)

// widen rebuilds tag's array, a, with at least those extras, and with room if the key is new.
func (tb *table) widen(tag uint64, a *array, want extras, isNew bool, now int64) {
	if a.request.wantExtras.Load() < uint32(want) {
		a.request.wantExtras.Store(uint32(want))
	}
	if isNew {
		a.request.wantRoom.Store(true)
	}
	tb.rebuild(tb.shard(tag), a, now)
}

// extrasOf returns those that a slot needs at a Unix time.
func (a *array) extrasOf(at int, now int64) extras {
	switch {
	case a.hasBookings() && blockEnd(a.loadBooked(at)) >= now:
		return withBookings
	case a.blockEnd(at) > now:
		return withBlocks
	}
	return noExtras
}

func (a *array) hasBlocks() bool   { return a.extras >= withBlocks }
func (a *array) hasBookings() bool { return a.extras >= withBookings }

// blockColumn and bookedColumn return where a slot has those words, if it has them.
func (rs *ruleSet) blockColumn() int  { return slots.First + rs.words }
func (rs *ruleSet) bookedColumn() int { return slots.First + rs.words + 1 }

// blockEnd returns the Unix time at which a slot's block ends, or minTime.
func (a *array) blockEnd(at int) int64 {
	if !a.hasBlocks() {
		return minTime
	}
	return blockEnd(a.loadBlock(at))
}

// A block word is the frozen bit and 63 bits of time: the end of the block, in
// nanoseconds from minTime. So 0 and slots.Touched are blocks that ended long ago.
func blockWord(now, d int64) uint64 { return min(uint64(now-minTime)+uint64(d), slots.Frozen-1) }

func blockEnd(word uint64) int64 { return int64(word&^slots.Frozen) + minTime }

// loadBlock returns a slot's block word. The array must have them.
func (a *array) loadBlock(at int) uint64 { return a.Word(at + a.ruleSet.blockColumn()).Load() }

// swapBlock replaces a slot's block word if it is still old.
func (a *array) swapBlock(at int, old, next uint64) bool {
	return a.Swap(at, a.ruleSet.blockColumn(), old, next)
}

// loadBooked returns a slot's booked word, or 0 if it has none.
func (a *array) loadBooked(at int) uint64 {
	if !a.hasBookings() {
		return 0
	}
	hook.At(hook.Load)
	return a.bookedWord(at).Load()
}

// bookedWord returns a slot's. The array must have them.
func (a *array) bookedWord(at int) *slots.Word { return a.Word(at + a.ruleSet.bookedColumn()) }

// book records a reservation's turn, a Unix time, in a booked word, and returns the time that
// the word held. It reports false if the word is frozen: so are the state words then, which
// come before it.
//
// A booked word has the form of a block word, and is no earlier than any turn of its key that
// is pending. It changes before the state words do, so whoever has loaded a reservation's
// charge then finds its turn. Every booking raises it, if only by a nanosecond, so a
// reservation can tell whether it is still the last. A time that is too late only makes
// refunds smaller.
func book(word *slots.Word, turn int64) (before int64, ok bool) {
	for {
		hook.At(hook.Commit)
		old := word.Load()
		before, ok = blockEnd(old), old&slots.Frozen == 0
		if !ok || word.CompareAndSwap(old, bookedWord(turn, before)) {
			return before, ok
		}
	}
}

// unbook takes back what book did, and reports false if the word has changed since.
func unbook(word *slots.Word, turn, before int64) bool {
	hook.At(hook.Commit)
	return word.CompareAndSwap(bookedWord(turn, before), max(blockWord(before, 0), slots.Touched))
}

// bookedWord returns the word that book writes for a turn, if it held before.
func bookedWord(turn, before int64) uint64 { return blockWord(max(turn, before+1), 0) }

// The rest is how an array stores the buckets of a limiter that has plans.
//
// Such a bucket is a slots.Pair: its timestamp, labelled with the rateID of the rate that it
// counts in. A key that takes on another rate moves to a new pair, which costs the same in an
// array of any size. The kernel does not follow links, so a moved key takes the general path
// until a rebuild has put it back.

// plannedBuckets is what an array has besides its slots, if its rule set has planned buckets.
type plannedBuckets struct {
	rates *rateSet // has every rate that a label names
	moves slots.Moves
	// detours counts the calls that have had to follow a link.
	detours atomic.Int64
}

// isWorn reports whether moves and detours have cost as much as a rebuild would. That also
// bounds the memory of the moves.
func (a *array) isWorn() bool { return a.planned != nil && a.wearLeft() < 0 }

func (a *array) wearLeft() int64 {
	return int64(2*a.Len()+32) - a.planned.moves.Len() - a.planned.detours.Load()
}

// hasMoves reports whether some key may have left its pair.
func (a *array) hasMoves() bool { return a.planned != nil && a.planned.moves.Len() > 0 }

// pairOf returns the pair in which a cell of a planned bucket was found.
func (a *array) pairOf(c *cell, at int, m *meter) *slots.Pair {
	if c.moved != nil {
		return c.moved
	}
	return a.Pair(at + m.column)
}

// loadRate completes the cell of a planned bucket, whose word has been loaded from its slot.
func (c *cell) loadRate(a *array, at int, m *meter) {
	if slots.IsLink(c.word) {
		c.moved, c.word = a.planned.moves.Follow(c.word)
	}
	if id := a.pairOf(c, at, m)[1].Load() &^ slots.Frozen; id != m.check.rateID && slots.Payload(c.word) > slots.Touched {
		c.rate = a.planned.rates.find(id)
	}
}

// label reports whether a pair counts in m's rate, and makes it do so if it has no rate yet.
func (a *array) label(p *slots.Pair, m *meter) bool {
	if old := p[1].Load(); old <= slots.Touched {
		a.planned.rates.add(m.check.rateID, &m.bucket)
		hook.At(hook.AddRate)
		p[1].CompareAndSwap(old, m.check.rateID)
	}
	return p[1].Load() == m.check.rateID
}

// move replaces a cell by a word that counts in m's rate, and reports false if it had changed.
func (a *array) move(c *cell, at int, m *meter, word uint64) bool {
	a.planned.rates.add(m.check.rateID, &m.bucket)
	hook.At(hook.AddRate)
	p, link := a.planned.moves.Add(word, m.check.rateID)
	if !a.swap(c, at, m, link|c.word&slots.Refused) {
		return false
	}
	if c.moved != nil {
		a.Pair(at + m.column).Shorten(link)
	}
	*c = cell{word: word, moved: p}
	return true
}

// eachPair visits the planned buckets of a range of slot numbers.
func (a *array) eachPair(from, to int, visit func(*slots.Pair)) {
	for i := range a.ruleSet.meters {
		if m := &a.ruleSet.meters[i]; m.namesRate() {
			for slot := from; slot < to; slot++ {
				visit(a.Pair(slot*a.Stride() + m.column))
			}
		}
	}
}

// ratesFor returns the set of rates for a new array. That is the table's, which stays in the cache.
func (tb *table) ratesFor(a *array) *rateSet {
	tb.retireRates(a.Len() * len(tb.shards))
	return tb.rates.Load()
}

// retireRates starts the table's rates afresh if they outnumber its size in slots. Rebuilds then
// leave behind those that no key has any more.
func (tb *table) retireRates(size int) {
	if rates := tb.rates.Load(); rates.count.Load() > int64(size) {
		tb.rates.CompareAndSwap(rates, new(rateSet))
	}
}

// hasOldRates reports whether a keeps a set of rates alive that the table has replaced.
func (tb *table) hasOldRates(a *array) bool {
	return a.planned != nil && a.planned.rates != tb.rates.Load()
}

// A rateSet finds a rate by its ID. It is a binary trie that only grows, so it needs no lock.
type rateSet struct {
	root  atomic.Pointer[rateNode]
	count atomic.Int64
}

type rateNode struct {
	id       uint64
	rate     gcra
	children [2]atomic.Pointer[rateNode]
}

// search returns the node with an ID, or else nil and the place for it.
func (s *rateSet) search(id uint64) (*rateNode, *atomic.Pointer[rateNode]) {
	const scatter = 0x9e3779b97f4a7c15 // an odd number, so that each ID has its own path
	for place, path := &s.root, id*scatter; ; path = bits.RotateLeft64(path, 1) {
		node := place.Load()
		if node == nil || node.id == id {
			return node, place
		}
		place = &node.children[path>>63]
	}
}

// find returns a rate that has been added. Its phase may be that of any base.
func (s *rateSet) find(id uint64) *gcra {
	node, _ := s.search(id)
	return &node.rate
}

func (s *rateSet) add(id uint64, rate *gcra) {
	for node, place := s.search(id); node == nil; node, place = s.search(id) {
		if place.CompareAndSwap(nil, &rateNode{id: id, rate: *rate}) {
			s.count.Add(1)
		}
	}
}
