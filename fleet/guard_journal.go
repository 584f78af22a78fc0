package fleet

import (
	"context"
	"hash/maphash"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/weir/weir"
)

// This file holds, by key and within a bound, what the backend has yet to be told.

const (
	journalShards = 64
	// evictionSample is among how many entries the least charged is dropped to make room.
	evictionSample = 8
)

// The bytes that the parts of an entry are taken to need. An entry's include its place in a map.
const (
	entryBytes  = 336
	spanBytes   = 24
	levelBytes  = 16
	refundBytes = 112
	stepBytes   = 640
)

// A journal is shared by a Guard and its plans.
type journal struct {
	maxBytes int64
	seed     maphash.Seed
	shards   [journalShards]journalShard
	// wake is called, under a shard's lock, each time that an entry is added or dropped.
	wake func()

	keys, bytes atomic.Int64
	dropped     atomic.Int64
	overflowed  atomic.Int64 // the part of dropped that has had no room, and has not been reported
	closed      atomic.Bool
}

// A journalShard has the entries of some keys. Its lock also orders the changes to those keys in
// the mirror.
type journalShard struct {
	mu      sync.Mutex
	entries map[string]*entry
	flights []flight
	// droppedAt is the Unix time at which a charge was last dropped, or 0.
	droppedAt int64
}

// An entry is what there is to send for one key. It is sent in the order of these fields.
type entry struct {
	key string
	via *fallback // of the plan that was last charged

	// steps have been taken out of the other fields for sending, and are merged with nothing,
	// since one may have arrived already.
	steps []step

	// The times of these are Unix nanoseconds, or 0 for none.
	reset, lifted         int64
	blocked, blockedUntil int64
	tally                 tally
	refunds               []refund

	sealedRefunds int // how many the steps have room for
	bytes         int64
	flush         *flush // set while the steps are being sent
}

// A step is one call to the backend.
type step func(context.Context) error

// A refund gives back units of a charge that is not in the tally.
type refund struct {
	via       *fallback
	taken     weir.Decision
	units, at int64
}

func (e *entry) hasCorrections() bool {
	return len(e.steps) > 0 || e.reset != 0 || e.lifted != 0 || e.blocked != 0 || len(e.refunds) > 0
}

func (e *entry) isEmpty() bool { return !e.hasCorrections() && len(e.tally.spans) == 0 }

// forgetLapsed removes what would no longer change anything.
func (e *entry) forgetLapsed(now int64) {
	if e.tally.lapses <= now {
		e.tally = tally{}
	}
	if e.blockedUntil <= now {
		e.blocked, e.blockedUntil = 0, 0
	}
	e.refunds = slices.DeleteFunc(e.refunds, func(r refund) bool {
		return !slices.ContainsFunc(r.via.Rules(), func(rule weir.Rule) bool { return lapse(rule, min(r.at, now)) > now })
	})
}

// worth returns what dropping e would lose. Only charges may be dropped, and not those to a
// concurrency rule, whose releases would then free other callers' units.
func (e *entry) worth(now int64) int64 {
	switch {
	case e.hasCorrections() || e.flush != nil:
		return math.MaxInt64
	case e.tally.lapses <= now:
		return 0
	case e.tally.rules[0].Algorithm == weir.AlgorithmConcurrency:
		return math.MaxInt64
	}
	return min(e.tally.units(), math.MaxInt64-1)
}

// addRefund merges r with the last refund, if that is of the same charge.
func (e *entry) addRefund(r refund) {
	if last := len(e.refunds) - 1; last >= 0 && e.refunds[last].via == r.via && e.refunds[last].taken == r.taken {
		r.units, e.refunds = addUnits(r.units, e.refunds[last].units), e.refunds[:last]
	}
	e.refunds = append(e.refunds, r)
}

func (j *journal) hash(key string) uint64 { return maphash.String(j.seed, key) }

func (j *journal) shard(hash uint64) *journalShard { return &j.shards[hash%journalShards] }

