package kvlimit

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/weirtest"
)

// windowStart begins both windows. The keys are those of sampleIP and agent "a" then.
var windowStart = time.UnixMilli(1700000400000)

const (
	sampleIP        = "203.0.113.9"
	sampleMinuteKey = "rl:203.0.113.9:e40c292c:m:28333340"
	sampleTenKey    = "rl:203.0.113.9:e40c292c:t:2833334"
)

type recordedPut struct {
	Key, Value string
	TTL        int `json:"ttl_s"`
}

// mapStore is a Store that records its calls.
type mapStore struct {
	mu     sync.Mutex
	values map[string]string
	stale  map[string]string // read in place of values, if not nil
	gets   int
	puts   []recordedPut
	before func(ctx context.Context, op, key string) error
}

func (s *mapStore) Get(ctx context.Context, key string) (string, bool, error) {
	if s.before != nil {
		if err := s.before(ctx, "get", key); err != nil {
			return "", false, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gets++
	from := s.values
	if s.stale != nil {
		from = s.stale
	}
	value, found := from[key]
	return value, found, nil
}

func (s *mapStore) Put(ctx context.Context, key, value string, ttl time.Duration) error {
	if s.before != nil {
		if err := s.before(ctx, "put", key); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.values == nil {
		s.values = map[string]string{}
	}
	s.values[key] = value
	s.puts = append(s.puts, recordedPut{key, value, int(ttl / time.Second)})
	return nil
}

// limiterFor stops the clock at windowStart, unless c has one.
func limiterFor(t *testing.T, c Config) *Limiter {
	t.Helper()
	if c.Clock == nil {
		c.Clock = weirtest.NewClock(windowStart)
	}
	l, err := New(c)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, l.Close()) })
	return l
}

// waitOf returns the RetryAfterSeconds of a call from sampleIP.
func waitOf(t *testing.T, l *Limiter, ua string) int {
	t.Helper()
	r, err := l.Check(t.Context(), sampleIP, ua)
	require.NoError(t, err)
	require.Equal(t, r.RetryAfterSeconds == 0, r.Allowed)
	return r.RetryAfterSeconds
}

func limitOf(n int) *int { return &n }
