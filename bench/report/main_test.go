package main

import (
	"encoding/xml"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// On one core the ratios by round are 5, 2 and 4; the medians' ratio is 3.
const run = `cpu: A<B
BenchmarkAllow/workload=1k-allowed/limiter=weir 1 10 ns/op
BenchmarkAllow/workload=1k-allowed/limiter=weir 1 30 ns/op
BenchmarkAllow/workload=1k-allowed/limiter=weir 1 20 ns/op
BenchmarkAllow/workload=1k-allowed/limiter=by-hand 1 50 ns/op
BenchmarkAllow/workload=1k-allowed/limiter=by-hand 1 60 ns/op
BenchmarkAllow/workload=1k-allowed/limiter=by-hand 1 80 ns/op
BenchmarkAllow/workload=1k-allowed/limiter=slow 1 900 ns/op
BenchmarkAllow/workload=1k-allowed/limiter=floor 1 8 ns/op
BenchmarkAllow/workload=1k-allowed/limiter=weir-2 1 80 ns/op
BenchmarkAllow/workload=1k-allowed/limiter=by-hand-2 1 40 ns/op
BenchmarkLatency/workload=growing/limiter=weir-2 1 90 p50-ns 26000 p99.9-ns
BenchmarkMemory/workload=idle/limiter=weir-2 1 0 allocs/sweep
PASS
`

func TestReport(t *testing.T) {
	var out strings.Builder
	require.NoError(t, report(&out, strings.NewReader(run), ""))
	for _, want := range []string{
		"| Workload | weir | by-hand | slow | Best peer ÷ weir |",
		"| 1k-allowed | 20.0 | 60.0 | 900 | 4.00 |",
		"wins\n\n- 1k-allowed, 2 cores: by-hand beats weir by 2.00x (40.0 against 80.0)\n\n",
		"| one core: 1k-allowed against by-hand | ≥ 2.1x | 3x | 4.00x | met, aim too |",
		"| one core: 1k-allowed against libraries | ≥ 3.3x | 4x | 90.00x | met, aim too |",
		"| one core: 1M against libraries | ≥ 2x | 3x | – | not measured |",
		"| one core: new-keys | ≥ 2x | 3x | – | not measured |",
		"| 2 cores: 1k-allowed | ≥ 1.5x | 3x | 0.50x | NOT MET |",
		"| 1k-allowed against the floor | ≤ 1.3x | 1.1x | 1.25x | met |",
		"| p99.9 while growing to 1M keys | ≤ 25 µs | 5 µs | 26.00 µs | NOT MET |",
		"| allocations of a sweep that finds nothing | ≤ 0 | – | 0.00 | met |",
	} {
		require.Contains(t, out.String(), want)
	}
}

func TestChart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "chart.svg")
	require.NoError(t, report(io.Discard, strings.NewReader(run), path))
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	var svg struct {
		Text []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(data, &svg))
	require.Subset(t, svg.Text, []string{"4.0× · 20 ns", "by-hand · 60 ns", "0.5× · 80 ns", "2 cores"})
}

func TestReportRefusesBadInput(t *testing.T) {
	for input, want := range map[string]string{
		"PASS\n":                     "no results",
		"BenchmarkOther 1 2 ns/op\n": `"Other" is not named`,
		"BenchmarkOther 1 x ns/op\n": "input:1",
	} {
		require.ErrorContains(t, report(io.Discard, strings.NewReader(input), ""), want)
	}
}
