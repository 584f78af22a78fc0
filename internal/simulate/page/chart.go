package page

import (
	"fmt"
	"time"

	"github.com/weir/weir/internal/show"
	"github.com/weir/weir/internal/simulate/replay"
)

const (
	minColumns = 12 // so that a lone bar does not fill the chart
	maxColumns = 200
	maxTicks   = 6
	// minHeight keeps a few requests visible beside a great many, in percent.
	minHeight = 2
)

// A chart is one policy's requests over time. Positions are percentages of the
// plot, from its top left, so that it fits any width without scaling its text.
type chart struct {
	Per           string // the time that one bar covers
	Bars          []bar
	Levels, Ticks []label
}

// A bar has the denied requests on top of the allowed.
type bar struct {
	X, Width, AllowedY, AllowedHeight, DeniedY, DeniedHeight percent
	Title                                                    string
}

type label struct {
	At   percent
	Text string
}

type percent float64

func (p percent) String() string { return fmt.Sprintf("%.2f%%", float64(p)) }

// charts returns a chart for each policy, all on the same axes.
func charts(r *replay.Report) []chart {
	if len(r.Timeline.Points) == 0 {
		return nil
	}
	axis := newAxis(r.Timeline)
	columns := axis.merge(r.Timeline.Points, len(r.Policies))
	var most int64
	for _, c := range columns {
		most = max(most, c.Requests)
	}
	top, levels := levelsUpTo(most)
	height := func(n int64) percent {
		if n == 0 {
			return 0
		}
		return max(minHeight, 100*percent(n)/percent(top))
	}

	all := make([]chart, len(r.Policies))
	for i := range all {
		all[i] = chart{Per: span(axis.step), Levels: levels, Ticks: axis.ticks()}
		for _, c := range columns {
			allowed, denied := c.Requests-c.Denied[i], c.Denied[i]
			all[i].Bars = append(all[i].Bars, bar{
				X: axis.at(c.Time.Unix()), Width: 85 / percent(axis.columns),
				AllowedY: 100 - height(allowed), AllowedHeight: height(allowed),
				DeniedY: 100 - height(allowed) - height(denied), DeniedHeight: height(denied),
				Title: fmt.Sprintf("%s: %s allowed, %s denied", when(c.Time), show.Number(allowed), show.Number(denied)),
			})
		}
	}
	return all
}

// levelsUpTo returns round counts from 0 to top, which is at least most.
func levelsUpTo(most int64) (top int64, levels []label) {
	step := int64(1)
	for i := 0; (most-1)/step >= 5; i++ {
		if i%3 == 1 {
			step = step / 2 * 5
		} else {
			step *= 2
		}
	}
	top = ((most-1)/step + 1) * step
	top = max(top, 1)
	for n := int64(0); n <= top; n += step {
		levels = append(levels, label{100 - 100*percent(n)/percent(top), show.Number(n)})
	}
	return top, levels
}

// An axis is a row of columns, each of step seconds, from a Unix time.
type axis struct{ start, step, columns int64 }

func newAxis(t replay.Timeline) axis {
	first, last := t.Points[0].Time.Unix(), t.Points[len(t.Points)-1].Time.Unix()
	step := roundStep((last-first)/(maxColumns-1)+1, max(t.StepSeconds, 1))
	start := floor(first, step)
	used := (last-start)/step + 1
	columns := max(used, minColumns)
	return axis{start - (columns-used)/2*step, step, columns}
}

func (a axis) at(unix int64) percent {
	return 100 * percent(unix-a.start) / percent(a.step*a.columns)
}

// merge sums the points that share a column.
func (a axis) merge(points []replay.Point, policies int) (columns []replay.Point) {
	for _, p := range points {
		start := floor(p.Time.Unix(), a.step)
		if len(columns) == 0 || columns[len(columns)-1].Time.Unix() != start {
			columns = append(columns, replay.Point{Time: time.Unix(start, 0), Denied: make([]int64, policies)})
		}
		c := &columns[len(columns)-1]
		c.Requests += p.Requests
		for i := range min(policies, len(p.Denied)) {
			c.Denied[i] += p.Denied[i]
		}
	}
	return columns
}

func (a axis) ticks() (ticks []label) {
	length := a.step * a.columns
	every := roundStep(length/maxTicks+1, 1)
	layout := time.TimeOnly
	switch {
	case every >= day:
		layout = time.DateOnly
	case length > day:
		layout = "Jan 2 15:04"
	case every >= minute:
		layout = "15:04"
	}
	for t := floor(a.start+every-1, every); t < a.start+length; t += every {
		ticks = append(ticks, label{a.at(t), time.Unix(t, 0).UTC().Format(layout)})
	}
	return ticks
}

// roundStep returns a multiple of unit that is no less than least, and is a
// round span of time if one is near.
func roundStep(least, unit int64) int64 {
	step := ((least-1)/unit + 1) * unit
	for _, round := range []int64{
		1, 2, 5, 10, 15, 30, minute, 2 * minute, 5 * minute, 10 * minute, 15 * minute, 30 * minute,
		hour, 2 * hour, 3 * hour, 6 * hour, 12 * hour, day,
	} {
		if round >= step && round <= 3*step && round%unit == 0 {
			return round
		}
	}
	if days := ((step-1)/day + 1) * day; step > day && days%unit == 0 {
		return days
	}
	return step
}

// floor rounds t down to a multiple of step, before 1970 too.
func floor(t, step int64) int64 { return t - (t%step+step)%step }
