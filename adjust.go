package weir

import (
	"errors"
	"math"
	"time"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slidinglog"
	"github.com/weir/weir/internal/slots"
)

// ErrFull is what [Limiter.Block] returns for a new key under [DenyNewKeys],
// when there is no room to store it.
var ErrFull = errors.New("weir: the table is full and denies new keys; raise MaxKeys or use EvictLeastUsed")

// Settle corrects an allowed call by delta units, in every rule. For a denied
// call it does nothing.
//
// A positive delta is charged now without asking, and may run the key into debt. Debts
// add up, but one call adds at most two capacities to a bucket.
//
// A negative delta gives back only what of the call's own charge still counts. A window
// or log gets it back for as long as the window or entry that was charged still weighs. A
// bucket gets back no more than taken.Level, less what has refilled since or will have by
// the last pending reservation. Under a [Concurrency] rule it releases units, unless they
// have lapsed.
func (l *Limiter) Settle(key string, taken Decision, delta int64) {
	if taken.Allowed && delta != 0 {
		l.settle(key, &taken, delta)
	}
}

// Block denies every call on key for d. It only ever extends a block, but d ≤ 0
// lifts one. A block is independent of the rules: it survives Settle and SetRules,
// and when it ends the key's usage is what it would have been.
//
// The error is [ErrFull] if the block could not be stored.
func (l *Limiter) Block(key string, d time.Duration) error {
	tx := l.txn(key)
	defer l.queues.serve(tx.tag)
	return tx.setBlock(d)
}

// setBlock extends the key's block to d from now, or lifts it if d ≤ 0. If the array
// has no block words yet, it is first rebuilt with them.
func (tx *keyTxn) setBlock(d time.Duration) error {
	for {
		tx.open()
		next := uint64(slots.Touched)
		if d > 0 {
			next = max(blockWord(tx.now, int64(d)), tx.block)
		}
		switch {
		case next == max(tx.block, slots.Touched):
			return nil
		case tx.fullUntil() > tx.now:
			return ErrFull
		case !tx.a.hasBlocks():
			tx.tb.widen(tx.tag, tx.a, withBlocks, tx.at < 0, tx.now)
		case tx.ensureSlot():
			if d > 0 {
				tx.a.Touch(tx.at)
			}
			if tx.a.swapBlock(tx.at, tx.block, next) {
				tx.a.markFreed(tx.at)
				return nil
			}
		}
	}
}

// Reset forgets key, and any block on it.
func (l *Limiter) Reset(key string) {
	tx := l.txn(key)
	tx.reset()
	l.queues.serve(tx.tag)
}

// reset clears the key's state under every rule, and lifts its block.
func (tx *keyTxn) reset() {
	tx.open()
	tx.clearEach(tx.meters, func(int) bool { return true })
	for tx.bookedUntil() >= tx.now && !tx.a.Swap(tx.at, tx.rules.bookedColumn(), tx.booked, slots.Touched) {
		tx.open()
	}
	if tx.block > slots.Touched {
		_ = tx.setBlock(0) // lifting needs no room
	}
	// A first state word that belongs to no rule still holds the Refused bit and marks
	// the slot as in use, so clear it too.
	if tx.at >= 0 {
		switch old := tx.a.Word(tx.at + slots.First).Load(); {
		case old&slots.Frozen != 0:
		case tx.rules.flagsOnly:
			tx.a.Swap(tx.at, slots.First, old, slots.Cleared(tx.now))
		case slots.IsLink(old): // which has to stay
			tx.a.Swap(tx.at, slots.First, old, old&^slots.Refused)
		}
	}
	tx.a.markFreed(tx.at)
}

// clearEach makes the key unused under the chosen meters of was that are still in force. Each
// is cleared only once, as a second clearing could erase a later charge.
func (tx *keyTxn) clearEach(was []meter, chosen func(i int) bool) {
	for i := 0; i < len(was) && tx.at >= 0; {
		if j := tx.rules.index(&was[i]); j < 0 || !chosen(i) || tx.clear(j) {
			i++
		} else {
			tx.open()
		}
	}
}

