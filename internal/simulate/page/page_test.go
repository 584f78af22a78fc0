package page

import (
	"html"
	"io"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/simulate/replay"
)

var noon = time.Date(2025, 3, 1, 12, 0, 0, 0, time.UTC)

// report has something in every section, and s in every string.
func report(s string) *replay.Report {
	policy := replay.Policy{
		Name: s, Allowed: 1_234_000, Denied: 567, ClientsAffected: 3,
		Rules:      []replay.RuleCount{{Rule: s, Denied: 500}, {Rule: s, Denied: 67}},
		MostDenied: []replay.Client{{Key: s, Allowed: 100, Denied: 300}},
	}
	return &replay.Report{
		Requests: 1_234_567, Allowed: 1_234_000, Denied: 567, Clients: 40, Start: noon, End: noon.Add(time.Hour),
		Policies:   []replay.Policy{policy, policy},
		Suggestion: &replay.Suggestion{Rule: s, Percent: 97.5, Untouched: 39},
		Busiest:    []replay.Moment{{Time: noon.Add(time.Second), Requests: 4321, Denied: []int64{11, 22}}},
		Timeline:   replay.Timeline{StepSeconds: 1, Points: []replay.Point{{Time: noon, Requests: 9, Denied: []int64{0, 4}}}},
		Inputs:     []replay.Input{{Name: s, Format: s, Unreadable: 8, Problems: []replay.Problem{{Line: 77, Reason: s, Text: s}}}},
		Unreadable: 8,
		Notes:      []string{s},
	}
}

func render(t *testing.T, r *replay.Report) string {
	t.Helper()
	var b strings.Builder
	require.NoError(t, Write(&b, r))
	return b.String()
}

var tag = regexp.MustCompile(`<[^>]*>`)

// words returns what a reader sees of a page.
func words(page string) string {
	return html.UnescapeString(strings.Join(strings.Fields(tag.ReplaceAllString(page, " ")), " "))
}

func TestPageShowsTheReport(t *testing.T) {
	page := render(t, report("x"))
	for _, want := range []string{
		"1,234,567 requests from 40 clients, 2025-03-01 12:00:00 to 2025-03-01 13:00:00",
		"2. x 1,234,000 567 <0.1% 3 7.5%",
		"at least 97.5% of clients. It leaves 39 of 40",
		"12:00:00: 9 allowed, 0 denied", "12:00:00: 5 allowed, 4 denied",
		"x 100 300 75.0%", "12:00:01 4,321 11 22", "8 lines skipped", "77 x x",
	} {
		assert.Contains(t, words(page), want)
	}
	assert.Equal(t, 2, strings.Count(page, "<svg"))
	assert.NotRegexp(t, `<script|<link|src=|href=|url\(|@import|ZgotmplZ`, page)
}

func TestTextStaysText(t *testing.T) {
	plain := render(t, report("MARK"))
	for raw, shown := range map[string]string{
		`</code><b title="x">&amp;'`: `</code><b title="x">&amp;'`,
		"a\x00\x1b[1m\r\n\u0085":     `a\x00\x1b[1m\r\n\u0085`,
		"a\u202eb\u2066\u200b\u3164": `a\u202eb\u2066\u200b\u3164`,
		"caf\xe9 café \xe2\x80":      `caf\xe9 café \xe2\x80`,
	} {
		page := render(t, report(raw))
		assert.True(t, utf8.ValidString(page))
		assert.Equal(t, tag.FindAllString(plain, -1), tag.FindAllString(page, -1))
		assert.Equal(t, strings.ReplaceAll(words(plain), "MARK", shown), words(page))
	}
	assert.Equal(t, strings.Repeat("é", maxClip/2)+"…", clip(strings.Repeat("é", 1<<16)))
}

func TestChartsFitAnySpan(t *testing.T) {
	for name, c := range map[string]struct{ points, step, apart int64 }{
		"one event": {1, 1, 1}, "minutes": {600, 1, 1}, "a day": {288, 300, 300}, "a year": {365, day, day},
		"odd steps": {600, 7, 7}, "far apart": {2, 1, 80 * 365 * day},
	} {
		r := report("x")
		r.Timeline = replay.Timeline{StepSeconds: c.step}
		for i := range c.points {
			at := time.Unix(floor(-1000, c.step)+i*c.apart, 0)
			r.Timeline.Points = append(r.Timeline.Points, replay.Point{Time: at, Requests: 1e6, Denied: []int64{0, 1}})
		}
		var denied int64
		for _, column := range newAxis(r.Timeline).merge(r.Timeline.Points, 2) {
			denied += column.Denied[1]
		}
		assert.Equal(t, c.points, denied, name)

		chart := charts(r)[1]
		assert.GreaterOrEqual(t, len(chart.Ticks), 2, name)
		assert.LessOrEqual(t, len(chart.Ticks), maxTicks, name)
		require.NotEmpty(t, chart.Bars, name)
		var right percent
		for _, b := range chart.Bars {
			assert.True(t, b.X >= right && b.X+b.Width <= 100 && b.Width >= 85.0/maxColumns, "%s: %+v", name, b)
			assert.True(t, b.DeniedHeight >= minHeight && b.AllowedY >= 0, "%s: %+v", name, b)
			right = b.X + b.Width
		}
	}
}

func TestNoRequests(t *testing.T) {
	page := render(t, &replay.Report{Policies: make([]replay.Policy, 1)})
	assert.Contains(t, page, "0 requests from 0 clients.")
	assert.NotContains(t, page, "NaN")
}

func TestWriteError(t *testing.T) {
	r, w := io.Pipe()
	require.NoError(t, r.Close())
	require.ErrorIs(t, Write(w, report("x")), io.ErrClosedPipe)
}
