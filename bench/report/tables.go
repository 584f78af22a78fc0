package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
)

// medians returns a table of speed for each number of cores, then the middleware,
// the other measures that peers share, and those that are weir's alone.
func (r *results) medians() (text string) {
	for _, cores := range r.coreCounts() {
		text += r.table("Nanoseconds per call, "+coresText(cores), r.speeds(cores))
	}
	var requests, shared, own []contest
	for _, c := range r.contests {
		switch {
		case c.workload == middleware:
			requests = append(requests, c)
		case c.unit == perCall, c.isRemote():
		case len(c.samples) > 1:
			shared = append(shared, c)
		default:
			own = append(own, c)
		}
	}
	text += r.table("HTTP middleware: nanoseconds and allocations per request, one core", requests)
	return text + r.table("Latency and memory at a million keys", shared) + r.table("Other measures", own)
}

func (r *results) table(title string, contests []contest) string {
	if len(contests) == 0 {
		return ""
	}
	limiters := slices.DeleteFunc(slices.Clone(r.limiters), func(name string) bool {
		return name == floor || name == atMillion ||
			!slices.ContainsFunc(contests, func(c contest) bool { return c.samples[name] != nil })
	})
	header := append([]string{"Workload"}, limiters...)
	compare := slices.Contains(limiters, weir) && slices.ContainsFunc(limiters, isPeer)
	if compare {
		header = append(header, "Best peer ÷ weir")
	}
	text := "### " + title + "\n\n" + row(header...) + "|---|" + strings.Repeat("--:|", len(header)-1) + "\n"
	notes := ""
	for _, c := range contests {
		cells := []string{c.name()}
		for _, name := range limiters {
			cells = append(cells, number(median(c.samples[name])))
		}
		if _, times := c.lead(weir); compare {
			cells = append(cells, fmt.Sprintf("%.2f", times))
		}
		text += row(cells...)
		for _, name := range []string{floor, atMillion} {
			if s := c.samples[name]; s != nil {
				notes += fmt.Sprintf("\nIn turns with %s, `%s` took %s ns.\n", c.workload, name, number(median(s)))
			}
		}
	}
	return text + notes + "\n"
}

// losses lists every contest in which a peer beats weir, with or without the TSC.
func (r *results) losses() string {
	list := ""
	for _, c := range r.contests {
		for _, name := range []string{weir, portable} {
			if peer, times := c.lead(name); times < 1 {
				list += fmt.Sprintf("- %s, %s: %s beats %s by %.2fx (%s against %s)\n", c.name(), coresText(c.cores),
					peer, name, 1/times, number(median(c.samples[peer])), number(median(c.samples[name])))
			}
		}
	}
	return "### Where a peer wins\n\n" + cmp.Or(list, "Nowhere in this run.\n") + "\n"
}

func (c contest) name() string {
	if c.unit == perCall {
		return c.workload
	}
	return c.workload + " (" + c.unit + ")"
}

func row(cells ...string) string { return "| " + strings.Join(cells, " | ") + " |\n" }

func number(x float64) string {
	switch {
	case math.IsNaN(x):
		return "–"
	case x < 100:
		return fmt.Sprintf("%.1f", x)
	}
	return fmt.Sprintf("%.0f", x)
}

func coresText(n int) string {
	if n == 1 {
		return "one core"
	}
	return fmt.Sprintf("%d cores", n)
}