// lock locks and returns the shard of a key.
func (j *journal) lock(key string) *journalShard {
	s := j.shard(j.hash(key))
	s.mu.Lock()
	return s
}

// open returns a key's entry, for a change that must be followed by [journal.update]. If there is
// no room it counts a drop, and returns nil. The caller holds the lock of s.
func (j *journal) open(s *journalShard, key string, via *fallback, now int64) *entry {
	e := s.entries[key]
	if j.closed.Load() || !j.makeRoom(s, e, now) {
		j.drop()
		s.droppedAt = max(s.droppedAt, now)
		return nil
	}
	if e == nil {
		if s.entries == nil {
			s.entries = map[string]*entry{}
		}
		e = &entry{key: strings.Clone(key), via: via}
		s.entries[e.key] = e
		j.keys.Add(1)
		j.wake()
	}
	return e
}

func (j *journal) drop() {
	j.dropped.Add(1)
	j.overflowed.Add(1)
	j.wake()
}

// mayHaveDropped reports whether a charge may never have reached the backend. Its refund would then
// give back the units of other calls. The caller holds the lock of s.
func (s *journalShard) mayHaveDropped(taken *weir.Decision) bool {
	return taken.Fallback && !taken.Concurrent && s.droppedAt != 0 && taken.UnixNano <= s.droppedAt
}

// makeRoom drops entries of s, other than own, until the journal is within its bound.
func (j *journal) makeRoom(s *journalShard, own *entry, now int64) bool {
	for j.bytes.Load() >= j.maxBytes {
		var victim *entry
		least, seen := int64(math.MaxInt64), 0
		for _, e := range s.entries { // from a random place
			if worth := e.worth(now); worth < least && e != own {
				victim, least = e, worth
			}
			if seen++; seen == evictionSample {
				break
			}
		}
		if victim == nil {
			return false
		}
		if least > 0 {
			j.drop()
			s.droppedAt = max(s.droppedAt, now)
		}
		j.remove(s, victim)
	}
	return true
}

// update measures an entry that has changed, or removes it if it is empty. The caller holds the
// lock of s.
func (j *journal) update(s *journalShard, e *entry) {
	if e.isEmpty() && e.flush == nil {
		j.remove(s, e)
		return
	}
	if len(e.steps) == 0 {
		e.sealedRefunds = 0
	}
	bytes := int64(entryBytes + len(e.key) + len(e.key)/4 + cap(e.tally.spans)*spanBytes + cap(e.tally.levels)*levelBytes +
		(cap(e.refunds)+e.sealedRefunds)*refundBytes + len(e.steps)*stepBytes)
	j.bytes.Add(bytes - e.bytes)
	e.bytes = bytes
}

func (j *journal) remove(s *journalShard, e *entry) {
	if delete(s.entries, e.key); len(s.entries) == 0 {
		s.entries = nil // a map does not shrink
	}
	j.keys.Add(-1)
	j.bytes.Add(-e.bytes)
}

// has reports whether there is anything to send for a key.
func (j *journal) has(key string) bool {
	if j.keys.Load() == 0 {
		return false
	}
	s := j.lock(key)
	defer s.mu.Unlock()
	return s.entries[key] != nil
}

// sweep forgets what has lapsed in a shard, and returns the keys that are left.
func (j *journal) sweep(s *journalShard, now int64) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	keys := make([]string, 0, len(s.entries))
	for _, e := range s.entries {
		if e.forgetLapsed(now); !e.isEmpty() {
			keys = append(keys, e.key)
		}
		j.update(s, e)
	}
	return keys
}

// close drops all that is left, and returns for how many keys there was anything. Those that
// are being sent are among them.
func (j *journal) close() (lost int64) {
	j.closed.Store(true)
	for i := range j.shards {
		s := &j.shards[i]
		s.mu.Lock()
		for _, e := range s.entries {
			if !e.isEmpty() {
				lost++
			}
			*e = entry{key: e.key, via: e.via, bytes: e.bytes, flush: e.flush}
			j.update(s, e)
		}
		s.mu.Unlock()
	}
	j.dropped.Add(lost)
	return lost
}
