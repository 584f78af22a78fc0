package httplimit_test

import (
	"fmt"
	"io"
	"math/big"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strconv"
	"sync"
	"testing"
	"time"
	_ "time/tzdata"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/monitor"
)

func planOf(t testing.TB, b weir.Backend, rules ...weir.Rule) weir.Backend {
	t.Helper()
	p, err := weir.WithRules(b, rules...)
	require.NoError(t, err)
	return p
}

func TestHeadersOfAPlanFollowItsParentsRules(t *testing.T) {
	l, _ := limiterOf(t, "day=10/day")
	h := limited(t, httplimit.Config{Backend: planOf(t, l, weir.Calendar(50, weir.Day, nil))})
	policy := func() string { return record(h, "192.0.2.1:1", "/").Header().Get("RateLimit-Policy") }
	assert.Equal(t, `"day";q=50;w=86400`, policy())

	day, hour := l.Rules()[0], weir.FixedWindow(99, time.Hour).Named("hour")
	require.NoError(t, l.SetRules(hour, day))
	assert.Equal(t, `"hour";q=99;w=3600, "day";q=50;w=86400`, policy())
	require.NoError(t, l.SetRules(hour))
	assert.Equal(t, `"hour";q=99;w=3600`, policy())
}

func TestEachCallerSeesItsOwnPlan(t *testing.T) {
	const tenants, clients = 2000, 4
	l, _ := limiterOf(t, "1/s")
	m, err := monitor.New(l, monitor.Config{})
	require.NoError(t, err)
	// The plans have the same name and capacity, so a Decision does not tell them apart.
	plans := map[string]weir.Backend{}
	for i := 1; i <= tenants; i++ {
		plans["/"+strconv.Itoa(i)] = planOf(t, []weir.Backend{l, m}[i%2], weir.TokenBucket(1, time.Duration(i)*time.Second, 1))
	}
	server := httptest.NewServer(limited(t, httplimit.Config{Claims: func(r *http.Request) ([]weir.Claim, error) {
		return []weir.Claim{{Backend: plans[r.URL.Path], Key: r.URL.Path, N: 1}}, nil
	}}))
	defer server.Close()

	var wg sync.WaitGroup
	for client := range clients {
		wg.Go(func() {
			for i := 1 + client; i <= tenants; i += clients {
				n := strconv.Itoa(i)
				for _, retry := range []string{"", n} {
					res, err := server.Client().Get(server.URL + "/" + n)
					if !assert.NoError(t, err) {
						return
					}
					_, _ = io.Copy(io.Discard, res.Body)
					_ = res.Body.Close()
					got := []string{res.Header.Get("RateLimit-Policy"), res.Header.Get("RateLimit"), res.Header.Get("Retry-After")}
					if !assert.Equal(t, []string{`"default";q=1;w=` + n, `"default";r=0;t=` + n, retry}, got) {
						return
					}
				}
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, tenants/2, m.Snapshot().Rules[0].Denied.Limited)
}

func TestABusyPlansPolicyIsNotGivenToAnother(t *testing.T) {
	l, clock := limiterOf(t, "1/s")
	plans := map[string]weir.Backend{"/1": l, "/2": planOf(t, l, weir.TokenBucket(1, 2*time.Second, 1))}
	h := limited(t, httplimit.Config{Claims: func(r *http.Request) ([]weir.Claim, error) {
		return []weir.Claim{{Backend: plans[r.URL.Path], N: 1}}, nil
	}})
	for i := range 100 {
		n := strconv.Itoa(1 + i/20%2)
		clock.Advance(1)
		require.Equal(t, `"default";q=1;w=`+n, record(h, someone, "/"+n).Header().Get("RateLimit-Policy"))
	}
}

func TestReporterKeepsNoPlanAlive(t *testing.T) {
	l, _ := limiterOf(t, "1/s")
	for name, wrap := range map[string]func(weir.Backend) weir.Backend{
		"bare":    func(b weir.Backend) weir.Backend { return b },
		"pointer": func(b weir.Backend) weir.Backend { return &ruleCounter{Backend: b} },
		"value":   func(b weir.Backend) weir.Backend { return struct{ weir.Backend }{b} },
	} {
		p := new(httplimit.Reporter)
		plan := planOf(t, l, weir.TokenBucket(2, time.Second, 2)).(*weir.Limiter)
		headersOf(p, wrap(plan), plan.Peek("a", 1))
		dropped := weak.Make(plan)
		runtime.GC()
		assert.Nil(t, dropped.Value(), name)
		runtime.KeepAlive(p)
	}
}

// A new plan often gets the address of one that was collected.
func TestPlanDoesNotInheritADroppedPlansPolicy(t *testing.T) {
	l, clock := limiterOf(t, "1/s")
	var p httplimit.Reporter
	for i := 1; i <= 40; i++ {
		plan := planOf(t, l, weir.TokenBucket(1, time.Duration(i)*time.Second, 1)).(*weir.Limiter)
		for range 20 {
			clock.Advance(1)
			require.Equal(t, fmt.Sprintf(`"default";q=1;w=%d`, i), headersOf(&p, plan, plan.Peek("a", 1))["Ratelimit-Policy"])
		}
		runtime.GC()
	}
}

// A static is a backend that lives in a global variable.
type static struct{ weir.Backend }

var staticBackend static

func (*static) Rules() []weir.Rule { return []weir.Rule{weir.FixedWindow(5, time.Minute)} }

func TestReporterTakesABackendOutsideTheHeap(t *testing.T) {
	got := headersOf(new(httplimit.Reporter), &staticBackend, weir.Decision{Allowed: true, Limit: 5})
	assert.Equal(t, `"default";q=5;w=60`, got["Ratelimit-Policy"])
}

func TestManyPlansDoNotThrashTheReporter(t *testing.T) {
	l, clock := limiterOf(t, "1/s")
	plans := make([]weir.Backend, 2000)
	for i := range plans {
		plans[i] = planOf(t, l, weir.TokenBucket(int64(i+1), time.Minute, 1))
	}
	var p httplimit.Reporter
	d, next := l.Peek("a", 1), 0
	quiet := func() {
		p.Headers(plans[next%len(plans)], d, func(string, string) {})
		next++
	}
	assert.LessOrEqual(t, testing.AllocsPerRun(len(plans), quiet), 3.0)

	busy := &ruleCounter{Backend: l}
	const calls = 20_000
	for range calls {
		clock.Advance(1)
		p.Headers(busy, l.Peek("a", 1), func(string, string) {})
		quiet()
	}
	assert.Less(t, busy.reads, calls/2, "a busy backend that comes late is cached, and mostly stays so")
}

func TestCalendarHeaders(t *testing.T) {
	const hour, day = 3600, 24 * 3600
	type step struct {
		at           string
		window, left int
	}
	for rule, steps := range map[string][]step{
		"9/month": {
			{"2030-01-01T00:00:00Z", 31 * day, 31 * day},
			{"2030-01-31T23:59:59.5Z", 31 * day, 1},
			{"2030-02-01T00:00:00Z", 28 * day, 28 * day},
		},
		"9/day calendar Europe/Paris": {
			{"2030-03-31T00:00:00+01:00", 23 * hour, 23 * hour},
			{"2030-10-27T00:00:00+02:00", 25 * hour, 25 * hour},
			{"2030-10-28T12:00:00+01:00", day, 12 * hour},
		},
	} {
		l, clock := limiterOf(t, rule)
		h, legacy := limited(t, httplimit.Config{Backend: l}), &httplimit.Reporter{Style: httplimit.HeadersLegacy}
		for _, s := range steps {
			at, err := time.Parse(time.RFC3339, s.at)
			require.NoError(t, err)
			clock.Set(at)
			l.Reset("192.0.2.1")
			got := record(h, "192.0.2.1:1", "/").Header()
			assert.Equal(t, fmt.Sprintf(`"default";q=9;w=%d`, s.window), got.Get("RateLimit-Policy"), s.at)
			assert.Equal(t, fmt.Sprintf(`"default";r=8;t=%d`, s.left), got.Get("RateLimit"), s.at)
			denial := headersOf(legacy, l, l.Take("192.0.2.1", 9))
			assert.Equal(t, strconv.Itoa(s.left), denial["Retry-After"], s.at)
			assert.Equal(t, strconv.FormatInt(at.Unix()+int64(s.left), 10), denial["X-Ratelimit-Reset"], s.at)
		}
	}
}

// fixedRules is a backend that has any rules at all.
type fixedRules struct {
	weir.Backend
	rules []weir.Rule
}

func (b fixedRules) Rules() []weir.Rule { return b.rules }

func TestPolicyArithmeticIsExact(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	number := func() int64 { return max(random.Int64()>>random.IntN(63), 1) }
	var p httplimit.Reporter
	for range 5000 {
		r := weir.TokenBucket(number(), time.Duration(number()), number())
		got := headersOf(&p, fixedRules{rules: []weir.Rule{r}}, weir.Decision{Allowed: true, Limit: r.Burst})["Ratelimit-Policy"]
		if r.Validate() != nil {
			require.Regexp(t, `^"default";q=\d{1,15}(;w=[1-9]\d{0,14})?$`, got)
			continue
		}
		period, scale := big.NewInt(int64(r.Period)), new(big.Int).Mul(big.NewInt(r.Limit), big.NewInt(1e9))
		w := new(big.Int).Mul(big.NewInt(r.Burst), period)
		w.Sub(w, big.NewInt(1)).Div(w, scale).Add(w, big.NewInt(1))
		q := new(big.Int).Mul(w, scale)
		require.Equal(t, fmt.Sprintf(`"default";q=%d;w=%d`, min(q.Div(q, period).Int64(), 1e15-1), w), got, r)
	}
}

func TestTransportPacesEachRequestByItsPlan(t *testing.T) {
	const tenants = 1000
	upstream := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer upstream.Close()
	l, _ := limiterOf(t, "1/day token")
	plans := map[string]*weir.Limiter{}
	for i := 2; i <= tenants; i++ {
		plans["/"+strconv.Itoa(i)] = planOf(t, l, weir.TokenBucket(1, time.Duration(i)*24*time.Hour/10, 1)).(*weir.Limiter)
	}
	transport, err := httplimit.NewTransport(httplimit.TransportConfig{
		Backend: l, Key: httplimit.Path, Base: upstream.Client().Transport,
		Plan: func(r *http.Request) weir.Backend { return plans[r.URL.Path] },
	})
	require.NoError(t, err)
	client := &http.Client{Transport: transport, Timeout: time.Minute}
	for i := 1; i <= tenants; i++ {
		want := time.Duration(i) * 24 * time.Hour / 10
		if i == 1 {
			want = 24 * time.Hour // it has no plan
		}
		get := func() error {
			res, err := client.Get(upstream.URL + "/" + strconv.Itoa(i))
			if err != nil {
				return err
			}
			return res.Body.Close()
		}
		require.NoError(t, get())
		var wait *weir.WaitError
		require.ErrorAs(t, get(), &wait)
		require.Equal(t, want, wait.Decision.RetryAfter)
	}
}

func TestTransportPausesThePlanThatItCharged(t *testing.T) {
	l, _ := limiterOf(t, "1/s")
	other, _ := limiterOf(t, "1/s")
	transport, err := httplimit.NewTransport(httplimit.TransportConfig{
		Backend: l, Base: new(outboundStub), Plan: func(*http.Request) weir.Backend { return other },
	})
	require.NoError(t, err)
	res, err := (&http.Client{Transport: transport}).Get("http://example.test/?429=7")
	require.NoError(t, err)
	require.NoError(t, res.Body.Close())
	assert.Equal(t, 7*time.Second, other.Peek("example.test", 1).RetryAfter)
	assert.Zero(t, l.Len())
}

func BenchmarkHeaders(b *testing.B) {
	for _, count := range []int{1, 5000} {
		b.Run("plans="+strconv.Itoa(count), func(b *testing.B) {
			l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.PerSecond(1, 1)}, SweepInterval: -1})
			require.NoError(b, err)
			plans := make([]weir.Backend, count)
			for i := range plans {
				plans[i] = planOf(b, l, weir.TokenBucket(int64(i+1), time.Minute, 1))
			}
			var p httplimit.Reporter
			d := l.Peek("a", 1)
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				d.UnixNano += 100
				p.Headers(plans[i%count], d, func(string, string) {})
			}
		})
	}
}
