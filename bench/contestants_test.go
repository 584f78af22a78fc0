package bench

import (
	"context"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-chi/httprate"
	"github.com/puzpuzpuz/xsync/v4"
	"github.com/sethvargo/go-limiter/memorystore"
	"github.com/stretchr/testify/require"
	"github.com/throttled/throttled/v2"
	"github.com/throttled/throttled/v2/store/memstore"
	ulule "github.com/ulule/limiter/v3"
	ululememory "github.com/ulule/limiter/v3/drivers/store/memory"
	"golang.org/x/time/rate"

	"github.com/weir/weir"
)

// A quota lets each of a number of keys make limit calls per period, all at
// once if it likes. Every contestant can express that.
type quota struct {
	keys, limit int
	period      time.Duration
}

// An allowFunc decides one call. It is safe for concurrent use.
type allowFunc func(key string) bool

// A contestant builds a limiter that lives until tb ends.
type contestant struct {
	name  string
	build func(tb testing.TB, q quota) allowFunc
}

// The report takes any name that begins with "weir" for a variant of weir, and
// the others for peers. Peers run with their background cleaning off.
var contestants = []contestant{
	{"weir", newWeir(weir.Config{})},
	{"weir-no-tsc", newWeir(weir.Config{DisableTSC: true})},
	{"by-hand", newByHand},
	{"sethvargo", newSethvargo},
	{"rate-xsync", newRateXsync},
	{"rate-mutex", newRateMutex},
	{"throttled", newThrottled},
	{"ulule", newUlule},
	{"httprate", newHTTPRate},
}

func (c contestant) isPeer() bool { return !strings.HasPrefix(c.name, "weir") }

func newWeir(base weir.Config) func(testing.TB, quota) allowFunc {
	return func(tb testing.TB, q quota) allowFunc { return openWeir(tb, q.config(base)).Allow }
}

// config returns c with the quota's rule, and room for its keys.
func (q quota) config(c weir.Config) weir.Config {
	c.Rules = []weir.Rule{weir.TokenBucket(int64(q.limit), q.period, int64(q.limit))}
	// Only a table that is at most half full is sure to evict nothing.
	const defaultMaxKeys = 1 << 20
	if 2*q.keys > defaultMaxKeys {
		c.MaxKeys = 2 * q.keys
	}
	return c
}

func openWeir(tb testing.TB, c weir.Config) *weir.Limiter {
	l, err := weir.New(c)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, l.Close()) })
	return l
}

// newByHand is the fastest limiter that a user would write: GCRA on one atomic word for
// each key, in an xsync.Map. It rounds the rate, and never forgets a key.
func newByHand(_ testing.TB, q quota) allowFunc {
	start, buckets := time.Now(), xsync.NewMap[string, *atomic.Int64]()
	unit := int64(q.period) / int64(q.limit)
	depth := unit * int64(q.limit)
	return func(key string) bool {
		tat, ok := buckets.Load(key)
		if !ok {
			tat, _ = buckets.LoadOrStore(key, new(atomic.Int64))
		}
		for now := int64(time.Since(start)); ; {
			old := tat.Load()
			next := max(old, now) + unit
			if next-now > depth {
				return false
			}
			if tat.CompareAndSwap(old, next) {
				return true
			}
		}
	}
}

func newSethvargo(tb testing.TB, q quota) allowFunc {
	store, err := memorystore.New(&memorystore.Config{Tokens: uint64(q.limit), Interval: q.period, DisablePurge: true})
	require.NoError(tb, err)
	ctx := context.Background()
	return func(key string) bool {
		_, _, _, ok, err := store.Take(ctx, key)
		if err != nil {
			tb.Error(err)
		}
		return ok
	}
}

func (q quota) newRateLimiter() *rate.Limiter {
	return rate.NewLimiter(rate.Limit(float64(q.limit)/q.period.Seconds()), q.limit)
}

func newRateXsync(_ testing.TB, q quota) allowFunc {
	limiters := xsync.NewMap[string, *rate.Limiter]()
	return func(key string) bool {
		l, ok := limiters.Load(key)
		if !ok {
			l, _ = limiters.LoadOrStore(key, q.newRateLimiter())
		}
		return l.Allow()
	}
}

func newRateMutex(_ testing.TB, q quota) allowFunc {
	var mu sync.RWMutex
	limiters := map[string]*rate.Limiter{}
	return func(key string) bool {
		mu.RLock()
		l := limiters[key]
		mu.RUnlock()
		if l == nil {
			mu.Lock()
			if l = limiters[key]; l == nil {
				l = q.newRateLimiter()
				limiters[key] = l
			}
			mu.Unlock()
		}
		return l.Allow()
	}
}

func newThrottled(tb testing.TB, q quota) allowFunc {
	// With no bound the store is a plain map, which spares it an LRU list.
	store, err := memstore.NewCtx(0)
	require.NoError(tb, err)
	l, err := throttled.NewGCRARateLimiterCtx(store, throttled.RateQuota{
		MaxRate:  throttled.PerDuration(q.limit, q.period),
		MaxBurst: q.limit - 1, // it admits one more than its burst
	})
	require.NoError(tb, err)
	// By default a call on a contended key fails after ten attempts.
	l.SetMaxCASAttemptsLimit(math.MaxInt)
	ctx := context.Background()
	return func(key string) bool {
		limited, _, err := l.RateLimitCtx(ctx, key, 1)
		if err != nil {
			tb.Error(err)
		}
		return !limited
	}
}

func newUlule(tb testing.TB, q quota) allowFunc {
	store := ululememory.NewStoreWithOptions(ulule.StoreOptions{})
	l := ulule.New(store, ulule.Rate{Limit: int64(q.limit), Period: q.period})
	ctx := context.Background()
	return func(key string) bool {
		state, err := l.Get(ctx, key)
		if err != nil {
			tb.Error(err)
		}
		return !state.Reached
	}
}

// newHTTPRate drives httprate's counter as its middleware does, with a mutex
// around check and increment, but without the headers and with one reading of
// the clock instead of two.
func newHTTPRate(tb testing.TB, q quota) allowFunc {
	var mu sync.Mutex
	counter := httprate.NewLocalLimitCounter(q.period)
	start := time.Now()
	offset := start.Sub(start.Truncate(q.period))
	return func(key string) bool {
		now := time.Now().UTC()
		window := now.Add(-offset).Truncate(q.period).Add(offset)
		toCome := 1 - float64(now.Sub(window))/float64(q.period)

		mu.Lock()
		current, previous, err := counter.Get(key, window, window.Add(-q.period))
		ok := current+int(math.Round(float64(previous)*toCome)) < q.limit
		if ok && err == nil {
			err = counter.Increment(key, window)
		}
		mu.Unlock()
		if err != nil {
			tb.Error(err)
		}
		return ok
	}
}
