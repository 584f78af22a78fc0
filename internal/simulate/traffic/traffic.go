// Package traffic generates one client's calls, so that rules can be compared
// with no log at hand. The same pattern and rule always give the same calls.
package traffic

import (
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/simulate/replay"
)

const (
	// maxCalls is the most calls that make up one limit. A larger limit gets
	// dearer calls, not more, so no pattern exceeds six times this many.
	maxCalls = 100_000
	// ticks is the number of steps into which a pattern divides a period.
	ticks = 60
	// origin is 2024-01-01 UTC. Traffic starts with the window that holds it.
	origin = 1_704_067_200e9
)

// A run spreads a share of the limit evenly over the ticks [from, to).
type run struct{ from, to, percent int64 }

// Patterns returns the names that New accepts.
func Patterns() []string { return []string{"steady", "bursts", "edge"} }

// runs returns a pattern's runs in time order, or nil if there is no such pattern.
func runs(pattern string) []run {
	switch pattern {
	case "steady":
		return []run{{0, 4 * ticks, 4 * 150}}
	case "bursts":
		var all []run
		for from := int64(10); from < 4*ticks; from += 35 {
			all = append(all, run{from, from + 5, 80})
		}
		return all
	case "edge":
		return []run{{ticks - 6, ticks, 100}, {ticks, ticks + 6, 100}}
	}
	return nil
}

// A Source yields a pattern's calls.
type Source struct {
	scale
	start int64
	runs  []run // those not yet finished
	sent  int64 // calls made of runs[0]
	key   string
	zone  *time.Location // nil unless the rule is a calendar rule
}

// New returns a pattern, scaled to rule and aligned to its windows:
//
//   - steady is one and a half times the limit, evenly, for four periods;
//   - bursts is seven bursts of 80% of the limit, 7/12 of a period apart;
//   - edge is the limit in a window's last tenth, and again in the next one's first.
func New(pattern string, rule weir.Rule) (*Source, error) {
	all := runs(pattern)
	if all == nil {
		return nil, fmt.Errorf("no traffic pattern is called %.40q; use one of %s", pattern, strings.Join(Patterns(), ", "))
	}
	if err := (weir.Config{Rules: []weir.Rule{rule}}).Validate(); err != nil {
		return nil, err
	}
	if rule.Limit == 0 || rule.Limit == weir.Unlimited {
		return nil, fmt.Errorf("traffic is scaled to the first rule, and %q has no rate; put one such as 100/min first, and give this one to --compare", rule)
	}
	s := scaleTo(rule)
	source := &Source{scale: s, start: origin - origin%s.period, runs: all, key: "client"}
	if rule.Algorithm == weir.AlgorithmCalendar {
		zone, err := calendar.Load(rule.Zone)
		if err != nil {
			return nil, err
		}
		source.zone = zone
	}
	return source, nil
}

// timeAt returns the Unix time of an offset into the pattern. Under a calendar
// rule, each period is stretched to the real length of its day, week or month.
func (s *Source) timeAt(offset int64) int64 {
	if s.zone == nil {
		return s.start + offset
	}
	start, end := calendar.Window(time.Duration(s.period), s.zone, origin)
	for ; offset >= s.period; offset -= s.period {
		start, end = calendar.Window(time.Duration(s.period), s.zone, end)
	}
	return start + arith.Scale(end-start, offset, 0, s.period)
}

// Next returns the next call in time order, or io.EOF after the last.
func (s *Source) Next() (replay.Event, error) {
	if len(s.runs) == 0 {
		return replay.Event{}, io.EOF
	}
	r := s.runs[0]
	calls := ceilDiv(s.calls*r.percent, 100)
	offset := arith.Scale(s.period, r.from*calls+(r.to-r.from)*s.sent, 0, ticks*calls)
	if s.sent++; s.sent == calls {
		s.runs, s.sent = s.runs[1:], 0
	}
	return replay.Event{UnixNano: s.timeAt(offset), Key: s.key, Cost: s.cost}, nil
}

// A scale says that so many calls of one cost use up a rule's limit for a period.
type scale struct{ calls, cost, period int64 }

func scaleTo(rule weir.Rule) scale {
	// A bucket deeper than its limit is scaled to the periods that refill it,
	// or no pattern would empty it.
	periods := ceilDiv(rule.Capacity(), rule.Limit)
	limit, period := periods*rule.Limit, periods*int64(rule.Period)
	cost := ceilDiv(limit, maxCalls)
	if cost > rule.Capacity() {
		// No such call would fit this shallow bucket. It has no windows, so
		// keep the rate and shorten the period.
		cost = rule.Capacity()
		return scale{maxCalls, cost, arith.Scale(period, maxCalls*cost, 0, limit)}
	}
	return scale{limit / cost, cost, period}
}

func ceilDiv(a, b int64) int64 { return (a-1)/b + 1 }
