package replay

import (
	"math"
	"slices"
	"time"
)

const maxBusiest = 5

// A history counts requests by the second, and keeps the busiest seconds and a
// timeline whose step grows to keep it within MaxPoints.
type history struct {
	second   Moment // the one being counted
	end      int64  // when it ends
	busiest  []Moment
	timeline Timeline
}

func newHistory(policies int) history {
	return history{second: Moment{Denied: make([]int64, policies)}, end: math.MinInt64, timeline: Timeline{StepSeconds: 1}}
}

// count notes a request, and returns the denials of its second, to add to.
func (h *history) count(at int64) []int64 {
	if at >= h.end {
		h.closeSecond()
		start := floorTo(at, int64(time.Second))
		h.second.Time, h.end = utc(start), start+int64(time.Second)
	}
	h.second.Requests++
	return h.second.Denied
}

func (h *history) closeSecond() {
	s := h.second
	if s.Requests == 0 {
		return
	}
	at := len(h.busiest)
	for at > 0 && h.busiest[at-1].Requests < s.Requests {
		at--
	}
	if at < maxBusiest {
		h.busiest = insertTop(h.busiest, at, Moment{s.Time, s.Requests, slices.Clone(s.Denied)}, maxBusiest)
	}
	for h.timeline.add(Point(s)); len(h.timeline.Points) > MaxPoints; {
		finer := h.timeline
		h.timeline = Timeline{StepSeconds: nextStep(finer.StepSeconds)}
		for _, p := range finer.Points {
			h.timeline.add(p)
		}
	}
	h.second.Requests = 0
	clear(h.second.Denied)
}

// add counts p, which is no earlier than the last point, in its step.
func (t *Timeline) add(p Point) {
	start := floorTo(p.Time.Unix(), t.StepSeconds)
	if n := len(t.Points); n == 0 || t.Points[n-1].Time.Unix() != start {
		t.Points = append(t.Points, Point{time.Unix(start, 0).UTC(), p.Requests, slices.Clone(p.Denied)})
		return
	}
	last := &t.Points[len(t.Points)-1]
	last.Requests += p.Requests
	for i, denied := range p.Denied {
		last.Denied[i] += denied
	}
}

// nextStep returns a round number of seconds that is a multiple of step.
func nextStep(step int64) int64 {
	for _, s := range [...]int64{5, 10, 30, 60, 300, 600, 1800, 3600, 3 * 3600} {
		if s > step {
			return s
		}
	}
	return 2 * step
}

// floorTo rounds v down to a multiple of step.
func floorTo(v, step int64) int64 { return v - (v%step+step)%step }
