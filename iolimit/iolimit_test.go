package iolimit_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/iolimit"
)

var errBroken = errors.New("broken")

func newLimiter(t *testing.T, rules ...weir.Rule) *weir.Limiter {
	l, err := weir.New(weir.Config{Rules: rules, SweepInterval: -1})
	require.NoError(t, err)
	return l
}

func noise(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// plain is a backend with no queue, which fails while err is set.
type plain struct {
	weir.Backend
	err error
}

func (p *plain) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	if p.err != nil {
		return weir.Decision{}, p.err
	}
	return p.Backend.TakeContext(ctx, key, n)
}

// A mover passes data through a limit on one key, and returns what came out.
type mover func(ctx context.Context, b weir.Backend, key string, data []byte) ([]byte, error)

func read(ctx context.Context, b weir.Backend, key string, data []byte) ([]byte, error) {
	out := make([]byte, len(data))
	n, err := io.ReadFull(iolimit.NewReader(ctx, bytes.NewReader(data), b, key), out)
	return out[:n], err
}

func write(ctx context.Context, b weir.Backend, key string, data []byte) ([]byte, error) {
	var out bytes.Buffer
	n, err := iolimit.NewWriter(ctx, &out, b, key).Write(data)
	if n != out.Len() {
		return nil, errors.New("Write miscounted")
	}
	return out.Bytes(), err
}

func bothWays(t *testing.T, test func(*testing.T, mover)) {
	for name, move := range map[string]mover{"read": read, "write": write} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, move) }) })
	}
}

func TestRate(t *testing.T) {
	// 16,000 bytes at 1,600 a second, less what the rule lets out at the start.
	for text, seconds := range map[string][2]float64{
		"1600/s burst 160":       {9.9, 9.901},
		"1600/s leaky burst 160": {9.9, 10},
		"1600/s fixed":           {9, 9.001},
		"1600/s sliding":         {9, 10.7},
		"1600/s log":             {9, 9.001},
	} {
		rule, err := weir.ParseRule(text)
		require.NoError(t, err)
		for _, queued := range []bool{true, false} {
			bothWays(t, func(t *testing.T, move mover) {
				var b weir.Backend = newLimiter(t, weir.TokenBucket(1<<30, time.Second, 1<<30), rule)
				if !queued {
					b = &plain{Backend: b}
				}
				data, start := noise(16000), time.Now()
				got, err := move(t.Context(), b, "k", data)
				require.NoError(t, err)
				assert.Equal(t, data, got)
				took := time.Since(start).Seconds()
				assert.True(t, seconds[0] <= took && took <= seconds[1], "%s, queued %v: %v s", text, queued, took)
			})
		}
	}
}

func TestStreamsShareTheirKey(t *testing.T) {
	// Forty streams are more than the leaky bucket can queue.
	for _, rule := range []weir.Rule{weir.TokenBucket(1000, time.Second, 160), weir.LeakyBucket(1000, time.Second, 160)} {
		bothWays(t, func(t *testing.T, move mover) {
			l, start := newLimiter(t, rule), time.Now()
			var wg sync.WaitGroup
			for i := range 80 {
				wg.Go(func() {
					got, err := move(t.Context(), l, []string{"a", "b"}[i%2], noise(100))
					assert.NoError(t, err)
					assert.Equal(t, noise(100), got)
				})
			}
			wg.Wait()
			assert.InDelta(t, 3.92, time.Since(start).Seconds(), 0.081, rule.String())
		})
	}
}

func TestRulesChangeMeanwhile(t *testing.T) {
	bothWays(t, func(t *testing.T, move mover) {
		l, start := newLimiter(t, weir.TokenBucket(1000, time.Second, 1000)), time.Now()
		// A piece of 500 is asleep when the burst falls to 10.
		time.AfterFunc(100*time.Millisecond, func() { assert.NoError(t, l.SetRules(weir.TokenBucket(100, time.Second, 10))) })
		time.AfterFunc(2100*time.Millisecond, func() { assert.NoError(t, l.SetRules(weir.TokenBucket(1e6, time.Second, 1e6))) })
		got, err := move(t.Context(), l, "k", noise(5000))
		require.NoError(t, err)
		assert.Equal(t, noise(5000), got)
		assert.InDelta(t, 2.1, time.Since(start).Seconds(), 0.06)
	})
}

