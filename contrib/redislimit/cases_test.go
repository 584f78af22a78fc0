package redislimit_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/weirtest"
)

func TestKnownTraps(t *testing.T) {
	t.Parallel()
	s, ctx := startRedis(t), t.Context()

	t.Run("AllDigitsOfTheTime", func(t *testing.T) {
		clock := new(weirtest.Clock)
		clock.Set(time.UnixMicro(1_800_000_000_000_001))
		l := s.dial(t, clock, weir.TokenBucket(1, time.Second, 1))
		require.True(t, take(t, l, "digits", 1).Allowed)
		clock.Advance(999_999 * time.Microsecond)
		require.Equal(t, time.Microsecond, take(t, l, "digits", 1).RetryAfter)
	})
	t.Run("LogEntriesOfOneInstant", func(t *testing.T) {
		l := s.dial(t, new(weirtest.Clock), weir.SlidingLog(3, time.Minute))
		for range 3 {
			require.True(t, take(t, l, "instant", 1).Allowed)
		}
		require.Equal(t, time.Minute, take(t, l, "instant", 1).RetryAfter)
	})
	t.Run("ScriptFlushed", func(t *testing.T) {
		for name, connect := range clients {
			l := connect(t, s.addr, false).must(t, threePerMinute())
			take(t, l, "a", 1)
			require.NoError(t, s.ScriptFlush(ctx).Err())
			require.EqualValues(t, 1, take(t, l, "a", 1).Remaining, name)
		}
	})
	t.Run("Expiry", func(t *testing.T) {
		for _, rule := range []weir.Rule{
			weir.TokenBucket(10, time.Second, 1), weir.TokenBucket(1, 1500*time.Millisecond, 1), weir.LeakyBucket(1, time.Hour, 1),
			weir.FixedWindow(1, time.Hour), weir.SlidingWindow(1, time.Hour), weir.SlidingLog(1, time.Hour),
		} {
			require.NoError(t, s.FlushAll(ctx).Err())
			d := take(t, s.dial(t, nil, rule), "a", 1)
			expiry, err := s.Do(ctx, "PEXPIRETIME", nameOf("a")).Int64()
			require.NoError(t, err)
			lapse := d.Time().Add(d.ResetAfter)
			if expiry != -2 || time.Now().Before(lapse) { // unless it is rightly gone
				require.WithinRange(t, time.UnixMilli(expiry), lapse, lapse.Add(1001*time.Millisecond), rule)
			}
		}
		clock := new(weirtest.Clock)
		l := s.dial(t, clock, weir.TokenBucket(1, 1500*time.Millisecond, 1))
		take(t, l, "b", 1)
		require.Greater(t, s.PTTL(ctx, nameOf("b")).Val(), time.Duration(0))
		clock.Advance(1200 * time.Millisecond)
		require.Equal(t, 300*time.Millisecond, take(t, l, "b", 1).RetryAfter)
	})
	t.Run("ServerTime", func(t *testing.T) {
		rule := weir.TokenBucket(1, 10*time.Second, 1)
		x, y, before := s.dial(t, nil, rule), s.dial(t, nil, rule), s.stat(t, "cmdstat_time:calls=")
		first, second := take(t, x, "time", 1), take(t, y, "time", 1)
		require.True(t, first.Allowed)
		require.Equal(t, first.Time().Add(10*time.Second), second.Time().Add(second.RetryAfter))
		take(t, s.dial(t, new(weirtest.Clock), rule), "own", 1)
		require.Equal(t, before+2, s.stat(t, "cmdstat_time:calls="), "only limiters with no Clock ask the server")
	})
	t.Run("ServerTimeStepsBack", func(t *testing.T) {
		ahead := new(weirtest.Clock) // writes what the server would have, before it lost a day
		ahead.Set(time.Now().Add(24 * time.Hour))
		for a := range weir.AlgorithmSlidingLog + 1 {
			take(t, s.dial(t, ahead, hourly(a, 2)), "back", 1)
			l := s.dial(t, nil, hourly(a, 2))
			require.True(t, take(t, l, "back", 1).Allowed, a)
			require.Greater(t, take(t, l, "back", 1).RetryAfter, 23*time.Hour, a)
			require.NoError(t, l.ResetContext(ctx, "back"))
		}
	})
	t.Run("DenialWritesNothing", func(t *testing.T) {
		for algorithm := range weir.AlgorithmSlidingLog + 1 {
			clock, rule := new(weirtest.Clock), hourly(algorithm, 2)
			l, key := s.dial(t, clock, rule), algorithm.String()
			take(t, l, key, 2)
			clock.Advance(time.Second)
			before := s.stat(t, "rdb_changes_since_last_save:")
			require.Positive(t, before)
			require.False(t, take(t, l, key, 1).Allowed)
			require.False(t, take(t, l, "new", 3).Allowed)
			require.True(t, take(t, l, "new", 0).Allowed)
			require.Equal(t, before, s.stat(t, "rdb_changes_since_last_save:"), rule)
		}
	})
}

