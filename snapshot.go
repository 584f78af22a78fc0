package weir

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slidinglog"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/snapshot"
)

// This file saves a limiter and restores it. Package internal/snapshot knows the bytes: a snapshot is
// sections, each of which has some keys, and a column of their usage for each rule.

// Save writes every key's usage and block to w, for [Restore]. It stops no other call,
// however slow w is, and holds at least every charge that finished before it began. On
// a plan it saves the whole limiter. It writes in large pieces, so w needs no buffer.
//
// A snapshot is not of one instant: a call that overlaps Save may be held for some of its
// rules and not others. Reserved units are saved as usage, without their turns.
//
// A snapshot holds no keys, but it holds the secret with which they are hashed. Whoever
// reads it can test guesses at keys, and compute keys that share a budget. Keep it private.
func (l *Limiter) Save(w io.Writer) error {
	if w == nil {
		return errors.New("weir: the writer is nil; give a file or a buffer to save to")
	}
	to := snapshot.NewWriter(w, l.hasher.Seed())
	if err := l.save(to); err != nil {
		return err
	}
	return to.Close()
}

// Restore is [New] with the state that [Limiter.Save] wrote, which must be all that is
// left in r. Input that is cut short, damaged, not a snapshot or of a later version gets
// an error that says which.
//
// The rules of c pair with the saved ones, and take over their usage, as for
// [Limiter.SetRules]. Blocks are kept. Units that were out under a concurrency rule are not.
//
// Time that has passed since the save counts, by the wall clock. If that clock is behind
// the snapshot, no time has passed. If it is behind by more than a rule's window, the counts
// move into the current one, so that nobody waits for a wrong date.
//
// If the saved limiter had plans, or c.HasPlans is set, the new one counts as having plans. No
// usage is then cut, whatever the numbers in c, and only Reshape may change a rule's algorithm,
// zone or window. The plans' own numbers are not saved, so make them again.
//
// If c.MaxKeys is too low for the keys in use, they are evicted as from any full table.
// Under [DenyNewKeys] that is an error instead. Until then Restore holds the whole snapshot in
// memory. Its checksums detect accidents, not forgery.
func Restore(c Config, r io.Reader) (*Limiter, error) {
	if err := c.Validate(); err != nil {
		return nil, err
	}
	if r == nil {
		return nil, errors.New("weir: the reader is nil; give a snapshot, or use New")
	}
	snap, err := snapshot.Read(r)
	if err != nil {
		return nil, err
	}
	_, steady := c.Clock.(hook.SteadyClock)
	l := newLimiter(c, c.Clock == nil || steady)
	l.hasher = keyhash.New(snap.Seed)
	if len(snap.Sections) > 0 {
		if err := l.restore(snap.Sections, c.HasPlans); err != nil {
			return nil, err
		}
	}
	l.sweeper.start(l.table, c.SweepInterval)
	return l, nil
}

// restore fills a limiter that is new, and not yet shared.
func (l *Limiter) restore(sections []snapshot.Section, hasPlans bool) error {
	rules, savedAt := l.Rules(), int64(minTime)
	for i := range sections {
		s := &sections[i]
		if s.At < minTime || s.At > maxTime {
			return snapshot.Damaged(fmt.Sprintf("its time, %d, is out of range", s.At))
		}
		if savedAt = max(savedAt, s.At); (s.Planned || hasPlans) && !l.hasPlans.Load() {
			if _, err := l.WithRules(rules...); err != nil {
				return err
			}
		}
	}
	byPeriod := func(a, b Rule) int { return cmp.Compare(a.Period, b.Period) }
	shortest, longest := slices.MinFunc(rules, byPeriod).Period, slices.MaxFunc(rules, byPeriod).Period
	now, back := l.clock.resume(savedAt, int64(shortest), int64(longest))
	matches := make([]sectionMatch, len(sections))
	for i := range sections {
		var err error
		if matches[i], err = l.match(&sections[i], rules, back); err != nil {
			return err
		}
		putBack(&sections[i], back)
	}

	ld := l.newLoader(sections, now)
	wait := ld.allocateAhead()
	defer wait()
	states := make([][]state, len(rules))
	var rates []savedRate
	for i, match := range matches {
		s := &sections[i]
		for _, r := range s.Rates {
			rate, ok := newSavedRate(r)
			if !ok {
				return snapshot.Damaged(fmt.Sprintf("a bucket's numbers, %+v, are out of range", r))
			}
			rates = append(rates, rate)
		}
		for j, from := range match.columns {
			states[j] = slices.Grow(states[j][:0], s.Len())[:s.Len()]
			if from < 0 {
				clear(states[j])
			} else if r := match.saved[from]; !ld.ruleSet.meters[j].restoreColumn(states[j], r, s, &s.Columns[from], rates, now) {
				return snapshot.Damaged(fmt.Sprintf("the usage of rule %.200q is malformed", r.String()))
			}
		}
		if err := ld.add(s, states); err != nil {
			return err
		}
	}
	return ld.finish()
}

