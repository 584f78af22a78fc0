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
		common := arith.GCD(g.num, g.unit)
		l.fresh = append(l.fresh, snapshot.Rate{Limit: g.num / common, Period: g.den * (g.unit / common), Burst: g.depth / g.unit, Scale: g.unit})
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
			usage = snapshot.AppendCount(usage, m.window.count(s.word), false)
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
			if usage = snapshot.AppendCount(usage, w.count(word), word&debtBit != 0); w.sliding {
				prev *= word & hasPrevBit
				usage = snapshot.AppendCount(usage, w.count(prev), prev&debtBit != 0)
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
	bucket   *gcra
	scale    int64 // parts of a unit in which the snapshot counts
	maxLevel int64 // in ticks: the most that any plan at this rate can reach
}

// newSavedRate reports false if r is not that of a valid bucket.
func newSavedRate(r snapshot.Rate) (savedRate, bool) {
	rule := TokenBucket(r.Limit, time.Duration(r.Period), r.Burst)
	if rule.validate() != nil || r.Scale < 1 {
		return savedRate{}, false
	}
	g := newGCRA(rule, 0)
	return savedRate{&g, r.Scale, min(g.gained(2*int64(maxPeriod)), 2*maxDepth) + maxBacklog}, true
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
	from, d := newMeter(r, history{}, s.Planned), snapshot.NewDecoder(c.Usage)
	if from.rebase(r, s.At); m.calendar != nil {
		from.calendar = &calendarWindow{start: c.Start, end: c.End}
	}
	if m.kind == kindBucket {
		m.restoreLevels(states, &from, d, rates, now)
		return d.Done()
	}
	most := 2 * r.Limit
	if s.Planned {
		most = 2 * min(maxPerNano*int64(r.Period), maxWindowLimit)
	}
	if m.kind == kindLog {
		for i := range states {
			states[i] = m.carry(&from, state{log: from.readLog(d, most)}, now, !s.Planned)
		}
		return d.Done()
	}
	// Many keys have the same counts, so remember what carry gave for recent ones. The
	// zero entry is true as it stands.
	var recent [128]struct {
		word, prev int64
		carried    state
	}
	w := &from.window
	for i := range states {
		word, prev := w.readWord(d, firstWindow, most), int64(0)
		if w.sliding {
			if prev = w.readWord(d, firstWindow-1, most); w.count(prev) > 0 {
				word |= hasPrevBit
			}
		}
		known := &recent[uint64(w.count(word)+11*w.count(prev))%uint64(len(recent))]
		if known.word != word || known.prev != prev {
			known.word, known.prev, known.carried = word, prev, m.carry(&from, state{word: word, prev: prev}, now, !s.Planned)
		}
		states[i] = known.carried
	}
	return d.Done()
}

// restoreLevels is restoreColumn for a bucket.
func (m *meter) restoreLevels(states []state, from *meter, d *snapshot.Decoder, rates []savedRate, now int64) {
	if !d.Require(len(rates) > 0) {
		return
	}
	mark, refilled := m.bucket.ticks(now-m.base), from.bucket.ticksOrEnd(now-from.base)-firstTick
	unchanged := !from.planned && from.bucket.sameRate(&m.bucket)
	for i := range states {
		level, index := d.Level(len(rates))
		rate := &rates[index]
		if rate.scale != rate.bucket.unit {
			level = arith.MulDivUp(level, rate.bucket.unit, rate.scale)
		}
		switch {
		case !d.Require(level <= rate.maxLevel):
		case !unchanged || !rate.bucket.sameRate(&m.bucket):
			states[i] = m.carry(from, state{word: firstTick + level, rate: rate.bucket}, now, !from.planned)
		// The rest is what carry gives for an unchanged rate, without its two divisions.
		case level > refilled:
			states[i] = state{word: mark + min(level-refilled, 2*m.bucket.depth)}
		default:
			states[i] = state{}
		}
	}
}

// readLog returns a log of at most most units, whose ages count back from m's base.
func (m *meter) readLog(d *snapshot.Decoder, most int64) (log *slidinglog.Log) {
	for units, age := d.Call(most, int64(m.rule.Period)-1); units > 0; units, age = d.Call(most, age) {
		log, most = log.Add(m.base-age, units, m.expired(0)), most-units
	}
	return log
}

// readWord returns the word for a count of at most most, in the window with that number.
func (w *window) readWord(d *snapshot.Decoder, number, most int64) int64 {
	count, debt := d.Count(most)
	if debt {
		return w.pack(number, count) | debtBit
	}
	return w.pack(number, count)
}
