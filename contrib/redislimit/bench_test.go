package redislimit_test

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
)

// BenchmarkTake has 64 callers take from 1,000 keys, by the server's clock.
func BenchmarkTake(b *testing.B) {
	s := startRedis(b)
	bucket, fixed := weir.TokenBucket(100, time.Second, 1e6), weir.FixedWindow(1e6, time.Minute)
	for _, c := range []struct {
		name, client string
		rules        []weir.Rule
		singly       bool
	}{
		{"bucket", "valkey-go", []weir.Rule{bucket}, false},
		{"bucket", "go-redis", []weir.Rule{bucket}, false},
		{"unbatched", "valkey-go", []weir.Rule{bucket}, true},
		{"fixed", "valkey-go", []weir.Rule{fixed}, false},
		{"sliding", "valkey-go", []weir.Rule{weir.SlidingWindow(1e6, time.Minute)}, false},
		{"log", "valkey-go", []weir.Rule{weir.SlidingLog(1e6, time.Minute)}, false},
		{"stacked", "valkey-go", []weir.Rule{bucket, fixed}, false},
	} {
		b.Run(c.name+"/"+c.client, func(b *testing.B) {
			l := clients[c.client](b, s.addr, false).must(b, redislimit.Config{Rules: c.rules, Prefix: newPrefix(), DisableBatching: c.singly})
			var next atomic.Int64
			var callers sync.WaitGroup
			b.ResetTimer()
			for range 64 {
				callers.Go(func() {
					for i := next.Add(1); i <= int64(b.N); i = next.Add(1) {
						if d, err := l.TakeContext(context.Background(), strconv.FormatInt(i%1000, 10), 1); !d.Allowed {
							b.Error(d, err)
							return
						}
					}
				})
			}
			callers.Wait()
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "decisions/s")
		})
	}
}
