package fleet

import (
	"context"
	"math"
	"time"

	"github.com/weir/weir"
)

// This file makes the local limiter a mirror of the backend: each answer sets the key's usage
// there, so that this node has its share of what is left.

// A flight is the calls on one key that are on their way to the backend and back. Their answers
// can overtake each other, and an older one must not replace a newer.
type flight struct {
	hash   uint64 // of the key
	calls  int
	latest int64 // the Unix time of the newest that the mirror has heard of the key
}

// flight returns that of a key, or nil. A shard has few. The caller holds the lock of s.
func (s *journalShard) flight(hash uint64) *flight {
	for i := range s.flights {
		if s.flights[i].hash == hash {
			return &s.flights[i]
		}
	}
	return nil
}

// outdate makes the mirror ignore the answers to come that are from before now. The caller holds
// the lock of s.
func (s *journalShard) outdate(hash uint64, now int64) {
	if f := s.flight(hash); f != nil {
		f.latest = max(f.latest, now)
	}
}

// An action is what a call asks for. Backends further in may change the call itself.
type action struct {
	op       weir.Op
	key      string
	n        int64
	duration time.Duration
	taken    weir.Decision // of a settlement or a renewal
}

func actionOf(c *weir.Call) action { return action{c.Op, c.Key, c.N, c.Duration, c.Decision} }

// ask hands c on to the backend, and has the mirror follow the answer.
func (s *fallback) ask(ctx context.Context, c *weir.Call) {
	if s.local == nil {
		c.Next(ctx)
		return
	}
	asked, hash := actionOf(c), s.journal.hash(c.Key)
	shard := s.journal.shard(hash)
	shard.mu.Lock()
	if f := shard.flight(hash); f != nil {
		f.calls++
	} else {
		shard.flights = append(shard.flights, flight{hash: hash, calls: 1})
	}
	shard.mu.Unlock()

	answered := false
	defer func() { // also if a backend panics
		shard.mu.Lock()
		defer shard.mu.Unlock()
		f, last := shard.flight(hash), len(shard.flights)-1
		if answered {
			f.latest = s.follow(&asked, c, f.latest, shard.entries[asked.key] != nil)
		}
		if f.calls--; f.calls == 0 {
			*f, shard.flights = shard.flights[last], shard.flights[:last]
		}
	}()
	c.WantUsage = true
	c.Next(ctx)
	answered = !c.Skipped && (c.Err == nil || isRefusal(c.Err) && !c.Decision.Fallback)
}

// follow updates the mirror from the answer to a call, unless that is from before latest. It
// returns the time that the mirror has then reached. If the journal is ahead of the backend,
// nothing is lowered or lifted.
func (s *fallback) follow(asked *action, answer *weir.Call, latest int64, isAhead bool) int64 {
	share, err := s.currentShare()
	if err != nil {
		return latest
	}
	key, usage := asked.key, answer.Usage
	switch op := asked.op; {
	case len(usage) == len(share.rules):
	case op == weir.OpTake || op == weir.OpWait || op == weir.OpPeek:
		usage = []weir.Decision{answer.Decision}
	default: // the answer says nothing of the key, so do to the mirror what was done
		if op != weir.OpReserve || answer.Reservation != nil && answer.Reservation.OK() {
			s.apply(share, asked)
		}
		return max(latest, s.now())
	}
	// Without Debt, which only a Usage has, a Limit of 0 says nothing of what is in use.
	if usage[0].UnixNano < latest || usage[0].Limit == 0 && len(answer.Usage) != len(share.rules) {
		return latest
	}

	var room [16]int64
	used := room[:len(share.rules)]
	if len(usage) < len(used) {
		share.estimate(used, s.share, key, answer)
	}
	for i := range usage {
		if d := &usage[i]; int(d.RuleIndex) < len(used) {
			used[d.RuleIndex] = s.share.ofUsage(s.stillInUse(d), d.Limit, share.shares[d.RuleIndex].Capacity())
		}
	}
	if isAhead {
		for i, d := range share.limiter.Usage(key) {
			if i < len(used) && used[i] <= unitsInUse(&d) {
				used[i] = -1
			}
		}
	}
	share.limiter.SetUsage(key, used...)
	s.followBlock(share, key, usage, isAhead)
	return usage[0].UnixNano
}

// stillInUse returns the units that d says are in use, or none if they have lapsed on the way.
func (s *fallback) stillInUse(d *weir.Decision) int64 {
	if s.clock != nil && d.ResetAfter < time.Minute && s.now()-d.UnixNano >= int64(d.ResetAfter) {
		return 0
	}
	return unitsInUse(d)
}

func unitsInUse(d *weir.Decision) int64 { return addUnits(max(d.Limit-d.Remaining, 0), max(d.Debt, 0)) }

// estimate sets used to this node's share of each rule's usage, after an answer that describes
// only one of them.
func (l *localShare) estimate(used []int64, of nodeShare, key string, answer *weir.Call) {
	for i, d := range l.limiter.Usage(key) {
		if i >= len(used) {
			break
		}
		if used[i] = -1; answer.Passed { // so no rule has less left than the one described
			most := of.ofUsage(l.rules[i].Capacity()-answer.Decision.Remaining, l.rules[i].Capacity(), d.Limit)
			used[i] = min(addUnits(unitsInUse(&d), answer.N), most)
		}
	}
}

// followBlock gives the mirror the block that an answer shows, or lifts the one that it does not.
func (s *fallback) followBlock(share *localShare, key string, usage []weir.Decision, isAhead bool) {
	d := &usage[0]
	if d.Reason == weir.ReasonImpossible {
		return
	}
	if !isAhead && s.local.hasBlocks.Load() {
		s.local.block(share, key, 0)
	}
	if d.Reason == weir.ReasonBlocked {
		left := d.RetryAfter // which a rule may have lengthened
		for i := range usage {
			left = min(left, usage[i].RetryAfter)
		}
		s.local.block(share, key, left)
	}
}

// apply does to the mirror what a call other than a take does.
func (s *fallback) apply(share *localShare, a *action) {
	switch a.op {
	case weir.OpReserve:
		share.limiter.Settle(a.key, weir.Decision{Allowed: true}, a.n)
	case weir.OpSettle:
		if a.taken.Concurrent && a.n < 0 {
			share.release(a.key, a.taken, -max(a.n, -math.MaxInt64), s.now())
		} else {
			share.settle(a.key, a.taken, a.n)
		}
	case weir.OpRenew:
		share.release(a.key, a.taken, a.n, s.now())
		share.settle(a.key, a.taken, a.n)
	case weir.OpBlock:
		s.local.block(share, a.key, a.duration)
	case weir.OpReset:
		share.limiter.Reset(a.key)
	}
}

// release frees n units of a concurrency rule. An answer from the backend puts all that are out in
// the window of its own time, so those that are not in their charge's are looked for in the next.
func (l *localShare) release(key string, taken weir.Decision, n, now int64) {
	before := unitsInUse(&l.limiter.Usage(key)[0])
	l.settle(key, taken, -n)
	if n -= before - unitsInUse(&l.limiter.Usage(key)[0]); n > 0 && lapse(l.rules[0], taken.UnixNano) > now {
		taken.UnixNano = now
		l.settle(key, taken, -n)
	}
}