// A sectionMatch pairs a limiter's rules with the columns of a section.
type sectionMatch struct {
	saved   []Rule // by column
	columns []int  // by rule: the column whose usage it takes over, or -1
}

// match pairs l's rules with those of s, whose times are to be put back by that many
// nanoseconds. A calendar rule resumes the window of a saved one of the same shape. A saved
// rule that pairs with none is not checked, as its zone or its algorithm may be unknown here.
func (l *Limiter) match(s *snapshot.Section, rules []Rule, back int64) (sectionMatch, error) {
	saved := savedRules(s)
	match := sectionMatch{saved, matchRules(saved, rules)}
	for j, i := range match.columns {
		if i < 0 || len(s.Columns[i].Usage) == 0 || !rules[j].savesUsage() {
			match.columns[j] = -1
			continue
		}
		if err := saved[i].validate(); err != nil {
			return match, snapshot.Damaged(fmt.Sprintf("rule %.200q is out of range", saved[i].String()))
		}
		if c := &s.Columns[i]; saved[i].Algorithm == AlgorithmCalendar {
			isInRange := c.Start >= minTime-int64(year) && c.End <= maxTime+int64(year)
			if !isInRange || c.End <= c.Start || c.End-c.Start > int64(year) {
				return match, snapshot.Damaged(fmt.Sprintf("the window of rule %.200q is out of range", saved[i].String()))
			}
			if rules[j].sameShape(saved[i]) {
				l.ruleSet.Load().meters[j].resumeCalendar(c, s.At, max(s.At-back, minTime), l.clock.wallLead.Load())
			}
		}
	}
	return match, nil
}

// putBack makes the times of s earlier by back nanoseconds. The dates of its calendar
// windows stay, so that their counts can follow a wall clock that returns to them.
func putBack(s *snapshot.Section, back int64) {
	s.At = max(s.At-back, minTime)
	for i, end := range s.Blocks {
		s.Blocks[i] = max(end, minTime+back) - back
	}
}

// What follows copies a table's keys into sections, and back.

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

// The rest turns a rule's states into a column, and back. A column holds units and ages. To read one, it
// is made into the states of a meter for the saved rule, and meter.carry converts those as it does
// for SetRules.

// savesUsage reports whether a snapshot holds r's usage. If not, the rule is listed so
// that the others keep their positions, and it starts unused.
func (r Rule) savesUsage() bool { return r.Algorithm != AlgorithmConcurrency }

// A rateList numbers the rates of a snapshot that is being written.
type rateList struct {
	index map[gcra]int
	fresh []snapshot.Rate // those that no section has listed yet
}

func (l *rateList) indexOf(g gcra) int {
	g.phase = 0
	i, ok := l.index[g]
	if !ok {
		i, l.index[g] = len(l.index), len(l.index)
		units, nanos := g.rate()
		l.fresh = append(l.fresh, snapshot.Rate{Limit: units, Period: nanos, Burst: g.depth / g.unit, Scale: g.unit})
	}
	return i
}

