package mixed

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A line is one event of a history, in words.
type line struct {
	when moment
	text string
	// guilty marks a call whose units left too early, and rules a change of rules.
	guilty, rules bool
}

// short is the most lines of a history that are shown in full.
const short = 40

// explain returns v with the history that led to it. Of a long one it gives the rules, the
// first of the calls at fault, and the events just before each.
func (h *history) explain(v *violation) string {
	const lead, mostGuilty = 4, 6
	lines := h.lines(v)
	var b strings.Builder
	fmt.Fprintf(&b, "%s: %s", v.kind, v.details)
	guilty := 0
	for i, l := range lines {
		near := slices.ContainsFunc(lines[i:min(i+lead, len(lines))], func(l line) bool { return l.guilty })
		if len(lines) > short && !l.rules && (!near || guilty >= mostGuilty) {
			continue
		}
		mark := " "
		if l.guilty {
			mark = "!"
			guilty++
		}
		fmt.Fprintf(&b, "\n%s %12v  %s", mark, l.when.at, l.text)
	}
	return b.String()
}

func (h *history) lines(v *violation) (lines []line) {
	for _, version := range h.versions {
		lines = append(lines, line{when: version.began, text: fmt.Sprintf("%s has %v", limiterName(version.limiter), version.rules), rules: true})
	}
	for _, c := range h.calls {
		if len(h.calls) > short && len(v.calls) > 0 && c.key != v.calls[0].key {
			continue
		}
		text := fmt.Sprintf("#%d %s: %v %d on %q: %s", c.began.order, limiterName(c.limiter), c.op, c.n, c.key, c.outcome())
		lines = append(lines, line{when: c.began, text: text, guilty: slices.Contains(v.calls, c)})
		switch {
		case c.gaveUp:
			lines = append(lines, line{when: c.ended, text: fmt.Sprintf("#%d gives up", c.began.order)})
		case c.isRefunded():
			text := fmt.Sprintf("#%d is refunded %d on %q, by a Level of %d in rule %q", c.began.order, c.undone.units, c.key, c.decision.Level, c.decision.Rule)
			lines = append(lines, line{when: c.undone.began, text: text})
		case c.undone != nil:
			lines = append(lines, line{when: c.undone.began, text: fmt.Sprintf("#%d is cancelled", c.began.order)})
		}
	}
	slices.SortStableFunc(lines, func(a, b line) int { return cmp.Compare(a.when.order, b.when.order) })
	return lines
}

func (c *call) outcome() string {
	switch {
	case c.passed:
		return "leaves at " + timeBetween(c.earliest, c.latest)
	case c.gaveUp:
		return "waits"
	}
	return "refused at " + c.ended.at.String()
}

func timeBetween(earliest, latest time.Duration) string {
	if earliest == latest {
		return earliest.String()
	}
	return fmt.Sprintf("%v to %v", earliest, latest)
}

func limiterName(number int) string {
	switch number {
	case quota:
		return "quota"
	case root:
		return "root"
	}
	return fmt.Sprintf("plan %d", number)
}
