package main

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

// The chart paints its own background, so it stays legible on a page whose
// theme is not the system's.
const chartStyle = `<style>
text{font:12px system-ui,sans-serif;fill:#1f2328}.head{font-size:15px;font-weight:600}.note{fill:#59636e}
.back{fill:#fff}.weir{fill:#0969da}.portable{fill:#80b8f0}.peer{fill:#8c959f}
@media (prefers-color-scheme:dark){
text{fill:#f0f6fc}.note{fill:#9ea7b3}.back{fill:#0d1117}.weir{fill:#58a6ff}.portable{fill:#2a5f9e}.peer{fill:#6e7681}
}
</style>
`

// The chart's measures, in pixels.
const (
	chartWidth  = 900
	margin      = 20
	labelWidth  = 95
	panelWidth  = 390
	longestBar  = 270
	barHeight   = 14
	groupHeight = 3*barHeight + 12
	chartTop    = 108
)

// chart draws the speed of weir, as a multiple of the fastest peer's, for each
// workload on the fewest cores and on the most.
func (r *results) chart() string {
	panels := r.coreCounts()
	if len(panels) > 2 {
		panels = []int{panels[0], panels[len(panels)-1]}
	}
	var workloads []string
	longest := 1.0
	for _, cores := range panels {
		for _, c := range r.speeds(cores) {
			if !slices.Contains(workloads, c.workload) {
				workloads = append(workloads, c.workload)
			}
			for _, b := range c.bars() {
				longest = max(longest, b.times)
			}
		}
	}

	var svg strings.Builder
	text := func(class string, x, y int, s string) {
		fmt.Fprintf(&svg, "<text class=%q x=\"%d\" y=\"%d\">%s</text>\n", class, x, y, html.EscapeString(s))
	}
	rect := func(class string, x, y, width, height int) {
		fmt.Fprintf(&svg, "<rect class=%q x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" rx=\"2\"/>\n", class, x, y, width, height)
	}
	const title = "Calls per second, as a multiple of the fastest peer's (longer is better)"
	height := chartTop + len(workloads)*groupHeight + 30
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img">`, chartWidth, height)
	fmt.Fprintf(&svg, "\n<title>%s</title>\n%s", title, chartStyle)
	rect("back", 0, 0, chartWidth, height)
	text("head", margin, 30, title)
	for i, key := range []bar{{class: "weir", label: "weir"}, {class: "portable", label: "weir without the TSC"}, {class: "peer", label: "fastest peer"}} {
		rect(key.class, margin+i*170, 46, 12, 12)
		text("", margin+i*170+18, 56, key.label)
	}
	for i, workload := range workloads {
		text("", margin, chartTop+i*groupHeight+2*barHeight-4, workload)
	}
	for p, cores := range panels {
		x := margin + labelWidth + p*panelWidth
		text("head", x, chartTop-14, coresText(cores))
		for i, workload := range workloads {
			for j, b := range r.find(workload, perCall, cores).bars() {
				y, width := chartTop+i*groupHeight+j*barHeight, int(b.times/longest*longestBar)
				rect(b.class, x, y, width, barHeight-2)
				text("", x+width+6, y+barHeight-4, b.label)
			}
		}
	}
	text("note", margin, height-14, "Multiples are medians of per-round ratios; times are medians. "+r.machine)
	return svg.String() + "</svg>\n"
}

type bar struct {
	class, label string
	times        float64
}

// bars returns none unless the contest has both weir and a peer.
func (c contest) bars() (bars []bar) {
	peer, _ := c.lead(weir)
	if peer == "" {
		return nil
	}
	for _, b := range []struct{ class, limiter string }{{"weir", weir}, {"portable", portable}} {
		if s := c.samples[b.limiter]; s != nil {
			times := ratio(c.samples[peer], s)
			bars = append(bars, bar{b.class, fmt.Sprintf("%.1f× · %.0f ns", times, median(s)), times})
		}
	}
	return append(bars, bar{"peer", fmt.Sprintf("%s · %.0f ns", peer, median(c.samples[peer])), 1})
}
