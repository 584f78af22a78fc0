// Command report reads the output of the benchmarks on standard input. For each
// workload it prints every limiter's median, and how many times better that is
// than the best peer's.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/perf/benchfmt"
)

func main() {
	if err := report(os.Stdout, os.Stdin); err != nil {
		fmt.Fprintln(os.Stderr, "report:", err)
		os.Exit(1)
	}
}

// A contest is one workload on one number of cores. Lower values are better.
type contest struct {
	title   string
	samples map[string][]float64 // by limiter
}

// The testing package appends -GOMAXPROCS to a name unless that is 1.
var namePattern = regexp.MustCompile(`^(.+)/workload=(.+)/limiter=(.+?)(?:-(\d+))?$`)

func report(w io.Writer, r io.Reader) error {
	contests, err := read(r)
	if err != nil {
		return err
	}
	if len(contests) == 0 {
		return errors.New("no results; check that WORKLOAD and LIMITER match a benchmark")
	}
	for _, c := range contests {
		if _, err := fmt.Fprintf(w, "%s\n\n", c); err != nil {
			return err
		}
	}
	return nil
}

// read groups results into contests, in order of appearance. It takes the first
// measurement of each line.
func read(r io.Reader) ([]contest, error) {
	var contests []contest
	results := benchfmt.NewReader(r, "input")
	for results.Scan() {
		switch result := results.Result().(type) {
		case *benchfmt.SyntaxError:
			return nil, result
		case *benchfmt.Result:
			name := namePattern.FindStringSubmatch(result.Name.String())
			if name == nil {
				return nil, fmt.Errorf("benchmark %q is not named NAME/workload=W/limiter=L", result.Name)
			}
			value, unit := result.Values[0].Value, result.Values[0].Unit
			if v := result.Values[0]; v.OrigUnit != "" {
				value, unit = v.OrigValue, v.OrigUnit
			}
			title := fmt.Sprintf("%s, %s, cores=%s (%s)", name[1], name[2], cmp.Or(name[4], "1"), unit)
			i := slices.IndexFunc(contests, func(c contest) bool { return c.title == title })
			if i < 0 {
				i, contests = len(contests), append(contests, contest{title, map[string][]float64{}})
			}
			contests[i].samples[name[3]] = append(contests[i].samples[name[3]], value)
		}
	}
	return contests, results.Err()
}

// String lists the limiters, best first.
func (c contest) String() string {
	limiters := slices.Sorted(maps.Keys(c.samples))
	slices.SortStableFunc(limiters, func(a, b string) int {
		return cmp.Compare(median(c.samples[a]), median(c.samples[b]))
	})
	bestPeer := slices.IndexFunc(limiters, func(name string) bool { return !isWeir(name) })

	lines := []string{c.title}
	for _, name := range limiters {
		s := c.samples[name]
		line := fmt.Sprintf("  %-12s %7.1f  (%.1f to %.1f, n=%d)", name, median(s), slices.Min(s), slices.Max(s), len(s))
		if isWeir(name) && bestPeer >= 0 {
			peer := limiters[bestPeer]
			line += fmt.Sprintf("  %.2fx %s", median(c.samples[peer])/median(s), peer)
		}
		lines = append(lines, line)
	}
	return strings.Join(lines, "\n")
}

func isWeir(limiter string) bool { return strings.HasPrefix(limiter, "weir") }

func median(samples []float64) float64 {
	s := slices.Sorted(slices.Values(samples))
	return (s[(len(s)-1)/2] + s[len(s)/2]) / 2
}
