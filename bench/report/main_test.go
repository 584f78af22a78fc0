package main

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestReport(t *testing.T) {
	var out strings.Builder
	require.NoError(t, report(&out, strings.NewReader(`goos: linux
BenchmarkAllow/workload=1k/limiter=weir 1 10 ns/op 0 B/op
BenchmarkAllow/workload=1k/limiter=weir-2 1 80 ns/op
BenchmarkAllow/workload=1k/limiter=weir-no-tsc 1 25 ns/op
BenchmarkAllow/workload=1k/limiter=slow 1 90 ns/op
BenchmarkAllow/workload=1k/limiter=quick 1 50 ns/op
BenchmarkAllow/workload=1k/limiter=quick-2 1 40 ns/op
PASS
BenchmarkAllow/workload=1k/limiter=weir 1 30 ns/op
BenchmarkMemory/workload=bytes/limiter=weir 1 33 B/key
`)))
	require.Equal(t, `Allow, 1k, cores=1 (ns/op)
  weir            20.0  (10.0 to 30.0, n=2)  2.50x quick
  weir-no-tsc     25.0  (25.0 to 25.0, n=1)  2.00x quick
  quick           50.0  (50.0 to 50.0, n=1)
  slow            90.0  (90.0 to 90.0, n=1)

Allow, 1k, cores=2 (ns/op)
  quick           40.0  (40.0 to 40.0, n=1)
  weir            80.0  (80.0 to 80.0, n=1)  0.50x quick

Memory, bytes, cores=1 (B/key)
  weir            33.0  (33.0 to 33.0, n=1)

`, out.String())
}

func TestReportRefusesBadInput(t *testing.T) {
	for input, want := range map[string]string{
		"PASS\n":                     "no results",
		"BenchmarkOther 1 2 ns/op\n": `"Other" is not named`,
		"BenchmarkOther 1 x ns/op\n": "input:1",
	} {
		require.ErrorContains(t, report(io.Discard, strings.NewReader(input)), want)
	}
}
