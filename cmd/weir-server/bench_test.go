package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/program"
	"github.com/weir/weir/policy"
)

// Each route is compared with the same server under two other handlers. In one iteration each of the
// three is loaded for a second. The figures are medians.
//
//	go test -run '^$' -bench Routes -benchtime 15x

const (
	benchKeys        = 10_000
	benchConnections = 32
	// benchTickets is more than are settled in a second, so that none is a repeat.
	benchTickets = 150_000
)

// No request is denied. A tenant's is charged to two limits, and an anonymous one to one.
const benchPolicy = `
trusted_proxies: [127.0.0.1]
limits:
  - {name: anonymous, match: {tenant: ""}, key: ip, rules: 1000000/s}
  - {name: requests, match: {tenant: "*"}, key: tenant, rules: 1000000/s}
  - {name: tokens, match: {tenant: "*"}, key: tenant, cost: tokens, rules: 1000000000000/month}
`

const benchRules = `
domain: edge
descriptors:
  - {key: remote_address, rate_limit: {unit: second, requests_per_unit: 1000000}}
  - {key: site, value: all, rate_limit: {unit: hour, requests_per_unit: 4000000000}}
`

func benchAddress(i int) string { return fmt.Sprintf("10.0.%d.%d", i%benchKeys/256, i%benchKeys%256) }

func benchCall(i int) string {
	return `{"domain":"edge","descriptors":[{"entries":[{"key":"remote_address","value":"` + benchAddress(i) + `"}]},{"entries":[{"key":"site","value":"all"}]}]}`
}

func post(path, body string) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: weir\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", path, len(body), body)
}

func BenchmarkRoutes(b *testing.B) {
	dir := b.TempDir()
	s, err := openServer(&options{noSave: true, policyFile: file(b, benchPolicy), envoyDir: filepath.Dir(file(b, benchRules))}, slog.New(slog.DiscardHandler))
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, s.close()) })

	attributes := func(i int) string { return fmt.Sprintf(`{"attributes":{"tenant":"tenant-%d","tokens":"900"}}`, i) }
	ticket := func(i int) string {
		answer, err := s.issuer.Take(b.Context(), policy.Attributes{"tenant": "tenant-" + strconv.Itoa(i%benchKeys), "tokens": "900"}, http.Header{})
		require.NoError(b, err)
		return answer.Ticket
	}
	for _, route := range []struct {
		name     string
		requests int
		request  func(i int) string
	}{
		{"take", benchKeys, func(i int) string { return post("/v1/take", attributes(i)) }},
		{"settle", benchTickets, func(i int) string { return post("/v1/settle", `{"ticket":"`+ticket(i)+`","costs":{"tokens":130}}`) }},
		{"renew", benchKeys, func(i int) string { return post("/v1/renew", `{"ticket":"`+ticket(i)+`"}`) }},
		{"usage", benchKeys, func(i int) string { return post("/v1/usage", attributes(i)) }},
		{"json", benchKeys, func(i int) string { return post("/json", benchCall(i)) }},
		{"auth", benchKeys, func(i int) string {
			return "GET /auth HTTP/1.1\r\nHost: weir\r\nX-Forwarded-Method: GET\r\nX-Forwarded-Host: example.com\r\nX-Forwarded-Uri: /v1/items?page=2\r\n" +
				"X-Forwarded-For: " + benchAddress(i) + "\r\n\r\n"
		}},
	} {
		b.Run(route.name, func(b *testing.B) {
			start := func(h http.Handler) string {
				return startOnLoopback(b, func(ctx context.Context, l net.Listener) error { return s.serveHTTP(ctx, ctx, l, h) })
			}
			addrs := map[handler]string{
				full:   start(s),
				canned: start(cannedHandler(b, s, route.request(0))),
				empty:  start(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})),
			}
			compare(b, func() func(handler) float64 {
				script := writeScript(b, dir, route.requests, route.request)
				return func(h handler) float64 { return runWrk(b, script, addrs[h]) }
			})
		})
	}
	b.Run("grpc", func(b *testing.B) {
		start := func(service rls.RateLimitServiceServer) func() float64 {
			return grpcLoad(b, startOnLoopback(b, func(ctx context.Context, l net.Listener) error { return s.serveGRPC(ctx, ctx, l, service) }))
		}
		answer, err := s.envoy.ShouldRateLimit(b.Context(), parseCall(b, benchCall(0)))
		require.NoError(b, err)
		loads := map[handler]func() float64{
			full:   start(s.rateLimitService()),
			canned: start(cannedService{answer: answer}),
			empty:  start(cannedService{answer: new(rls.RateLimitResponse)}),
		}
		compare(b, func() func(handler) float64 { return func(h handler) float64 { return loads[h]() } })
	})
}

