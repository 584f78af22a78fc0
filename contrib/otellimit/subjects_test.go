package otellimit_test

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

// oddName needs escaping in every format.
const oddName = `a"} é<b>`

// faulty has a different value for every figure, and cannot be reset.
type faulty struct{ weir.Backend }

func (faulty) Stats() weir.Stats {
	return weir.Stats{Keys: 11, Bytes: 12, Swept: 13, Evicted: 14, RefusedFull: 15, EvictedThrottled: 9}
}

func (faulty) Outage() (active bool, outages, fallbacks int64) { return true, 16, 17 }

func (faulty) Journal() (keys, bytes, dropped int64) { return 18, 19, 20 }

func (faulty) ResetContext(context.Context, string) error { return errors.New("down") }

// used returns a monitor of wrap(a limiter) that has allowed 2 calls, refused
// the rest, and made one refund.
func used(t *testing.T, c monitor.Config, calls int, wrap func(*weir.Limiter) weir.Backend) *monitor.Monitor {
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(2, 24*time.Hour, 2).Named(oddName)}, SweepInterval: -1})
	require.NoError(t, err)
	m, err := monitor.New(wrap(l), c)
	require.NoError(t, err)
	first, err := m.TakeContext(t.Context(), "secret", 1)
	require.NoError(t, err)
	for range calls - 1 {
		_, err = m.TakeContext(t.Context(), "secret", 1)
		require.NoError(t, err)
	}
	require.NoError(t, m.SettleContext(t.Context(), "secret", first, -1))
	return m
}

// subjects returns monitors of a limiter, of one that fails, and of one with no table.
func subjects(t *testing.T) []*monitor.Monitor {
	failing := used(t, monitor.Config{Name: "faulty", Shadow: true}, 6, func(l *weir.Limiter) weir.Backend { return faulty{l} })
	for range 7 {
		require.Error(t, failing.ResetContext(t.Context(), "secret"))
	}
	return []*monitor.Monitor{
		used(t, monitor.Config{Name: "local"}, 5, func(l *weir.Limiter) weir.Backend { return l }),
		failing,
		used(t, monitor.Config{Name: "remote"}, 2, func(l *weir.Limiter) weir.Backend { return struct{ weir.Backend }{l} }),
	}
}

// usePlans makes count plans of m, each with its own key, on which it allows one
// call and refuses one.
func usePlans(t *testing.T, m *monitor.Monitor, count int64) {
	for limit := int64(1); limit <= count; limit++ {
		plan, err := m.WithRules(weir.TokenBucket(1, 24*time.Hour, limit))
		require.NoError(t, err)
		for range 2 {
			_, err = plan.TakeContext(t.Context(), "secret"+strconv.FormatInt(limit, 10), limit)
			require.NoError(t, err)
		}
	}
}
