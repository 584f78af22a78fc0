package main

import (
	"fmt"
	"maps"
	"math"
	"slices"
)

// A bound is the side of a target that a measurement must be on.
type bound string

const (
	atLeast bound = "≥"
	atMost  bound = "≤"
)

// A target is a figure that weir must reach, and a better one that it aims at.
type target struct {
	name     string
	measured float64 // NaN if it was not
	bound    bound
	must     float64
	aim      float64 // NaN if there is none
	unit     string
}

// targets returns a table of weir's standing against each target.
func (r *results) targets() string {
	lead := func(workload string, cores int) float64 {
		_, times := r.find(workload, perCall, cores).lead(weir)
		return times
	}
	speed := func(workload, limiter string, cores int) []float64 {
		return r.find(workload, perCall, cores).samples[limiter]
	}
	own := func(workload, unit string) float64 { return median(r.find(workload, unit, anyCores).samples[weir]) }

	leadOverLibraries := func(workload string) float64 {
		c := r.find(workload, perCall, 1)
		c.samples = maps.Clone(c.samples)
		delete(c.samples, byHand)
		_, times := c.lead(weir)
		return times
	}

	list := []target{
		{"one core: one-key against libraries", leadOverLibraries("one-key"), atLeast, 3.3, 4, "x"},
		{"one core: 1k-allowed against libraries", leadOverLibraries("1k-allowed"), atLeast, 3.3, 4, "x"},
		{"one core: 1k-denied against libraries", leadOverLibraries("1k-denied"), atLeast, 3.3, 4, "x"},
		{"one core: 1M against libraries", leadOverLibraries("1M"), atLeast, 2, 3, "x"},
		{"one core: new-keys", lead("new-keys", 1), atLeast, 2, 3, "x"},
	}
	for _, c := range r.speeds(1) {
		list = append(list,
			target{"one core: " + c.workload + " against " + byHand, ratio(c.samples[byHand], c.samples[weir]), atLeast, 2.1, 3, "x"},
			target{"the same on the portable path", ratio(c.samples[byHand], c.samples[portable]), atLeast, 1.1, 1.4, "x"})
	}
	if all := slices.Max(append(r.coreCounts(), 1)); all > 1 {
		for _, c := range r.speeds(all) {
			list = append(list, target{coresText(all) + ": " + c.workload, lead(c.workload, all), atLeast, 1.5, 3, "x"})
		}
	}
	none := math.NaN()
	list = append(list, []target{
		{"denied calls, two cores against one", ratio(speed("1k-denied", weir, 1), speed("1k-denied", weir, 2)), atLeast, 1.8, 2, "x"},
		{"1k-allowed against the floor", ratio(speed("1k-allowed", weir, 1), speed("1k-allowed", floor, 1)), atMost, 1.3, 1.1, "x"},
		{"worst heap per key, 100,000 to 10M keys", own("heap-curve", "worst-B/key"), atMost, 30, 24, " B"},
		{"p99.9 while growing to 1M keys", own("growing", "p99.9-ns") / 1e3, atMost, 25, 5, " µs"},
		{"p99.9 while sweeping", own("sweeping", "p99.9-ns") / 1e3, atMost, 25, 5, " µs"},
		{"time per call, 10M keys against 1M", ratio(speed("10M", weir, 1), speed("10M", atMillion, 1)), atMost, 1.5, 1.2, "x"},
		{"middleware against the fastest peer's", lead(middleware, 1), atLeast, 3, none, "x"},
		{"a denied request against an allowed one", ratio(speed(middleware, denied, 1), speed(middleware, weir, 1)), atMost, 1.3, 1, "x"},
		{"allocations of the middleware", own(middleware, "allocs/request"), atMost, 3, none, ""},
		{"heap of an idle limiter", own("idle", "B/limiter") / 1e3, atMost, 256, none, " KB"},
		{"time of New", own("idle", "ns/New") / 1e3, atMost, 200, none, " µs"},
		{"allocations of a sweep that finds nothing", own("idle", "allocs/sweep"), atMost, 0, none, ""},
	}...)
	list = append(list, r.remoteTargets()...)

	text := "### Targets\n\n" + row("Measure", "Target", "Aim", "Measured", "Verdict") + "|---|--:|--:|--:|---|\n"
	for _, t := range list {
		text += row(t.name, string(t.bound)+" "+t.format("%g", t.must), t.format("%g", t.aim), t.format("%.2f", t.measured), t.verdict())
	}
	return text
}

func (t target) format(verb string, x float64) string {
	if math.IsNaN(x) {
		return "–"
	}
	return fmt.Sprintf(verb, x) + t.unit
}

func (t target) verdict() string {
	switch {
	case math.IsNaN(t.measured):
		return "not measured"
	case t.reaches(t.aim):
		return "met, aim too"
	case t.reaches(t.must):
		return "met"
	}
	return "NOT MET"
}

func (t target) reaches(x float64) bool {
	if t.bound == atLeast {
		return t.measured >= x
	}
	return t.measured <= x
}
