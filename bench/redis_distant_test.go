package bench

import (
	"bytes"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

// startDelay returns the address of a relay to target that holds each reply back for a time.
func startDelay(tb testing.TB, target string, delay time.Duration) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", target)
			if err != nil {
				_ = client.Close()
				return
			}
			go forward(server, client, 0)
			go forward(client, server, delay)
		}
	}()
	return listener.Addr().String()
}

func forward(to, from net.Conn, delay time.Duration) {
	type piece struct {
		due  time.Time
		data []byte
	}
	pieces := make(chan piece, 1024)
	defer close(pieces)
	go func() {
		defer to.Close()
		for p := range pieces {
			time.Sleep(time.Until(p.due))
			_, _ = to.Write(p.data)
		}
	}()
	for buffer := make([]byte, 1<<16); ; {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		pieces <- piece{time.Now().Add(delay), bytes.Clone(buffer[:n])}
	}
}

// BenchmarkDistantServer has 1,000 callers use a default Guard over a server that is
// 20 ms away. It reports the median call in round trips, and the fallback's answers.
func BenchmarkDistantServer(b *testing.B) {
	const roundTrip, calls = 20 * time.Millisecond, 25
	for name, open := range map[string]backendFunc{"valkey-go": onValkeyGo, "go-redis": onGoRedis} {
		b.Run("client="+name, func(b *testing.B) {
			backend := open(b, startDelay(b, startRedis(b).addr, roundTrip), []weir.Rule{weir.TokenBucket(1e6, time.Second, 1e6)})
			_, err := backend.TakeContext(b.Context(), "loads the script", 1)
			require.NoError(b, err)
			guard, err := fleet.NewGuard(backend, fleet.GuardConfig{})
			require.NoError(b, err)
			defer guard.Close()
			var mu sync.Mutex
			var took []time.Duration
			fallbacks := 0
			for b.Loop() {
				var wg sync.WaitGroup
				for _, key := range ipv4Keys(1000) {
					wg.Go(func() {
						for range calls {
							start := time.Now()
							d, err := guard.TakeContext(b.Context(), key, 1)
							elapsed := time.Since(start)
							mu.Lock()
							if took = append(took, elapsed); err != nil || d.Fallback {
								fallbacks++
							}
							mu.Unlock()
						}
					})
				}
				wg.Wait()
			}
			slices.Sort(took)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(took[len(took)/2])/float64(roundTrip), "median-round-trips")
			b.ReportMetric(float64(fallbacks), "fallbacks")
		})
	}
}
