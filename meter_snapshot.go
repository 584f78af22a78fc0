package weir

import (
	"math"
	"slices"
	"time"

	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/slidinglog"
	"github.com/weir/weir/internal/snapshot"
)

// This file turns a rule's states into a column of a snapshot, and back. A column holds
// units and ages. To read one, it is made into the states of a meter for the saved
// rule, and meter.carry converts those as it does for SetRules.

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
