package bench

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/didip/tollbooth/v8"
	tolllimiter "github.com/didip/tollbooth/v8/limiter"
	"github.com/go-chi/httprate"
	sethvargo "github.com/sethvargo/go-limiter/httplimit"
	"github.com/sethvargo/go-limiter/memorystore"
	"github.com/stretchr/testify/require"
	ulule "github.com/ulule/limiter/v3"
	ululehttp "github.com/ulule/limiter/v3/drivers/middleware/stdlib"
	ululememory "github.com/ulule/limiter/v3/drivers/store/memory"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

// A middleware guards next by the connection's address, and sends its usual
// headers. It lives until tb ends.
type middleware struct {
	name  string
	guard func(tb testing.TB, q quota, next http.Handler) http.Handler
}

var middlewares = []middleware{
	{"weir", weirGuard(httplimit.HeadersIETF)},
	{"weir-legacy", weirGuard(httplimit.HeadersLegacy)}, // three headers, as most peers send
	{"sethvargo", sethvargoGuard},
	{"ulule", ululeGuard},
	{"httprate", httprateGuard},
	{"tollbooth", tollboothGuard},
}

func weirGuard(style httplimit.HeaderStyle) func(testing.TB, quota, http.Handler) http.Handler {
	return func(tb testing.TB, q quota, next http.Handler) http.Handler {
		limit, err := httplimit.Middleware(httplimit.Config{Backend: openWeir(tb, q.config(weir.Config{})), Headers: style})
		require.NoError(tb, err)
		return limit(next)
	}
}

func sethvargoGuard(tb testing.TB, q quota, next http.Handler) http.Handler {
	store, err := memorystore.New(&memorystore.Config{Tokens: uint64(q.limit), Interval: q.period, DisablePurge: true})
	require.NoError(tb, err)
	m, err := sethvargo.NewMiddleware(store, sethvargo.IPKeyFunc())
	require.NoError(tb, err)
	return m.Handle(next)
}

func ululeGuard(_ testing.TB, q quota, next http.Handler) http.Handler {
	store := ululememory.NewStoreWithOptions(ulule.StoreOptions{})
	return ululehttp.NewMiddleware(ulule.New(store, ulule.Rate{Limit: int64(q.limit), Period: q.period})).Handler(next)
}

func httprateGuard(_ testing.TB, q quota, next http.Handler) http.Handler {
	return httprate.LimitBy(q.limit, q.period, func(r *http.Request) (string, error) {
		host, _, err := net.SplitHostPort(r.RemoteAddr)
		return httprate.CanonicalizeIP(host), err
	})(next)
}

func tollboothGuard(_ testing.TB, q quota, next http.Handler) http.Handler {
	l := tollbooth.NewLimiter(float64(q.limit)/q.period.Seconds(), nil).SetBurst(q.limit)
	l.SetIPLookup(tolllimiter.IPLookup{Name: "RemoteAddr"}).SetIgnoreURL(true)
	return tollbooth.HTTPMiddleware(l)(next)
}

// An exchange is a request and its response, used again and again so that only
// the middleware is measured. It is for one goroutine.
type exchange struct {
	header http.Header
	served bool
}

func (e *exchange) Header() http.Header                          { return e.header }
func (e *exchange) Write(p []byte) (int, error)                  { return io.Discard.Write(p) }
func (e *exchange) WriteHeader(int)                              {}
func (e *exchange) ServeHTTP(http.ResponseWriter, *http.Request) { e.served = true }

// open returns a function that makes a request from an address.
func (e *exchange) open(tb testing.TB, m middleware, q quota) allowFunc {
	e.header = http.Header{}
	h, r := m.guard(tb, q, e), httptest.NewRequestWithContext(tb.Context(), http.MethodGet, "/", nil)
	return func(peer string) bool {
		clear(e.header)
		e.served, r.RemoteAddr = false, peer
		h.ServeHTTP(e, r)
		return e.served
	}
}

// middleware times allowed requests from a thousand IPv4 clients, on one core. Denied
// requests to weir take turns with them.
func (c *comparison) middleware() {
	w := thousand
	w.name = "middleware"
	peers := ipv4Keys(w.keys)
	for i := range peers {
		peers[i] += ":49152"
	}
	for round := range *rounds {
		c.scoped(func(tb testing.TB) {
			var runners []*runner
			for _, m := range rotated(middlewares, round) {
				if !c.limiter.MatchString(m.name) {
					continue
				}
				build := func(tb testing.TB, q quota) allowFunc { return new(exchange).open(tb, m, q) }
				runners = append(runners, &runner{name: m.name, allow: w.prepare(tb, contestant{m.name, build}, peers), calls: peers, oneCore: true})
			}
			if name := "weir-denied"; c.limiter.MatchString(name) {
				spent := workload{quota: quota{keys: w.keys, limit: 10, period: year}, denied: true}
				build := func(tb testing.TB, q quota) allowFunc { return new(exchange).open(tb, middlewares[0], q) }
				runners = append(runners, &runner{name: name, allow: spent.prepare(tb, contestant{name, build}, peers), calls: peers, denied: true, oneCore: true})
			}
			runtime.GC()
			c.alternate(w, runners, min(8*time.Millisecond, *sampleTime))
			runtime.GOMAXPROCS(1)
			for _, r := range runners {
				allocs := testing.AllocsPerRun(1, func() { pass(r.allow, peers) })
				emit("Allocs", w.name, r.name, len(peers), metric{allocs / float64(len(peers)), "allocs/request"})
			}
		})
	}
}

// The comparison is fair only if everyone does the same job.
func TestMiddlewaresLimitByAddressAndSendHeaders(t *testing.T) {
	for _, m := range middlewares {
		t.Run(m.name, func(t *testing.T) {
			var e exchange
			allow := e.open(t, m, quota{keys: 2, limit: 2, period: year})
			require.True(t, allow("192.0.2.1:1"))
			told := 0
			for name := range e.header {
				if strings.Contains(name, "Ratelimit") {
					told++
				}
			}
			require.GreaterOrEqual(t, told, 2, "headers: %v", e.header)
			require.True(t, allow("192.0.2.1:2"))
			require.False(t, allow("192.0.2.1:3"))
			require.True(t, allow("192.0.2.2:1"))
		})
	}
}
