package weir

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/snapshot"
)

// Save writes every key's usage and block to w, for [Restore]. It stops no other call,
// however slow w is, and holds at least every charge that finished before it began. On
// a plan it saves the whole limiter. It writes in large pieces, so w needs no buffer.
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
// If the saved limiter had plans, or c.HasPlans is set, so has this one: no usage is cut, whatever the numbers in
// c, and only Reshape may change the shape of a rule. The plans' own numbers are not saved,
// so make them again.
//
// If c.MaxKeys is too low for the keys in use, they are evicted as from any full table.
// Under [DenyNewKeys] that is an error instead.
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
			if c.Start < minTime-int64(year) || c.End > maxTime+int64(year) || c.End <= c.Start || c.End-c.Start > int64(year) {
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
