package main

import (
	"bytes"
	"fmt"
)

var rows = []struct{ name, rule string }{
	{"Token bucket", "100/min"},
	{"Leaky bucket", "100/min leaky"},
	{"Fixed window", "100/min fixed"},
	{"Sliding window", "100/min sliding"},
	{"Sliding log", "100/min log"},
}

// A column shows the seconds [from, to) of a pattern, step of them to a bar.
type column struct {
	pattern, about string
	from, to, step int
}

var columns = []column{
	{"steady", "150 a minute, for 4 minutes", 0, 240, 4},
	{"bursts", "80 calls every 35 s, for 4 minutes", 0, 240, 5},
	{"edge", "200 calls in the 12 s round a minute's end", 48, 72, 1},
}

// The layout, in pixels.
const (
	left, top             = 136, 116
	plotWidth, plotHeight = 240, 48
	cellWidth, cellHeight = 268, 96
)

const head = `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img">
<title>Calls allowed and denied by five algorithms, on three patterns of traffic</title>
<style>
text{font:12px system-ui,sans-serif;fill:#1f2328}.head{font-size:14px;font-weight:600}.note{fill:#59636e;font-size:11px}
.back{fill:#fff}.allowed{fill:#0969da}.denied{fill:#f5b07a}.edge{stroke:#59636e;stroke-dasharray:3 2}.base{stroke:#d8dee4}
@media (prefers-color-scheme:dark){
text{fill:#f0f6fc}.note{fill:#9ea7b3}.back{fill:#0d1117}.allowed{fill:#58a6ff}.denied{fill:#9a5a1e}.edge{stroke:#9ea7b3}.base{stroke:#30363d}
}
</style>
<rect class="back" width="%[1]d" height="%[2]d"/>
<text class="head" x="20" y="30">One client's calls over time, under a limit of 100 a minute</text>
<rect class="allowed" x="20" y="42" width="12" height="12"/><text x="38" y="52">allowed</text>
<rect class="denied" x="106" y="42" width="12" height="12"/><text x="124" y="52">denied</text>
<path class="edge" d="M194 41v14"/><text x="202" y="52">a minute's end</text>
`

func draw() ([]byte, error) {
	var b bytes.Buffer
	fmt.Fprintf(&b, head, left+len(columns)*cellWidth, top+len(rows)*cellHeight)
	for i, c := range columns {
		writeText(&b, "head", left+i*cellWidth, top-30, c.pattern)
		writeText(&b, "note", left+i*cellWidth, top-14, c.about)
	}
	for j, row := range rows {
		y := top + j*cellHeight
		writeText(&b, "name", 20, y+24, row.name)
		writeText(&b, "note", 20, y+40, row.rule)
		for i, c := range columns {
			o, err := measure(c.pattern, row.rule)
			if err != nil {
				return nil, err
			}
			fmt.Fprintf(&b, "<g id=\"%s-%d\" transform=\"translate(%d %d)\">\n", c.pattern, j+1, left+i*cellWidth, y)
			c.plot(&b, o)
			b.WriteString("</g>\n")
		}
	}
	b.WriteString("</svg>\n")
	return b.Bytes(), nil
}

func (c column) plot(b *bytes.Buffer, o *outcome) {
	bars := make([]tally, (c.to-c.from)/c.step)
	tallest := 0
	for i, second := range o.seconds[c.from:c.to] {
		bar := &bars[i/c.step]
		bar.allowed += second.allowed
		bar.denied += second.denied
		tallest = max(tallest, bar.allowed+bar.denied)
	}
	width := plotWidth / len(bars)
	var allowed, denied bytes.Buffer
	add := func(path *bytes.Buffer, x, bottom, height int) {
		if height > 0 {
			fmt.Fprintf(path, "M%d %dv-%dh%dv%dz", x, bottom, height, width-1, height)
		}
	}
	for i, bar := range bars {
		lower := bar.allowed * plotHeight / tallest
		add(&allowed, i*width, plotHeight, lower)
		add(&denied, i*width, plotHeight-lower, (bar.allowed+bar.denied)*plotHeight/tallest-lower)
	}
	fmt.Fprintf(b, "<path class=\"base\" d=\"M0 %d.5h%d\"/>\n", plotHeight, plotWidth)
	fmt.Fprintf(b, "<path class=\"allowed\" d=\"%s\"/>\n<path class=\"denied\" d=\"%s\"/>\n", &allowed, &denied)
	for second := 60; second < c.to; second += 60 {
		fmt.Fprintf(b, "<path class=\"edge\" d=\"M%d.5 -5v%d\"/>\n", (second-c.from)/c.step*width-1, plotHeight+8)
	}
	writeText(b, "total", 0, plotHeight+17, fmt.Sprintf("%d allowed, %d denied", o.allowed, o.denied))
	writeText(b, "note", 0, plotHeight+31, fmt.Sprintf("Most in any 60 s: %d", o.most))
}

// writeText takes text that holds no markup.
func writeText(b *bytes.Buffer, class string, x, y int, text string) {
	fmt.Fprintf(b, "<text class=%q x=\"%d\" y=\"%d\">%s</text>\n", class, x, y, text)
}
