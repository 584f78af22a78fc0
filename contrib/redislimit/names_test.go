package redislimit_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/contrib/redislimit"
)

func TestNamesKeepTheirSlots(t *testing.T) {
	t.Parallel()
	s := startRedis(t, "--cluster-enabled", "yes")
	slot := func(name string) int64 {
		slot, err := s.ClusterKeySlot(t.Context(), name).Result()
		require.NoError(t, err)
		return slot
	}
	for _, prefix := range []string{"api", "{api}", "a{pi", "a}pi", "a{}pi", "api{", "}{"} {
		for i := range 300 {
			key := fmt.Sprintf([]string{"%d", "{%d}", "a}%d", "{}%d", "%d{"}[i%5], i)
			name := redislimit.StoredName(prefix, key)
			require.True(t, strings.HasPrefix(name, prefix+":"), "an ACL's pattern matches it")
			require.Equal(t, slot(fmt.Sprintf("%s:%s:%02x", prefix, key, len(key))), slot(name), "%s %s", prefix, key)
		}
	}
	require.Equal(t, slot("acme"), slot(redislimit.StoredName("tokens", "{acme}:alice")))
}

func TestNothingStoredHoldsAKeysText(t *testing.T) {
	t.Parallel()
	s, ctx := startRedis(t), t.Context()
	l := s.dial(t, nil, rules(t, "10/min", "10/hour log")...)
	for _, key := range []string{"secret", "{secret}"} {
		take(t, l, key, 1)
		require.NoError(t, l.BlockContext(ctx, key, time.Hour))
	}
	names := s.Keys(ctx, "*").Val()
	require.Len(t, names, 2)
	for _, name := range names {
		require.NotContains(t, fmt.Sprint(name, s.HGetAll(ctx, name).Val()), "secret")
	}
}

func TestServersErrorHoldsNoKeysText(t *testing.T) {
	t.Parallel()
	// Without SCAN the limiter has to send the old name, which has the key's text.
	s := startRedis(t, "--rename-command", "EVALSHA", "", "--rename-command", "SCAN", "")
	for _, connect := range clients {
		c := threePerMinute()
		c.Prefix = "p"
		_, err := connect(t, s.addr, false).must(t, c).TakeContext(t.Context(), "hunter2", 1)
		require.ErrorContains(t, errors.Unwrap(errors.Unwrap(err)), "hunter2", "the server's own text")
		require.ErrorContains(t, err, "unknown command")
		require.NotContains(t, err.Error(), "hunter")
	}
}
