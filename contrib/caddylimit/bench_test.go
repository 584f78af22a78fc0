package caddylimit_test

import (
	"io"
	"net"
	"net/http"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// figure returns the number that follows label in text.
func figure(b *testing.B, text, label string) float64 {
	b.Helper()
	match := regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(label) + ` +(\S+)`).FindStringSubmatch(text)
	require.NotNil(b, match, "no %q in %s", label, text)
	n, err := strconv.ParseFloat(match[1], 64)
	require.NoError(b, err)
	return n
}

// BenchmarkThroughput runs wrk against a site without a zone and sites with one, in turns.
// They are in one process, since two alike can differ by more than a zone costs. An
// iteration is a round, so give -benchtime a count.
func BenchmarkThroughput(b *testing.B) {
	wrk := program.Find(b, "wrk")
	for name, answer := range map[string]string{
		"respond": "respond hello",
		"proxy":   proxyTo(b, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") }),
	} {
		b.Run(name, func(b *testing.B) {
			limit := zone("api", "key {client_ip}", "rule 1000000/s")
			sites, addrs := answer, []string{""}
			fixedHeaders := `header Ratelimit "\"api\";r=999999;t=1"` + "\n" + `header Ratelimit-Policy "\"api\";q=1000000;w=1"` + "\n"
			for _, extra := range []string{directive(limit), directive(limit, "headers none"), fixedHeaders} {
				addrs = append(addrs, program.FreeAddr(b))
				_, port, _ := net.SplitHostPort(addrs[len(addrs)-1])
				sites += "\n}\n:" + port + " {\n" + extra + answer
			}
			addrs[0] = start(b, sites).Addr
			ratios, round := make([][]float64, len(addrs)), 0
			for b.Loop() {
				rates := make([]float64, len(addrs))
				for turn := range addrs {
					i := (turn + round) % len(addrs)
					out, err := exec.CommandContext(b.Context(), wrk, "--threads", "1", "--connections", "32", "--duration", "1s", "http://"+addrs[i]).Output()
					require.NoError(b, err)
					require.NotContains(b, string(out), "Non-2xx")
					rates[i] = figure(b, string(out), "Requests/sec:")
				}
				ratios[0] = append(ratios[0], rates[0])
				for i := 1; i < len(rates); i++ {
					ratios[i] = append(ratios[i], 100*rates[i]/rates[0])
				}
				round++
			}
			for i, unit := range []string{"bare-req/s", "%-with-zone", "%-without-headers", "%-headers-alone"} {
				slices.Sort(ratios[i])
				b.ReportMetric(ratios[i][round/2], unit)
			}
		})
	}
}

// BenchmarkFlood sends five million distinct keys to a zone of the default size, and
// logs the memory that Caddy has after each million.
func BenchmarkFlood(b *testing.B) {
	c := start(b, directive(zone("api", byKey, "rule 10/12h"))+"respond hello")
	for b.Loop() {
		for part := range 5 {
			cmd := exec.CommandContext(b.Context(), program.Find(b, "wrk"), "--threads", "1", "--connections", "32", "--duration", "1h",
				"--script", "testdata/flood.lua", c.URL(), "--", "1000000", strconv.Itoa(part))
			require.NoError(b, cmd.Run())
			metrics := c.askAdmin(http.MethodGet, "/metrics").body
			b.Logf("after %dM: %.0f MB resident, %.0f keys held, %.0f evicted", part+1, figure(b, metrics, "process_resident_memory_bytes")/1e6,
				figure(b, metrics, `weir_table_keys{limiter="api"}`), figure(b, metrics, `weir_table_evicted_total{limiter="api"}`))
		}
	}
}
