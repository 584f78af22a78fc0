package main

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// floodScript has wrk send a new key in each request, and many requests at a time.
const floodScript = `
local n = 0
function request()
  local some = {}
  for i = 1, 32 do
    n = n + 1
    some[i] = wrk.format("POST", %q, nil, string.format(%q, n))
  end
  return table.concat(some)
end`

// BenchmarkFlood sends the program five million different keys, whose usage outlasts the flood. It
// reports its resident memory after each million.
//
//	go test -run '^$' -bench Flood -benchtime 1x -timeout 20m
func BenchmarkFlood(b *testing.B) {
	binary := program.Build(b, serverPackage)
	const take, call = `{"attributes": {"tenant": "%d"}}`, `{"domain": "edge", "descriptors": [{"entries": [{"key": "k", "value": "%d"}]}]}`
	for _, c := range []struct {
		name, rule, path, body string
		mostKeys               float64
	}{
		{"take", "2/hour", "/v1/take", take, 1 << 20},
		{"json", "2/hour", "/json", call, 1 << 20},
		{"quota", "2/month", "/v1/take", take, 1 << 24},
	} {
		b.Run(c.name, func(b *testing.B) {
			p := startProcess(b, binary, "--policy", file(b, "limits: [{name: a, key: tenant, rules: "+c.rule+"}]"),
				"--envoy-config", filepath.Dir(file(b, "{domain: edge, descriptors: [{key: k, rule: "+c.rule+"}]}")))
			wrk := exec.CommandContext(b.Context(), program.Find(b, "wrk"), "-t1", "-c8", "-d1h", "-s", file(b, fmt.Sprintf(floodScript, c.path, c.body)), p.url)
			require.NoError(b, wrk.Start())
			b.Cleanup(func() { _ = wrk.Wait() }) // it is killed
			for millions := 1; millions <= 5; millions++ {
				require.Eventually(b, func() bool { return p.metric("weir_decisions_total") >= float64(millions)*1e6 }, 5*time.Minute, time.Second/4)
				b.ReportMetric(p.metric("process_resident_memory_bytes")/1e6, fmt.Sprintf("MB-at-%dM", millions))
			}
			keys := p.metric("weir_table_keys")
			require.LessOrEqual(b, keys, c.mostKeys)
			require.Greater(b, keys+p.metric("weir_table_evicted_total"), 4.99e6, "the keys were all different")
			b.ReportMetric(keys, "keys")
			b.ReportMetric(0, "ns/op")
		})
	}
}

// metric returns the sum of the series with a name.
func (c client) metric(name string) (sum float64) {
	for _, match := range regexp.MustCompile(`(?m)^`+name+`\b.* (\S+)$`).FindAllStringSubmatch(c.get("/metrics").text, -1) {
		value, _ := strconv.ParseFloat(match[1], 64)
		sum += value
	}
	return sum
}