func TestContextEndsTheWait(t *testing.T) {
	bothWays(t, func(t *testing.T, move mover) {
		l, start := newLimiter(t, weir.TokenBucket(1, time.Second, 100)), time.Now()
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(3*time.Second, cancel)
		got, err := move(ctx, l, "k", noise(1000))
		assert.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, noise(100), got)
		assert.EqualValues(t, 3, l.Peek("k", 1).Remaining)

		ctx, cancel = context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		got, err = move(ctx, l, "k", noise(50))
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.Empty(t, got, "nothing passes unpaid")
		assert.Equal(t, 3*time.Second, time.Since(start))
	})
}

func TestContextEndsTheWaitForAFullQueue(t *testing.T) {
	bothWays(t, func(t *testing.T, move mover) {
		l := newLimiter(t, weir.LeakyBucket(1, time.Hour, 1))
		l.Allow("k")
		go func() { _ = l.Wait(t.Context(), "k", 1) }()
		synctest.Wait()
		require.ErrorIs(t, l.Wait(t.Context(), "k", 1), weir.ErrQueueFull)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err := move(ctx, l, "k", noise(1))
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.NoError(t, ctx.Err(), "it fails at once")
		ctx, cancel = context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		_, err = move(ctx, l, "k", noise(1))
		assert.ErrorIs(t, err, context.Canceled)
	})
}

func TestShortReadsCostTheirLength(t *testing.T) {
	l := newLimiter(t, weir.TokenBucket(1, time.Hour, 1000))
	got, err := io.ReadAll(iolimit.NewReader(t.Context(), iotest.OneByteReader(bytes.NewReader(noise(7))), l, "k"))
	require.NoError(t, err)
	assert.Equal(t, noise(7), got)
	assert.EqualValues(t, 993, l.Peek("k", 1).Remaining)
}

func TestReaderContract(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter(t, weir.TokenBucket(100, time.Second, 1))
		assert.NoError(t, iotest.TestReader(iolimit.NewReader(t.Context(), bytes.NewReader(noise(300)), l, "k"), noise(300)))
	})
}

func TestReaderLosesNothingToAnOutage(t *testing.T) {
	l := newLimiter(t, weir.TokenBucket(1, time.Hour, 1000))
	b := &plain{Backend: l, err: errBroken}
	source := iotest.DataErrReader(io.MultiReader(bytes.NewReader(noise(30)), iotest.ErrReader(io.ErrClosedPipe)))
	r := iolimit.NewReader(t.Context(), source, b, "k")
	for range 2 {
		n, err := r.Read(make([]byte, 100))
		assert.Zero(t, n)
		assert.ErrorIs(t, err, errBroken)
	}
	b.err = nil
	got, err := io.ReadAll(iotest.OneByteReader(r))
	assert.ErrorIs(t, err, io.ErrClosedPipe)
	assert.Equal(t, noise(30), got)
	assert.EqualValues(t, 970, l.Peek("k", 1).Remaining)
}

// stingy accepts three bytes of a write.
type stingy struct{ err error }

func (s stingy) Write([]byte) (int, error) { return 3, s.err }

func TestShortWritesAreGivenBack(t *testing.T) {
	for dest, want := range map[stingy]error{{}: io.ErrShortWrite, {errBroken}: errBroken} {
		l := newLimiter(t, weir.TokenBucket(1, time.Hour, 1000))
		n, err := iolimit.NewWriter(t.Context(), dest, l, "k").Write(noise(100))
		assert.Equal(t, 3, n)
		assert.ErrorIs(t, err, want)
		assert.EqualValues(t, 997, l.Peek("k", 1).Remaining)
	}
}

func TestNoBackendIsAnError(t *testing.T) {
	bothWays(t, func(t *testing.T, move mover) {
		for _, b := range []weir.Backend{nil, (*weir.Limiter)(nil)} {
			_, err := move(t.Context(), b, "k", noise(1))
			assert.ErrorContains(t, err, "backend is nil")
		}
	})
}
