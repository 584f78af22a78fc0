package weir

import (
	"fmt"
	"slices"
	"sync"

	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/snapshot"
)

// This file copies a table's keys into the sections of a snapshot, and back.

// A saver gathers keys that are under one rule set, and writes them as a section.
type saver struct {
	tb      *table
	to      *snapshot.Writer
	rates   rateList
	ruleSet *ruleSet
	builtAt int64 // the latest among the keys' arrays
	section snapshot.Section
	states  [maxRules][]state // by rule, then by key
}

// save writes every key. Once the shards have followed the wall clock it only loads, so no
// caller notices it.
//
// It reads the array that each shard has when its turn comes, to the end. That array
// holds every charge that had finished by then. If a rebuild replaces it meanwhile,
// its words are frozen and keep their values.
func (tb *table) save(to *snapshot.Writer) error {
	tb.renew()
	sv := saver{tb: tb, to: to, rates: rateList{index: map[gcra]int{}}}
	found := make([]int, snapshot.MaxKeys/2)
	for i := range tb.shards {
		a := tb.shards[i].current.Load()
		for slot := 0; slot < a.Len(); {
			n := 0
			for ; slot < a.Len() && n < len(found); slot++ {
				if found[n] = slot * a.Stride(); a.Tag(found[n]) != 0 {
					n++
				}
			}
			if sv.ruleSet == nil || !a.ruleSet.isEditionOf(sv.ruleSet) || sv.section.Len()+n > snapshot.MaxKeys {
				if err := sv.flush(); err != nil {
					return err
				}
				sv.ruleSet, sv.builtAt = a.ruleSet, minTime
			}
			sv.gather(a, found[:n])
		}
	}
	return sv.flush()
}

// gather loads some slots of a.
func (sv *saver) gather(a *array, found []int) {
	s := &sv.section
	sv.builtAt = max(sv.builtAt, a.builtAt)
	for _, at := range found {
		var mark byte
		if a.IsRefused(at) {
			mark = snapshot.Refused
		}
		if end := a.blockEnd(at); end > a.builtAt {
			mark, s.Blocks = mark|snapshot.Blocked, append(s.Blocks, end)
		}
		s.Add(a.Tag(at), mark)
	}
	for i := range a.ruleSet.meters {
		m, states := &a.ruleSet.meters[i], sv.states[i]
		if m.kind == kindFixed || m.kind == kindBucket && !m.namesRate() { // one word, which needs no cell
			for _, at := range found {
				states = append(states, state{word: slots.Payload(a.Word(at + m.column).Load())})
			}
		} else {
			for _, at := range found {
				states = append(states, a.state(at, m))
			}
		}
		sv.states[i] = states
	}
}

// flush writes the keys that have been gathered. Like a decision, it reads the clock
// after their state.
func (sv *saver) flush() error {
	s, clock := &sv.section, &sv.tb.clock
	if s.Len() == 0 {
		return nil
	}
	rs := sv.ruleSet.latest() // which no word that has been gathered is later than
	clock.checkWall()
	t := max(clock.precise().now, sv.builtAt, rs.begins) - rs.base
	for i := range rs.meters {
		if m := &rs.meters[i]; m.kind != kindBucket {
			for _, state := range sv.states[i] {
				t = max(t, m.notBefore(state))
			}
		}
	}
	// A snapshot's times are the wall clock's, unless that has stepped back.
	wallLead := clock.wallLead.Load()
	lead := max(wallLead, 0)
	s.At, s.Planned = min(rs.base+t+lead, maxTime), rs.planned
	for i, end := range s.Blocks {
		s.Blocks[i] = min(end, never-lead) + lead
	}
	rules := rs.rules()
	s.Columns = slices.Grow(s.Columns[:0], len(rules))[:len(rules)]
	for i, r := range rules {
		if w := rs.meters[i].calendar; w != nil && w.wallLead == wallLead && isLongOver(w.end, rs.base+t+wallLead) {
			clear(sv.states[i])
		}
		s.Columns[i] = rs.meters[i].saveColumn(r, sv.states[i], t, &sv.rates, s.Columns[i].Usage)
		sv.states[i] = sv.states[i][:0]
	}
	s.Rates, sv.rates.fresh = sv.rates.fresh, nil
	err := sv.to.Write(s)
	s.Tags, s.Marks, s.Blocks = s.Tags[:0], s.Marks[:0], s.Blocks[:0]
	return err
}

// A loader fills a table that is new, and not yet shared, from a snapshot.
type loader struct {
	tb      *table
	ruleSet *ruleSet
	now     int64
	shards  []loadingShard
}

type loadingShard struct {
	saved, kept int64 // keys in the snapshot, and those of them that are not idle
	extras      extras
	array       *array        // has room for the saved keys, even beyond maxKeys; nil until one is kept
	empty       func() *array // returns that array, which only the first call allocates
}