// saveColumn returns the column for states at time t, which may be past m's span. The
// column is listed under the rule r, and reuses the memory of usage.
func (m *meter) saveColumn(r Rule, states []state, t int64, rates *rateList, usage []byte) snapshot.Column {
	c := snapshot.Column{Name: r.Name, Algorithm: r.Algorithm.String(), Zone: r.Zone, Limit: r.Limit, Period: int64(r.Period), Burst: r.Burst}
	switch usage = usage[:0]; {
	case !r.savesUsage():
	case m.calendar != nil: // whose count lasts by the wall clock, and not by t
		c.Start, c.End = m.calendar.start, m.calendar.end
		for _, s := range states {
			usage = snapshot.AppendCount(usage, m.calendarCount(s.word))
		}
	case m.kind == kindBucket:
		own, mark := rates.indexOf(m.bucket), m.bucket.ticksOrEnd(t)
		for i := range states {
			if s := &states[i]; s.rate == nil {
				usage = snapshot.AppendLevel(usage, max(s.word-mark, 0), own)
			} else {
				g := m.bucketOf(*s)
				usage = snapshot.AppendLevel(usage, max(s.word-g.ticksOrEnd(t), 0), rates.indexOf(g))
			}
		}
	case m.kind == kindLog:
		for _, s := range states {
			for at, units := range s.log.Calls(m.expired(t)) {
				usage = snapshot.AppendCall(usage, units, m.base+t-at)
			}
			usage = snapshot.EndLog(usage)
		}
	default:
		w, number := &m.window, m.window.at(t)
		for _, s := range states {
			var word, prev int64
			if w.idleAt(s.word, s.prev) > t {
				word, prev = w.advance(s.word, s.prev, number)
			}
			if usage = snapshot.AppendCount(usage, w.count(word)); w.sliding {
				usage = snapshot.AppendCount(usage, w.previous(word, prev))
			}
		}
	}
	c.Usage = usage
	return c
}

// ticksOrEnd is ticks for any time from the base on. If the tick does not fit, it
// returns one that is later than every timestamp.
func (g *gcra) ticksOrEnd(t int64) int64 {
	ticks, _ := arith.MulAddDiv(t, g.num, g.phase, g.den)
	return firstTick + min(ticks, math.MaxInt64-firstTick)
}

// A savedRate is a rate of a snapshot that is being read.
type savedRate struct {
	bucket *gcra
	scale  int64 // parts of a unit in which the snapshot counts
}

// newSavedRate reports false if r is not that of a valid bucket.
func newSavedRate(r snapshot.Rate) (savedRate, bool) {
	rule := TokenBucket(r.Limit, time.Duration(r.Period), r.Burst)
	if rule.validate() != nil || r.Scale < 1 {
		return savedRate{}, false
	}
	g := newGCRA(rule, 0)
	return savedRate{&g, r.Scale}, true
}

// savedRules returns the rules of a section, which need not be valid.
func savedRules(s *snapshot.Section) []Rule {
	rules := make([]Rule, len(s.Columns))
	for i, c := range s.Columns {
		rules[i] = Rule{Name: c.Name, Algorithm: Algorithm(slices.Index(algorithmNames, c.Algorithm)), Limit: c.Limit, Period: time.Duration(c.Period), Burst: c.Burst, Zone: c.Zone}
	}
	return rules
}

// restoreColumn fills states with what m takes over, at a Unix time, from column c of
// section s, which was saved under the valid rule r. It reports false if c is malformed.
func (m *meter) restoreColumn(states []state, r Rule, s *snapshot.Section, c *snapshot.Column, rates []savedRate, now int64) bool {
	from, d := newMeter(r, nil, s.Planned), snapshot.NewDecoder(c.Usage)
	if from.rebase(r, s.At); r.Algorithm == AlgorithmCalendar {
		from.calendar = &calendarWindow{start: c.Start, end: c.End, to: c.End, number: firstWindow, madeAt: s.At}
	}
	switch from.kind {
	case kindBucket:
		m.restoreLevels(states, &from, d, rates, now)
	case kindLog:
		for i := range states {
			states[i] = m.carry(&from, state{log: from.readLog(d)}, now, now)
		}
	default:
		m.restoreCounts(states, &from, d, now)
	}
	return d.Done()
}