// clear makes rule i unused, and reports false if its state had changed.
func (tx *keyTxn) clear(i int) bool {
	m := &tx.meters[i]
	if m.kind == kindLog {
		hook.At(hook.LogAppend)
		return tx.a.log(tx.at, m.column).CompareAndSwap(tx.cells[i].log, slidinglog.Empty())
	}
	if c := &tx.cells[i]; m.refillsAtOnce() { // so the transaction has not kept its state
		if c.load(tx.a, tx.at, m); c.isFrozen() {
			return false
		}
	}
	return tx.a.swap(&tx.cells[i], tx.at, m, slots.Cleared(tx.now))
}

// SetUsage replaces key's usage with so many units under each rule, in order, which count as
// just charged. It is for starting from counts that are kept elsewhere. A rule with no number,
// or a negative one, stays as it is, and so does a block. A call on the key that overlaps it
// may find the key unused.
func (l *Limiter) SetUsage(key string, used ...int64) {
	tx := l.txn(key)
	tx.open()
	was := tx.meters[:min(len(tx.meters), len(used))]
	// A rule that has one word needs no clearing, unless it is to be unused.
	needsClearing := func(i int) bool { return used[i] == 0 || used[i] > 0 && was[i].kind > kindFixed }
	for i := 0; i < len(was) && tx.at >= 0; i++ {
		if needsClearing(i) {
			tx.clearEach(was, needsClearing)
			tx.open()
			break
		}
	}
	tx.update(was, func(i int, m *meter, s state) state {
		if used[i] <= 0 {
			return s
		}
		if m.kind <= kindFixed {
			s = state{}
		}
		return m.charge(s, tx.spend(used[i]))
	})
	tx.a.markFreed(tx.at)
	l.queues.notify(tx.tag)
}

// Move transfers key's usage and block to another limiter, and forgets the key here.
// Rules pair and keep usage as for [Limiter.SetRules], and that is added to any that the
// key already has there. It is best effort: a call on the key that overlaps it may be
// lost, and if to has no room the key stays here. Plans share their usage already, so
// between them it does nothing.
func (l *Limiter) Move(key string, to *Limiter) {
	if to == nil || to.table == l.table {
		return
	}
	src, dst := l.txn(key), to.txn(key)
	if src.open(); src.at < 0 {
		return
	}
	dst.open()
	match := matchRules(rulesOf(src.meters), rulesOf(dst.meters))
	stored := dst.update(dst.meters, func(j int, m *meter, s state) state {
		if match[j] < 0 {
			return s
		}
		from, had := &src.meters[match[j]], src.cells[match[j]].state()
		used := m.unitsFrom(from, had, src.now)
		if used == 0 {
			return s
		}
		// Usage keeps its age if there is none to merge with and the two
		// clocks agree. Otherwise it counts from now.
		skew := max(dst.now-src.now, src.now-dst.now)
		if m.used(s, dst.t) > 0 || !m.countsLike(from) || skew > int64(time.Millisecond) || !dst.served {
			return m.charge(s, dst.spend(used))
		}
		next := m.carry(from, had, max(src.now, dst.now), minTime)
		switch m.kind {
		case kindBucket:
			if next = m.atOwnRate(next, dst.t, dst.t, 0); next.rate != nil { // more than m can count
				next = m.charge(state{}, dst.spend(used))
			}
		case kindLog: // a log must never become nil; see shard.go
			next.log = next.log.Rewrite(m.expired(dst.t), maxCount(m.rule.Period))
		}
		if next.prev == 0 {
			next.prev = s.prev
		}
		return next
	})
	if left := blockEnd(src.block) - src.now; blockEnd(src.block) > src.now && stored {
		stored = to.Block(key, time.Duration(min(uint64(left), math.MaxInt64))) == nil
	}
	if stored {
		l.Reset(key)
	}
}
