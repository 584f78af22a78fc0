package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRemoteReport(t *testing.T) {
	const run = `BenchmarkRemote/workload=redis-1k/limiter=weir-2 1 5000 ns/decision 4000 server-ns/decision
BenchmarkRemote/workload=redis-1k/limiter=redis_rate-2 1 20000 ns/decision 19000 server-ns/decision
BenchmarkRemote/workload=redis-1k/limiter=redis_rate-pipelined-2 1 8000 ns/decision 7000 server-ns/decision
BenchmarkRemote/workload=redis-busy/limiter=weir-leases-2 1 50 ns/decision 2 server-ns/decision
BenchmarkRemote/workload=redis-busy/limiter=redis_rate-2 1 20000 ns/decision 19000 server-ns/decision
`
	var out strings.Builder
	require.NoError(t, report(&out, strings.NewReader(run), ""))
	for _, want := range []string{
		"| weir | 200000 | 4 | 4.00x | 1.60x |",
		"| Redis against redis_rate at its best | ≥ 2x | – | 1.60x | NOT MET |",
		"| leases on busy keys against redis_rate at its best | ≥ 100x | – | 400.00x | met |",
	} {
		require.Contains(t, out.String(), want)
	}
	require.NotContains(t, out.String(), "million keys")
}