type handler int

const (
	full   handler = iota
	canned         // reads the request and sends a copy of one real answer
	empty          // reads nothing and sends nothing
	handlers
)

// compare loads each handler in turn, starting with another each time. A load returns its requests a second.
func compare(b *testing.B, prepare func() (load func(handler) float64)) {
	figures := map[string][]float64{}
	for round := handler(0); b.Loop(); round++ {
		load, rates := prepare(), map[handler]float64{}
		for i := range handlers {
			runtime.GC()
			rates[(round+i)%handlers] = load((round + i) % handlers)
		}
		for unit, figure := range map[string]float64{
			"req/s": rates[full], "%-of-empty": 100 * rates[full] / rates[empty],
			"%-of-canned": 100 * rates[full] / rates[canned], "canned-%-of-empty": 100 * rates[canned] / rates[empty],
		} {
			figures[unit] = append(figures[unit], figure)
		}
	}
	for unit, all := range figures {
		slices.Sort(all)
		b.ReportMetric(all[len(all)/2], unit)
	}
	kept := figures["%-of-empty"]
	b.ReportMetric(kept[len(kept)*3/4]-kept[len(kept)/4], "its-IQR")
	b.ReportMetric(0, "ns/op")
}

// cannedHandler returns one that always gives the answer of h to one request.
func cannedHandler(b *testing.B, h http.Handler, request string) http.Handler {
	r, err := http.ReadRequest(bufio.NewReader(strings.NewReader(request)))
	require.NoError(b, err)
	r.RemoteAddr = "127.0.0.1:1"
	answer := httptest.NewRecorder()
	h.ServeHTTP(answer, r)
	require.Equal(b, http.StatusOK, answer.Code)
	header, body := answer.Header(), answer.Body.Bytes()
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		maps.Copy(w.Header(), header)
		_, _ = w.Write(body)
	})
}

// writeScript writes a script by which wrk sends some requests in turn, and returns its path.
func writeScript(b *testing.B, dir string, count int, request func(i int) string) string {
	var requests strings.Builder
	for i := range count {
		requests.WriteString(request(i) + "|")
	}
	return write(b, dir, "script", fmt.Sprintf(`
local all, at = {}, 0
function init()
  for text in io.open(%q, "rb"):read("*a"):gmatch("[^|]+") do all[#all + 1] = text end
end
function request()
  at = at %% #all + 1
  return all[at]
end`, write(b, dir, "requests", requests.String())))
}

var wrkRate = regexp.MustCompile(`Requests/sec:\s*([\d.]+)`)

func runWrk(b *testing.B, script, addr string) float64 {
	out, err := exec.Command(program.Find(b, "wrk"), "-t1", "-c"+strconv.Itoa(benchConnections), "-d1s", "-s", script, "http://"+addr).CombinedOutput()
	require.NoError(b, err, "%s", out)
	require.NotRegexp(b, "Non-2xx|Socket errors", string(out))
	rate, err := strconv.ParseFloat(wrkRate.FindStringSubmatch(string(out))[1], 64)
	require.NoError(b, err)
	return rate
}

type cannedService struct {
	rls.UnimplementedRateLimitServiceServer
	answer *rls.RateLimitResponse
}

func (s cannedService) ShouldRateLimit(context.Context, *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	return s.answer, nil
}

// grpcLoad returns a function that calls a server for a second, from a client in this process.
func grpcLoad(b *testing.B, addr string) func() float64 {
	client, calls := rls.NewRateLimitServiceClient(dial(b, addr)), make([]*rls.RateLimitRequest, 256)
	for i := range calls {
		calls[i] = parseCall(b, benchCall(i))
	}
	return func() float64 {
		var sent atomic.Int64
		var callers errgroup.Group
		start := time.Now()
		for range benchConnections {
			callers.Go(func() (err error) {
				for err == nil && time.Since(start) < time.Second {
					var answer *rls.RateLimitResponse
					answer, err = client.ShouldRateLimit(context.Background(), calls[sent.Add(1)%int64(len(calls))])
					if err == nil && answer.GetOverallCode() == rls.RateLimitResponse_OVER_LIMIT {
						err = fmt.Errorf("the answer is %v", answer)
					}
				}
				return err
			})
		}
		require.NoError(b, callers.Wait())
		return float64(sent.Load()) / time.Since(start).Seconds()
	}
}
