package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/perf/benchfmt"
)

// Names that the comparison gives to results which are not a peer's.
const (
	weir      = "weir"
	portable  = "weir-no-tsc"
	atMillion = "weir-at-1M"
	denied    = "weir-denied"
	floor     = "floor"
)

// byHand is the peer that stands for what a user would write.
const byHand = "by-hand"

// middleware is the workload of whole HTTP requests, which has its own peers.
const middleware = "middleware"

// perCall is the unit of the contests of speed.
const perCall = "ns/op"

// A contest is one measure of one workload on one number of cores. Lower values
// are better.
type contest struct {
	workload, unit string
	cores          int
	samples        map[string][]float64 // by limiter, in order of rounds
}

// results holds a run's contests and limiters, in order of appearance.
type results struct {
	contests []contest
	limiters []string
	machine  string
}

// As in the testing package, a name ends in -GOMAXPROCS unless that is 1.
var namePattern = regexp.MustCompile(`^.+/workload=(.+)/limiter=(.+?)(?:-(\d{1,6}))?$`)

func read(r io.Reader) (*results, error) {
	res := new(results)
	lines := benchfmt.NewReader(r, "input")
	for lines.Scan() {
		switch line := lines.Result().(type) {
		case *benchfmt.SyntaxError:
			return nil, line
		case *benchfmt.Result:
			if err := res.add(line); err != nil {
				return nil, err
			}
		}
	}
	if lines.Err() == nil && len(res.contests) == 0 {
		return nil, errors.New("no results; check that WORKLOAD and LIMITER match a benchmark")
	}
	return res, lines.Err()
}

func (r *results) add(line *benchfmt.Result) error {
	name := namePattern.FindStringSubmatch(line.Name.String())
	if name == nil {
		return fmt.Errorf("benchmark %q is not named NAME/workload=W/limiter=L", line.Name)
	}
	workload, limiter := name[1], name[2]
	cores, _ := strconv.Atoi(cmp.Or(name[3], "1")) // the pattern has checked it
	if !slices.Contains(r.limiters, limiter) {
		r.limiters = append(r.limiters, limiter)
	}
	r.machine = strings.Trim(line.GetConfig("cpu")+", "+line.GetConfig("go"), ", ")
	for _, v := range line.Values {
		if v.OrigUnit != "" {
			v.Value, v.Unit = v.OrigValue, v.OrigUnit
		}
		c := r.find(workload, v.Unit, cores)
		if c.samples == nil {
			c = contest{workload, v.Unit, cores, map[string][]float64{}}
			r.contests = append(r.contests, c)
		}
		c.samples[limiter] = append(c.samples[limiter], v.Value)
	}
	return nil
}

// anyCores finds a contest that is held on one number of cores only.
const anyCores = -1

// find returns a contest, which has no samples if it was not held.
func (r *results) find(workload, unit string, cores int) contest {
	for _, c := range r.contests {
		if c.workload == workload && c.unit == unit && (c.cores == cores || cores == anyCores) {
			return c
		}
	}
	return contest{}
}

// speeds returns the contests of the speed of a bare call on a number of cores.
func (r *results) speeds(cores int) []contest {
	return slices.DeleteFunc(slices.Clone(r.contests), func(c contest) bool {
		return c.unit != perCall || c.cores != cores || c.workload == middleware
	})
}

// coreCounts returns those that have contests of speed, in rising order.
func (r *results) coreCounts() (counts []int) {
	for _, c := range r.contests {
		if c.unit == perCall {
			counts = append(counts, c.cores)
		}
	}
	slices.Sort(counts)
	return slices.Compact(counts)
}

// lead returns the peer that does best against a limiter, and how many times
// better the limiter does. That is NaN if either is missing.
func (c contest) lead(limiter string) (peer string, times float64) {
	times = math.NaN()
	for name, samples := range c.samples {
		x := ratio(samples, c.samples[limiter])
		if isPeer(name) && !math.IsNaN(x) && (peer == "" || x < times || x == times && name < peer) {
			peer, times = name, x
		}
	}
	return peer, times
}

func isPeer(limiter string) bool { return !strings.HasPrefix(limiter, weir) && limiter != floor }

// ratio is the median of a/b round by round, which cancels drift between rounds.
func ratio(a, b []float64) float64 {
	ratios := make([]float64, min(len(a), len(b)))
	for i := range ratios {
		ratios[i] = a[i] / b[i]
	}
	return median(ratios)
}

// median is NaN if there are no samples.
func median(samples []float64) float64 {
	if len(samples) == 0 {
		return math.NaN()
	}
	s := slices.Sorted(slices.Values(samples))
	return (s[(len(s)-1)/2] + s[len(s)/2]) / 2
}
