package fleet

import (
	"fmt"
	"math"
	"time"

	"github.com/weir/weir"
)

// This file writes in the journal what is done without the backend. For all of it the caller
// holds the lock of the key's shard.

var errNoRoom = fmt.Errorf("%w: %w, since the journal is full or closed; raise MaxJournal", ErrOutage, ErrDropped)

// record makes a change to a key's entry.
func (s *fallback) record(shard *journalShard, key string, now int64, change func(*entry)) error {
	shard.outdate(s.journal.hash(key), now)
	e := s.journal.open(shard, key, s, now)
	if e == nil {
		return errNoRoom
	}
	change(e)
	s.journal.update(shard, e)
	return nil
}

// recordCharge records n units, which the mirror has been charged if there is one.
func (s *fallback) recordCharge(shard *journalShard, key string, share *localShare, n, now int64) error {
	return s.record(shard, key, now, func(e *entry) {
		t, nodes := &e.tally, s.share.nodes
		isFirst := len(t.spans) == 0
		if t.advance(share.rules, nodes, now); isFirst {
			for i, used := range share.levels(key, t) {
				t.levels[i] = level{all: max(used-float64(n), 0)}
			}
		}
		t.add(n, nodes, now)
		e.via = s
	})
}

// levels returns the units in use in the mirror, if there is one, for each level that t has.
func (l *localShare) levels(key string, t *tally) (used []float64) {
	if l.limiter == nil || t.levels == nil {
		return nil
	}
	for _, d := range l.limiter.Usage(key) {
		used = append(used, float64(unitsInUse(&d)))
	}
	return used[:min(len(used), len(t.levels))]
}

// recordSettle records a correction of a charge by delta units.
func (s *fallback) recordSettle(shard *journalShard, key string, share *localShare, taken weir.Decision, delta, now int64) error {
	if delta > 0 {
		return s.recordCharge(shard, key, share, delta, now)
	}
	n := -max(delta, -math.MaxInt64)
	if e := shard.entries[key]; e != nil && len(e.tally.spans) > 0 {
		t := &e.tally
		if t.advance(share.rules, s.share.nodes, now); taken.Fallback || taken.Concurrent {
			n -= t.refund(&taken, n, s.share.nodes)
		}
		for i, used := range share.levels(key, t) { // the refund may be of what came before the tally
			l := &t.levels[i]
			l.all = min(l.all, used)
			l.own = min(l.own, l.all)
		}
		s.journal.update(shard, e)
	}
	if n == 0 {
		return nil
	}
	if shard.mayHaveDropped(&taken) {
		s.journal.drop()
		return fmt.Errorf("%w: a refund, since its charge may have been; raise MaxJournal", ErrDropped)
	}
	return s.record(shard, key, now, func(e *entry) { e.addRefund(refund{s, taken, n, now}) })
}

func (s *fallback) recordBlock(shard *journalShard, key string, d time.Duration, now int64) error {
	return s.record(shard, key, now, func(e *entry) {
		if d <= 0 {
			e.lifted, e.blocked, e.blockedUntil = now, 0, 0
		} else {
			e.blocked, e.blockedUntil = now, max(e.blockedUntil, now+min(int64(d), math.MaxInt64-now))
		}
	})
}

func (s *fallback) recordReset(shard *journalShard, key string, now int64) error {
	return s.record(shard, key, now, func(e *entry) {
		e.reset, e.lifted, e.blocked, e.blockedUntil, e.refunds, e.tally = now, 0, 0, 0, nil, tally{}
	})
}

// recordStep records a call that is to be made as it is.
func (s *fallback) recordStep(shard *journalShard, key string, do step) error {
	return s.record(shard, key, s.now(), func(e *entry) { e.steps = append(e.steps, do) })
}
