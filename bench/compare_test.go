package bench

import (
	"flag"
	"fmt"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var (
	rounds       = flag.Int("rounds", 0, "samples of each measurement; 0 skips the comparison")
	sampleTime   = flag.Duration("sample", 80*time.Millisecond, "timed length of a sample of calls on known keys")
	coreList     = flag.String("cores", "1", "comma-separated values of GOMAXPROCS")
	workloadFlag = flag.String("workload", ".", "regular expression for the start of a workload's name")
	limiterFlag  = flag.String("limiter", ".", "regular expression for the start of a contestant's name")
)

// A comparison is one run of every selected measurement. It prints its results
// as `go test -bench` would, but schedules them itself, because the testing
// package cannot alternate between benchmarks within a sample.
type comparison struct {
	testing.TB
	cores             []int
	workload, limiter *regexp.Regexp
	atMillion         map[string][]float64 // ns/op on the fewest cores, by contestant
}

// TestCompare is what `make bench` runs.
func TestCompare(t *testing.T) {
	if *rounds <= 0 {
		t.Skip("run it with `make bench`")
	}
	require.Positive(t, *sampleTime, "-sample")
	c := &comparison{TB: t, atMillion: map[string][]float64{}}
	var err error
	c.workload, err = regexp.Compile("^(" + *workloadFlag + ")")
	require.NoError(t, err, "-workload")
	c.limiter, err = regexp.Compile("^(" + *limiterFlag + ")")
	require.NoError(t, err, "-limiter")
	for field := range strings.SplitSeq(*coreList, ",") {
		n, err := strconv.Atoi(field)
		require.True(t, err == nil && n > 0, "-cores has %q; want a positive number", field)
		c.cores = append(c.cores, n)
	}
	slices.Sort(c.cores)
	c.cores = slices.Compact(c.cores)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))

	fmt.Printf("goos: %s\ngoarch: %s\n", runtime.GOOS, runtime.GOARCH)
	for _, w := range workloads {
		c.run(w.name, func() { c.knownKeys(w) })
	}
	c.run("middleware", c.middleware)
	c.run("new-keys", c.newKeys)
	c.run("growing", c.growing)
	c.run("held", c.held)
	if c.limiter.MatchString("weir") {
		c.run("sweeping", c.sweeping)
		c.run("heap-curve", c.heapCurve)
		c.run("idle", c.idle)
	}
	// These need a server, so they run only when asked for by name.
	if strings.Contains(*workloadFlag, "redis") {
		for _, w := range remoteWorkloads {
			c.run(w.name, func() { c.redis(w) })
		}
	}
}

// run takes a measurement if it is selected, starting on all cores.
func (c *comparison) run(workload string, measure func()) {
	if c.workload.MatchString(workload) {
		fmt.Printf("# %s at %s\n", workload, time.Now().Format(time.TimeOnly))
		runtime.GOMAXPROCS(slices.Max(c.cores))
		measure()
	}
}

// lineUp returns the selected contestants in a round's order.
func (c *comparison) lineUp(round int) []contestant {
	return rotated(slices.DeleteFunc(slices.Clone(contestants), func(e contestant) bool {
		return !c.limiter.MatchString(e.name)
	}), round)
}

func rotated[T any](s []T, by int) []T {
	first := by % max(len(s), 1)
	return slices.Concat(s[first:], s[:first])
}

// scoped calls f, and then releases what f has built.
func (c *comparison) scoped(f func(testing.TB)) {
	s := &scope{TB: c.TB}
	defer s.close()
	f(s)
}

// fewRounds is the rounds of a slow measurement that enters no ratio.
func fewRounds() int { return min(*rounds, 3) }

// A metric is a value and its unit.
type metric struct {
	value float64
	unit  string
}

// emit prints one sample, taken at the current GOMAXPROCS.
func emit(benchmark, workload, limiter string, n int, metrics ...metric) {
	line := fmt.Sprintf("Benchmark%s/workload=%s/limiter=%s", benchmark, workload, limiter)
	if cores := runtime.GOMAXPROCS(0); cores > 1 {
		line += "-" + strconv.Itoa(cores)
	}
	line += "\t" + strconv.Itoa(n)
	for _, m := range metrics {
		line += fmt.Sprintf("\t%.2f %s", m.value, m.unit)
	}
	fmt.Println(line)
}
