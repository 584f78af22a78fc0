package bench

import (
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/puzpuzpuz/xsync/v4"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/weir/weir"
)

// Each of these reports whether its call went as its name says, so a run fails if a
// reservation that should queue acts at once, or the reverse.
var reserveContestants = []contestant{
	{"weir-take", func(tb testing.TB, q quota) allowFunc {
		l := openWeir(tb, q.config(weir.Config{}))
		return func(key string) bool { return l.Take(key, 1).Allowed }
	}},
	{"weir-reserve-now", weirReserving(false)},
	{"rate-reserve-now", rateReserving(false)},
	{"weir-reserve-queued", weirReserving(true)},
	{"rate-reserve-queued", rateReserving(true)},
	{"weir-acquire-release", func(tb testing.TB, _ quota) allowFunc {
		// Every core may be on one key at once. A run makes far more calls than this on
		// each key, so it fails if units are not released.
		l := openWeir(tb, weir.Config{Rules: []weir.Rule{weir.Concurrency(int64(max(20, runtime.NumCPU())), time.Hour)}})
		return func(key string) bool {
			d := l.Take(key, 1)
			l.Settle(key, d, -1)
			return d.Allowed
		}
	}},
}

// backlogged is the quota under which reservations queue. Each key starts with
// backlog bursts reserved, and so with ten minutes' queue.
var backlogged = quota{keys: thousand.keys, limit: 100, period: 10 * time.Second}

const backlog = 61

func weirReserving(queued bool) func(testing.TB, quota) allowFunc {
	return func(tb testing.TB, q quota) allowFunc {
		if queued {
			q = backlogged
		}
		l := openWeir(tb, q.config(weir.Config{}))
		if queued {
			for _, key := range slices.Repeat(ipv4Keys(q.keys), backlog) {
				r := l.Reserve(key, int64(q.limit), weir.Never)
				require.True(tb, r.OK())
			}
		}
		return func(key string) bool {
			r := l.Reserve(key, 1, weir.Never)
			return r.OK() && (r.Delay() > 0) == queued
		}
	}
}

// The peer reads the clock once, as weir does. Reserve().Delay() would read it twice.
func rateReserving(queued bool) func(testing.TB, quota) allowFunc {
	return func(_ testing.TB, q quota) allowFunc {
		if queued {
			q = backlogged
		}
		limiters := xsync.NewMap[string, *rate.Limiter]()
		for _, key := range ipv4Keys(q.keys) {
			l := q.newRateLimiter()
			for i := 0; queued && i < backlog; i++ {
				l.ReserveN(time.Now(), q.limit)
			}
			limiters.Store(key, l)
		}
		return func(key string) bool { return reservesAs(limiters, key, queued) }
	}
}

// reservesAs is apart because ReserveN allocates when it is called from the closure above.
func reservesAs(limiters *xsync.Map[string, *rate.Limiter], key string, queued bool) bool {
	l, _ := limiters.Load(key)
	now := time.Now()
	r := l.ReserveN(now, 1)
	return r.OK() && (r.DelayFrom(now) > 0) == queued
}

// BenchmarkReserve times Reserve, and an acquire with its release, on 1,000 keys. They
// take alternate turns with Take and with x/time/rate's reservations, on one core and on
// all. Each iteration is one round, and prints its own samples. Run it with
// -benchtime 10x, and read it with `benchstat -col /limiter`.
func BenchmarkReserve(b *testing.B) {
	cores := runtime.GOMAXPROCS(0)
	defer runtime.GOMAXPROCS(cores)
	c := &comparison{TB: b, cores: slices.Compact([]int{1, cores})}
	w := workload{name: "1k-reserve", quota: thousand.quota}
	keys, calls := w.generate()
	for round := 0; b.Loop(); round++ {
		c.round(w, rotated(reserveContestants, round), keys, calls)
	}
	b.ReportMetric(0, "ns/op") // the length of a round is not a result
}

// The peer's Reservation stays off the heap only if ReserveN is inlined, and an
// allocation there would flatter weir.
func TestReserveContestantsDoNotAllocate(t *testing.T) {
	keys, _ := thousand.generate()
	for _, e := range reserveContestants {
		call := thousand.prepare(t, e, keys)
		require.Zero(t, testing.AllocsPerRun(100, func() { call(keys[0]) }), e.name)
	}
}
