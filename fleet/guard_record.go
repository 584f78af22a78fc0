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
		if t.advance(share.rules, nodes, now); isFirst && t.levels != nil && share.limiter != nil {
			for i, d := range share.limiter.Usage(key) {
				if i < len(t.levels) {
					t.levels[i] = level{all: float64(max(unitsInUse(&d)-n, 0))}
				}
			}
		}
		t.add(n, nodes, now)
		e.via = s
	})
}

// recordSettle records a correction of a charge by delta units.
func (s *fallback) recordSettle(shard *journalShard, key string, share *localShare, taken weir.Decision, delta, now int64) error {
	if delta > 0 {
		return s.recordCharge(shard, key, share, delta, now)
	}
	n := -max(delta, -math.MaxInt64)
	if e := shard.entries[key]; e != nil && len(e.tally.spans) > 0 && (taken.Fallback || taken.Concurrent) {
		e.tally.advance(share.rules, s.share.nodes, now)
		n -= e.tally.refund(&taken, n, s.share.nodes)
		s.journal.update(shard, e)
	}
	if n == 0 {
		return nil
	}
	return s.record(shard, key, now, func(e *entry) { e.addRefund(refund{s, taken, n, now}, share.rules) })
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
