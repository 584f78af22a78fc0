package bench

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/puzpuzpuz/xsync/v4"
	"golang.org/x/time/rate"
)

// No peer has a joint call, a month or a settlement, so these are put together as a user in a
// hurry for speed would: one record for each tenant, one lookup and one reading of the clock. They
// never forget a tenant, report no remaining quota, and leak a stream that is not released.

// A monthCount is a calendar month's units. Its owner's lock guards it.
type monthCount struct {
	ends int64 // in Unix seconds
	used int64
}

func (m *monthCount) has(now time.Time, n, limit int64) bool {
	if now.Unix() >= m.ends {
		y, month, _ := now.UTC().Date()
		*m = monthCount{ends: time.Date(y, month+1, 1, 0, 0, 0, 0, time.UTC).Unix()}
	}
	return m.used+n <= limit
}

// A handBucket is the arithmetic of GCRA for a bucket of so many units that refills in a year.
type handBucket struct{ unit, depth int64 }

func newHandBucket(n int64) handBucket { return handBucket{int64(year) / n, int64(year) / n * n} }

func (b handBucket) add(tat, now, n int64) (next int64, fits bool) {
	next = max(tat, now) + n*b.unit
	return next, next-now <= b.depth
}

func recordOf[T handTenant | rateTenant | handQuota | rateQuota](m *xsync.Map[string, *T], key string, fresh func() *T) *T {
	record, ok := m.Load(key)
	if !ok {
		record, _ = m.LoadOrStore(key, fresh())
	}
	return record
}

type handTenant struct {
	sync.Mutex
	requests, tokens, streams int64
	month                     monthCount
}

func newGatewayByHand(_ testing.TB, limits gatewayLimits) gatewayFunc {
	start, tenants := time.Now(), xsync.NewMap[string, *handTenant]()
	requests, tokens, shared := newHandBucket(limits.requests), newHandBucket(limits.tokens), newHandBucket(limits.ceiling)
	var ceiling atomic.Int64
	takeCeiling := func(now int64) bool {
		for {
			old := ceiling.Load()
			if next, fits := shared.add(old, now, estimate); !fits || ceiling.CompareAndSwap(old, next) {
				return fits
			}
		}
	}
	return func(key string, during func()) bool {
		t, since := recordOf(tenants, key, func() *handTenant { return new(handTenant) }), time.Since(start)
		t.Lock()
		nextRequests, hasRequest := requests.add(t.requests, int64(since), 1)
		nextTokens, hasTokens := tokens.add(t.tokens, int64(since), estimate)
		ok := hasRequest && hasTokens && t.month.has(start.Add(since), estimate, limits.month) && t.streams < limits.streams && takeCeiling(int64(since))
		if ok {
			t.requests, t.tokens, t.month.used, t.streams = nextRequests, nextTokens, t.month.used+estimate, t.streams+1
		}
		if t.Unlock(); !ok {
			return false
		}
		if during != nil {
			during()
		}
		t.Lock()
		t.tokens, t.month.used, t.streams = t.tokens-unused*tokens.unit, t.month.used-unused, t.streams-1
		t.Unlock()
		return true
	}
}

type rateTenant struct {
	sync.Mutex
	requests, tokens *rate.Limiter
	streams          int64
	month            monthCount
}

func yearlyLimiter(n int64) *rate.Limiter {
	return rate.NewLimiter(rate.Limit(float64(n)/year.Seconds()), int(min(n, int64(^uint(0)>>1))))
}

// newRateGateway has x/time/rate for the buckets. A negative cost gives units back.
func newRateGateway(_ testing.TB, limits gatewayLimits) gatewayFunc {
	tenants, ceiling := xsync.NewMap[string, *rateTenant](), yearlyLimiter(limits.ceiling)
	fresh := func() *rateTenant {
		return &rateTenant{requests: yearlyLimiter(limits.requests), tokens: yearlyLimiter(limits.tokens)}
	}
	take := func(t *rateTenant, now time.Time) bool {
		t.Lock()
		defer t.Unlock()
		if t.streams >= limits.streams || !t.month.has(now, estimate, limits.month) || !t.requests.AllowN(now, 1) {
			return false
		}
		if t.tokens.AllowN(now, estimate) {
			if ceiling.AllowN(now, estimate) {
				t.streams, t.month.used = t.streams+1, t.month.used+estimate
				return true
			}
			t.tokens.AllowN(now, -estimate)
		}
		t.requests.AllowN(now, -1)
		return false
	}
	return func(key string, during func()) bool {
		t := recordOf(tenants, key, fresh)
		if !take(t, time.Now()) {
			return false
		}
		if during != nil {
			during()
		}
		t.Lock()
		defer t.Unlock()
		t.streams, t.month.used = t.streams-1, t.month.used-unused
		return t.tokens.AllowN(time.Now(), -unused)
	}
}

type handQuota struct {
	sync.Mutex
	tat   int64
	month monthCount
}

func newBucketAndMonthByHand(testing.TB, quota) allowFunc {
	start, quotas := time.Now(), xsync.NewMap[string, *handQuota]()
	bucket := handBucket{unit: int64(time.Second / 100), depth: int64(2 * time.Second)}
	return func(key string) bool {
		q, since := recordOf(quotas, key, func() *handQuota { return new(handQuota) }), time.Since(start)
		q.Lock()
		defer q.Unlock()
		next, fits := bucket.add(q.tat, int64(since), 1)
		if fits = fits && q.month.has(start.Add(since), 1, 1_000_000); fits {
			q.tat, q.month.used = next, q.month.used+1
		}
		return fits
	}
}

type rateQuota struct {
	sync.Mutex
	bucket *rate.Limiter
	month  monthCount
}

func newRateAndMonth(testing.TB, quota) allowFunc {
	quotas := xsync.NewMap[string, *rateQuota]()
	return func(key string) bool {
		q, now := recordOf(quotas, key, func() *rateQuota { return &rateQuota{bucket: rate.NewLimiter(100, 200)} }), time.Now()
		q.Lock()
		defer q.Unlock()
		fits := q.month.has(now, 1, 1_000_000) && q.bucket.AllowN(now, 1)
		if fits {
			q.month.used++
		}
		return fits
	}
}