// newLoader returns a loader for sections, at a Unix time no earlier than theirs.
func (tb *table) newLoader(sections []snapshot.Section, now int64) *loader {
	ld := &loader{tb: tb, now: now, shards: make([]loadingShard, len(tb.shards))}
	ld.ruleSet, _ = tb.ruleSetFor(now)
	for i := range sections {
		s := &sections[i]
		for k, mark := range s.Marks {
			to := ld.shard(s.Tag(k))
			if to.saved++; mark&snapshot.Blocked != 0 {
				to.extras = withBlocks
			}
		}
	}
	for i := range ld.shards {
		saved, with := ld.shards[i].saved, ld.shards[i].extras
		ld.shards[i].empty = sync.OnceValue(func() *array { return ld.newArray(&tb.shards[i], saved, with) })
	}
	return ld
}

// allocateAhead allocates the shards' arrays on another goroutine, in the order in which a
// snapshot has their keys. New memory is nearly half the cost of restoring. Call the result
// to wait for that goroutine.
func (ld *loader) allocateAhead() (wait func()) {
	var wg sync.WaitGroup
	wg.Go(func() {
		for i := range ld.shards {
			if s := &ld.shards[i]; s.saved > 0 {
				s.empty()
			}
		}
	})
	return wg.Wait
}

func (ld *loader) shard(tag uint64) *loadingShard {
	return &ld.shards[shardNumber(tag, len(ld.shards))]
}

// newArray returns a private array for shard s, with room for that many keys.
func (ld *loader) newArray(s *shard, keys int64, with extras) *array {
	placeholder := s.current.Load()
	a := &array{ruleSet: ld.ruleSet, builtAt: ld.now, maxKeys: placeholder.maxKeys}
	ld.tb.allocate(a, ld.tb.sizeFor(s, keys+1, max(keys, a.maxKeys)), with, placeholder)
	return a
}

// add stores the keys of s that are not idle. Their states are by rule, then by key.
func (ld *loader) add(s *snapshot.Section, states [][]state) error {
	meters, blocks := ld.ruleSet.meters, s.Blocks
	oneWord := ld.ruleSet.words == 1 && ld.ruleSet.logs == 0
	for k, mark := range s.Marks {
		// A key that is one word and nothing else, as most are, needs none of the rest.
		if word := states[0][k].word; oneWord && mark == 0 && word != 0 {
			tag := s.Tag(k)
			if to := ld.shard(tag); to.array != nil && to.array.PlaceNew(tag, slots.Word(word)) {
				to.kept++
				continue
			}
		}
		blockEnd := int64(minTime)
		if mark&snapshot.Blocked != 0 {
			blockEnd, blocks = min(blocks[0], lastBlockEnd), blocks[1:]
		}
		busy := blockEnd > ld.now
		for _, column := range states {
			busy = busy || column[k].word != 0 || column[k].log != nil
		}
		if !busy {
			continue
		}
		tag := s.Tag(k)
		to := ld.shard(tag)
		if to.array == nil {
			to.array = to.empty()
		}
		a := to.array
		at, found := a.Probe(tag, a.Home(tag))
		if found {
			return snapshot.Damaged("it holds a key twice")
		}
		*a.Word(at) = slots.Word(tag)
		for i, column := range states {
			a.putState(at, &meters[i], column[k])
		}
		a.putMarks(at, mark&snapshot.Refused != 0, blockEnd)
		to.kept++
	}
	return nil
}

// lastBlockEnd is the latest Unix time that a block word can hold.
const lastBlockEnd = slots.Frozen - 1 + minTime

// finish gives each shard its array, within its share of MaxKeys.
func (ld *loader) finish() error {
	tb := ld.tb
	for i, loaded := range ld.shards {
		s, a, kept := &tb.shards[i], loaded.array, loaded.kept
		if a == nil {
			continue
		}
		if kept > a.maxKeys && tb.denyNew {
			return fmt.Errorf("weir: the snapshot has %d keys in use for a shard that holds %d, and DenyNewKeys forgets none; raise MaxKeys or use EvictLeastUsed", kept, a.maxKeys)
		}
		if loaded.saved > min(a.maxKeys, withRoom(kept)) { // a is too large
			keep := a.AtLeast(slots.Touched)
			for kept > a.maxKeys {
				var r rebuildResult
				r.evict(a, keep, ld.now, kept, tb.salt+uint64(tb.evicted.Load()))
				kept -= r.evicted
				tb.evicted.Add(r.evicted)
				tb.evictedThrottled.Add(r.evictedThrottled)
			}
			a = ld.newArray(s, kept, loaded.extras)
			a.copyFrom(loaded.array, ld.ruleSet, keep)
		}
		a.SetCount(kept)
		s.current.Store(a)
		s.refresh(a.ruleSet.directory)
	}
	return nil
}
