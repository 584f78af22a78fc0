package redislimit_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/contrib/redislimit"
)

func TestServerWith32BitNumbersIsRefused(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	b := startSwitchboard(t, s)
	b.narrow.Store(true)
	_, err := redislimit.Dial("redis://"+b.addr, threePerMinute())
	require.ErrorContains(t, err, "64-bit build")

	limiters := []*redislimit.Limiter{dialLazily(t, "redis://"+b.addr)}
	for _, connect := range clients {
		limiters = append(limiters, connect(t, b.addr, false).must(t, threePerMinute()))
	}
	for _, l := range append(limiters, limiters...) {
		_, err := l.TakeContext(t.Context(), "a", 1)
		require.ErrorContains(t, err, "64-bit build")
	}
	require.Zero(t, s.DBSize(t.Context()).Val())

	b.narrow.Store(false)
	for _, l := range limiters {
		require.True(t, take(t, l, "a", 1).Allowed)
	}
}
