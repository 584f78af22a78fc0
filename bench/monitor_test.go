package bench

import (
	"context"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

// monitored is a limiter called as a Backend, bare and inside a Monitor. Its
// rule has a name, which the Monitor must compare on every call.
var monitored = []contestant{
	{"weir-backend", func(tb testing.TB, q quota) allowFunc { return takeOne(namedLimiter(tb, q)) }},
	{"weir-monitor", func(tb testing.TB, q quota) allowFunc {
		m, err := monitor.New(namedLimiter(tb, q), monitor.Config{})
		require.NoError(tb, err)
		return takeOne(m)
	}},
}

func namedLimiter(tb testing.TB, q quota) *weir.Limiter {
	c := q.config(weir.Config{})
	c.Rules[0].Name = "per-client"
	return openWeir(tb, c)
}

//go:noinline
func takeOne(b weir.Backend) allowFunc {
	ctx := context.Background()
	return func(key string) bool {
		d, err := b.TakeContext(ctx, key, 1)
		return err == nil && d.Allowed
	}
}

// BenchmarkMonitorOverhead times the bare and the monitored limiter in alternate
// turns, on one core and on all. Each iteration is one round, and prints its own
// samples. Run it with -benchtime 10x, and read it with `benchstat -col /limiter`.
func BenchmarkMonitorOverhead(b *testing.B) {
	cores := runtime.GOMAXPROCS(0)
	defer runtime.GOMAXPROCS(cores)
	c := &comparison{TB: b, cores: slices.Compact([]int{1, cores})}
	for round := 0; b.Loop(); round++ {
		for _, w := range workloads {
			if w.name != thousand.name && !w.denied {
				continue
			}
			keys, calls := w.generate()
			c.round(w, rotated(monitored, round), keys, calls)
		}
	}
	b.ReportMetric(0, "ns/op") // the length of a round is not a result
}