// restoreCounts is restoreColumn for a window.
func (m *meter) restoreCounts(states []state, from *meter, d *snapshot.Decoder, now int64) {
	// Many keys have the same counts, so remember what carry gave for recent ones. The
	// zero entry is true as it stands.
	var recent [128]struct {
		word, prev int64
		carried    state
	}
	w := &from.window
	current := w.at(now - from.base)
	read := func(number int64) int64 {
		count, capped := d.Count(maxCount(from.rule.Period))
		if capped && number < current && !from.planned {
			count = min(count, from.capacity)
		}
		return w.pack(number, count)
	}
	for i := range states {
		word, prev := read(firstWindow), int64(0)
		if w.sliding {
			if prev = read(firstWindow - 1); w.count(prev) > 0 {
				word |= hasPrevBit
			}
		}
		known := &recent[uint64(w.count(word)+11*w.count(prev))%uint64(len(recent))]
		// A log must not be shared between keys.
		if known.word != word || known.prev != prev || m.kind == kindLog {
			known.word, known.prev, known.carried = word, prev, m.carry(from, state{word: word, prev: prev}, now, now)
		}
		states[i] = known.carried
	}
}

// restoreLevels is restoreColumn for a bucket.
func (m *meter) restoreLevels(states []state, from *meter, d *snapshot.Decoder, rates []savedRate, now int64) {
	if !d.Require(len(rates) > 0) {
		return
	}
	refilled := from.bucket.ticksOrEnd(now-from.base) - firstTick
	unchanged := m.kind == kindBucket && from.bucket.sameRate(&m.bucket) && !m.lowers(from) && !m.keepsNothing()
	var mark int64
	if unchanged {
		mark = m.bucket.ticks(now - m.base)
	}
	for i := range states {
		level, index := d.Level(len(rates))
		rate := &rates[index]
		if rate.scale != rate.bucket.unit {
			level = arith.MulDivUp(level, rate.bucket.unit, rate.scale)
		}
		switch {
		case !d.Require(level <= rate.bucket.ceiling):
		case !unchanged || !rate.bucket.sameRate(&m.bucket):
			states[i] = m.carry(from, state{word: firstTick + level, rate: rate.bucket}, now, now)
		// The rest is what carry gives for an unchanged rate, without its two divisions.
		case level > refilled:
			states[i] = state{word: mark + level - refilled}
		default:
			states[i] = state{}
		}
	}
}

// readLog returns a log whose ages count back from m's base.
func (m *meter) readLog(d *snapshot.Decoder) (log *slidinglog.Log) {
	most := maxCount(m.rule.Period)
	for units, age := d.Call(most, int64(m.rule.Period)-1); units > 0; units, age = d.Call(most, age) {
		log, most = log.Add(m.base-age, units, m.expired(0)), most-units
	}
	return log
}

// resumeCalendar makes the window of column c the one that m, which has no base yet, goes
// on from, unless it has a later one. The column was saved at savedAt by the saver's clock,
// which is the Unix time at by this limiter's.
func (m *meter) resumeCalendar(c *snapshot.Column, savedAt, at, wallLead int64) {
	if m.calendar != nil && m.calendar.start >= c.Start {
		return
	}
	saver := nextCalendarWindow(m.rule, nil, savedAt, 0)
	w := &calendarWindow{zone: saver.zone, start: c.Start, end: c.End, from: min(c.Start-wallLead, at), to: c.End - wallLead}
	if w.wallLead = c.Start - at; isLongOver(c.End, savedAt) {
		w.left = saver.dates()
	}
	m.calendar = w
}

// isLongOver reports whether a window's end is more than a year before a Unix time.
//
// A snapshot has no field for the window that the wall clock left. But its time is the
// limiter's if that is later, which lies in that window. So a saved window that is long
// over means that the saver's wall clock had been set back, and Save writes no counts for
// one that has simply run out.
func isLongOver(end, at int64) bool { return at-end > int64(year) }
