package redislimit_test

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/internal/program"
)

// A switchboard is one address that leads each new connection to the server of
// the moment, as a DNS name or a load balancer does.
type switchboard struct {
	addr     string
	target   atomic.Pointer[server] // with none, new connections are closed at once
	accepted atomic.Int64
	open     atomic.Int64
	muted    atomic.Int64 // connections up to this number carry nothing, and stay open
	deaf     atomic.Int64 // connections up to this number carry no replies
	alone    atomic.Bool  // connections after the first carry nothing, and stay open
	prefix   atomic.Bool  // put "ERR " before the server's errors
	narrow   atomic.Bool  // make scripts pack numbers in 32 bits
}

func startSwitchboard(t *testing.T, target *server) *switchboard {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return startSwitchboardOn(t, l, target)
}

func startSwitchboardOn(t *testing.T, l net.Listener, target *server) *switchboard {
	t.Cleanup(func() { _ = l.Close() })
	b := &switchboard{addr: l.Addr().String()}
	b.target.Store(target)
	go func() {
		for client, err := l.Accept(); err == nil; client, err = l.Accept() {
			b.open.Add(1)
			go b.serve(client, b.accepted.Add(1))
		}
	}()
	return b
}

func (b *switchboard) serve(client net.Conn, number int64) {
	defer b.open.Add(-1)
	defer client.Close()
	target := b.target.Load()
	if target == nil {
		return
	}
	upstream, err := net.Dial("tcp", target.addr)
	if err != nil {
		return
	}
	carry := func(to, from net.Conn) {
		defer to.Close()
		buf := make([]byte, 1<<16)
		for n, err := from.Read(buf); err == nil; n, err = from.Read(buf) {
			data := buf[:n]
			if to == client && b.prefix.Load() {
				for _, code := range []string{"NOSCRIPT", "CROSSSLOT"} {
					data = bytes.ReplaceAll(data, []byte("-"+code), []byte("-ERR "+code))
				}
			}
			if to == upstream && b.narrow.Load() {
				data = bytes.ReplaceAll(data, []byte("'>I7'"), []byte("'>I4'"))
			}
			if number > b.muted.Load() && (number == 1 || !b.alone.Load()) && (to != client || number > b.deaf.Load()) {
				_, _ = to.Write(data)
			}
		}
	}
	go carry(upstream, client)
	carry(client, upstream)
}

// await polls on the test's own goroutine until done reports true.
func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for end := time.Now().Add(90 * time.Second); !done(); time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(end), "still waiting until %s", what)
	}
}

// takeTogether charges so many new keys at once.
func takeTogether(t *testing.T, l weir.Backend, callers int) {
	var wg sync.WaitGroup
	for range callers {
		wg.Go(func() {
			d, err := l.TakeContext(t.Context(), newPrefix(), 1)
			assert.NoError(t, err)
			assert.EqualValues(t, 2, d.Remaining)
		})
	}
	wg.Wait()
}

func TestErrorsThatARelayPrefixesAreRecognised(t *testing.T) {
	t.Parallel()
	s := startCluster(t, 1, nil)[0]
	b := startSwitchboard(t, s)
	b.prefix.Store(true)
	for name, connect := range clients {
		t.Run(name, func(t *testing.T) {
			l := connect(t, b.addr, false).must(t, threePerMinute())
			require.NoError(t, s.ScriptFlush(t.Context()).Err())
			require.EqualValues(t, 2, take(t, l, "a", 1).Remaining)

			const refusals = "errorstat_CROSSSLOT:count="
			before := s.stat(t, refusals)
			await(t, "a batch is refused", func() bool {
				takeTogether(t, l, 200)
				return s.stat(t, refusals) > before
			})
		})
	}
}

// The new connections never answer, so a call that was given to one fails.
func TestCallsOnGoRedisDoNotWaitForNewConnections(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	b := startSwitchboard(t, s)
	b.alone.Store(true)
	client := redis.NewClient(&redis.Options{Addr: b.addr, PoolSize: 10, ReadTimeout: 20 * time.Second})
	defer client.Close()
	l, err := redislimit.NewGoRedis(client, threePerMinute())
	require.NoError(t, err)
	take(t, l, "opens the first connection", 1)

	require.NoError(t, s.Do(t.Context(), "CLIENT", "PAUSE", 60_000, "WRITE").Err())
	var wg sync.WaitGroup
	wg.Go(func() { takeTogether(t, l, 256) })
	await(t, "more connections are being opened", func() bool { return b.accepted.Load() >= 4 })
	require.NoError(t, s.ClientUnpause(t.Context()).Err())
	wg.Wait()
}

// A stuckDialer lets one dial through, and holds the others until the test ends.
type stuckDialer struct {
	passes      int64 // the number of the dial that connects, from 1
	dials, held atomic.Int64
}

func (d *stuckDialer) limiter(t *testing.T, addr string) *redislimit.Limiter {
	client := redis.NewClient(&redis.Options{
		Addr: addr, PoolSize: 10, DialTimeout: time.Hour, ReadTimeout: time.Hour,
		Dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
			if d.dials.Add(1) == d.passes {
				return new(net.Dialer).DialContext(ctx, network, addr)
			}
			d.held.Add(1)
			<-t.Context().Done()
			return nil, t.Context().Err()
		},
	})
	t.Cleanup(func() { client.Close() })
	c := threePerMinute()
	c.DisableMigration = true // so that each dial is for a call
	l, err := redislimit.NewGoRedis(client, c)
	require.NoError(t, err)
	return l
}

func TestCallsOnGoRedisPassADialThatHangs(t *testing.T) {
	t.Parallel()
	d := &stuckDialer{passes: 2}
	l := d.limiter(t, startRedis(t).addr)
	go func() { _, _ = l.TakeContext(t.Context(), "stuck", 1) }()
	await(t, "the first dial hangs", func() bool { return d.held.Load() == 1 })

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	got, err := l.TakeContext(ctx, "a", 1)
	require.NoError(t, err)
	require.EqualValues(t, 2, got.Remaining)
}

func TestCloseEndsCallsThatWaitForAGoRedisConnection(t *testing.T) {
	t.Parallel()
	d := new(stuckDialer)
	l := d.limiter(t, program.FreeAddr(t))
	go func() { _, _ = l.TakeContext(t.Context(), "stuck", 1) }()
	await(t, "the first dial hangs", func() bool { return d.held.Load() == 1 })

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	queued := make(chan error)
	go func() {
		_, err := l.TakeContext(ctx, "a", 1)
		queued <- err
	}()
	await(t, "a ping dials for the queued call", func() bool { return d.held.Load() == 2 })
	require.NoError(t, l.Close())
	require.ErrorIs(t, <-queued, redislimit.ErrClosed)
}