func threePerMinute() redislimit.Config {
	return redislimit.Config{Rules: []weir.Rule{weir.FixedWindow(3, time.Minute)}, Clock: new(weirtest.Clock), Prefix: newPrefix()}
}

// A proxy stands before a server, and can lose or hold the replies to scripts.
type proxy struct {
	addr string
	lose atomic.Bool  // cut the connection in place of the next one
	hold sync.RWMutex // they wait while it is locked
}

func startProxy(t *testing.T, s *server) *proxy {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	p := &proxy{addr: l.Addr().String()}
	go func() {
		for client, err := l.Accept(); err == nil; client, err = l.Accept() {
			go p.serve(client, s.addr)
		}
	}()
	return p
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(b []byte) (int, error) { return f(b) }

func (p *proxy) serve(client net.Conn, addr string) {
	defer client.Close()
	upstream, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	var script atomic.Bool
	go func() {
		defer upstream.Close()
		_, _ = io.Copy(writerFunc(func(b []byte) (int, error) {
			if bytes.Contains(b, []byte("EVALSHA")) {
				script.Store(true)
			}
			return upstream.Write(b)
		}), client)
	}()
	_, _ = io.Copy(writerFunc(func(b []byte) (int, error) {
		if b[0] == '$' && script.Swap(false) {
			p.hold.RLock()
			defer p.hold.RUnlock()
			if p.lose.Swap(false) {
				return 0, io.EOF
			}
		}
		return client.Write(b)
	}), upstream)
}

func TestFaults(t *testing.T) {
	t.Parallel()
	t.Run("Server", func(t *testing.T) { faults(t, startProxy(t, startRedis(t)), false) })
	t.Run("Cluster", func(t *testing.T) {
		var p *proxy
		startCluster(t, 1, func(s *server) {
			p = startProxy(t, s)
			_, port, _ := net.SplitHostPort(p.addr)
			require.NoError(t, s.ConfigSet(t.Context(), "cluster-announce-port", port).Err())
		})
		faults(t, p, true)
	})
}

func faults(t *testing.T, p *proxy, cluster bool) {
	for name, connect := range clients {
		t.Run(name+"/LostReply", func(t *testing.T) {
			l := connect(t, p.addr, cluster).must(t, threePerMinute())
			take(t, l, "warm", 1)
			p.lose.Store(true)
			_, err := l.TakeContext(t.Context(), "a", 1)
			require.Error(t, err)
			require.False(t, p.lose.Load())
			require.EqualValues(t, 1, take(t, l, "a", 1).Remaining)
		})
		t.Run(name+"/Deadline", func(t *testing.T) {
			l := connect(t, p.addr, cluster).must(t, threePerMinute())
			take(t, l, "warm", 1)
			p.hold.Lock()
			for range 4 {
				began := time.Now()
				ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
				_, err := l.TakeContext(ctx, "a", 1)
				cancel()
				assert.ErrorIs(t, err, context.DeadlineExceeded)
				assert.Less(t, time.Since(began), 3*time.Second, "go-redis alone would wait 5 s")
			}
			p.hold.Unlock()
			require.Eventually(t, func() bool {
				_, err := l.PeekContext(t.Context(), "b", 1)
				return err == nil
			}, 10*time.Second, time.Millisecond)
		})
	}
}

// Dial finds a Cluster. A client that takes it for one server has its batch
// refused, and goes on one call at a time.
func TestKeysInDifferentClusterSlotsAreDecided(t *testing.T) {
	t.Parallel()
	s := startCluster(t, 1, nil)[0]
	rules := []weir.Rule{weir.FixedWindow(1, time.Minute), weir.FixedWindow(5, time.Hour)}
	rush := func(l *redislimit.Limiter, round string) {
		var wg sync.WaitGroup
		for _, key := range []string{"a", "}a", "{a}b", "", "{", "{}", "b", "c"} {
			wg.Go(func() {
				for _, want := range []bool{true, false} {
					d, err := l.TakeContext(t.Context(), key+round, 1)
					assert.NoError(t, err)
					assert.Equal(t, want, d.Allowed, key)
				}
			})
		}
		wg.Wait()
	}
	const refusals = "errorstat_CROSSSLOT:count="
	rush(s.dial(t, new(weirtest.Clock), rules...), "")
	require.Zero(t, s.stat(t, refusals))
	for _, connect := range clients {
		l := connect(t, s.addr, false).must(t, redislimit.Config{Prefix: "weir", Rules: rules, Clock: new(weirtest.Clock)})
		for before, round := s.stat(t, refusals), 0; s.stat(t, refusals) == before; round++ {
			require.Less(t, round, 1000, "no batch was formed")
			rush(l, newPrefix())
		}
	}
}
