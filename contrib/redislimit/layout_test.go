package redislimit_test

import (
	"encoding/hex"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/weirtest"
)

func unhex(t *testing.T, text string) string {
	b, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	require.NoError(t, err)
	return string(b)
}

// These bytes are on users' servers. If this test fails, the code must change,
// or the layout needs a new version.
func TestLayoutVersion2(t *testing.T) {
	t.Parallel()
	stored := map[string]string{
		"s": unhex(t, `02 04
			00 14c2529eb4 428a3185c5000000 7e5f76 55d442 066517c1dd62dc 06651728a7c240 066517a3360249 000000000003e8 00034630b8a000 00000000001b58
			02 0000000000 428a3185c5000000 7e5f76 a4d329 066517ff2c2400 06651728a7c240 06651728988000 00000000000004 00000000000000 00000000000000
			03 0000000000 428a3185c5000000 7e5f76 1b73fa 066518d5bfc800 06651728a7c240 06651728988000 00000000000004 00000000000000 00000000000000
			84 0000000000 428a3185c5000000 7e5f76 6addc4 066517ff3b6640 06651728a7c240 00000000000001 00000000000002 00000000000005 00000000000001
				00000000000000 00000000000000 00000000000001
			0665172c3b4940 00000000000000 00000000000000 06651728a7c240 00000000000000 00000000000000 00000000000000 00000000000000 00000000000000`),
		unhex(t, "00000000000001 00000000000001"): unhex(t, "06651728988000 00000000000000 00000000000002 00000000000001"),
		unhex(t, "00000000000001 00000000000002"): unhex(t, "06651728a7c240 00000000000003 00000000000002 00000000000000"),
	}
	rules := []weir.Rule{
		weir.TokenBucket(7, time.Hour, 10).Named("api"), weir.FixedWindow(20, time.Hour),
		weir.SlidingWindow(30, time.Hour), weir.SlidingLog(40, time.Hour),
	}
	s, ctx, clock := startRedis(t), t.Context(), new(weirtest.Clock)
	clock.Set(time.Unix(1_800_000_000, 0))
	l := s.dial(t, clock, rules...)
	first := take(t, l, "written", 3)
	clock.Advance(time.Second)
	take(t, l, "written", 2)
	require.NoError(t, l.SettleContext(ctx, "written", first, -1))
	require.NoError(t, l.BlockContext(ctx, "written", time.Minute))
	fields := s.HGetAll(ctx, "weir:zMDo2muA4I6A11qJr-Eejy1c{ILIH}").Val()
	client := fields["i\x00"][7:15] // which is random
	stored["i\x00"] = unhex(t, "00000000000000") + client + unhex(t, "00000000 00000000000004 06651728a7c240")
	require.Equal(t, stored, fields)
}

// A longer value would make the server keep the key in a hash table, which takes more memory.
func TestKeyWithOneRuleIsCompact(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	for _, rule := range rules(t, "api=10/min", "10/min sliding", "10/month", "10/1h concurrent") {
		take(t, s.dial(t, nil, rule), rule.String(), 1)
		require.Len(t, s.HGet(t.Context(), nameOf(rule.String()), "s").Val(), 64, rule)
	}
}

func TestUnknownDataIsLeftAlone(t *testing.T) {
	t.Parallel()
	s, ctx := startRedis(t), t.Context()
	l := s.dial(t, nil, weir.TokenBucket(1, time.Hour, 1))
	require.NoError(t, s.HSet(ctx, nameOf("a"), "s", "\x03"+strings.Repeat("\x00", 63)).Err())
	require.NoError(t, s.HSet(ctx, nameOf("b"), "s", "\x02short").Err())
	require.NoError(t, s.Set(ctx, nameOf("c"), "text", 0).Err())
	for key, text := range map[string]string{"a": "has version 3", "b": "another program", "c": "another program"} {
		before := s.Dump(ctx, nameOf(key)).Val()
		_, err := l.TakeContext(ctx, key, 1)
		for _, err := range []error{
			err, l.SettleContext(ctx, key, weir.Decision{Allowed: true}, 1), l.BlockContext(ctx, key, time.Hour), l.ResetContext(ctx, key),
		} {
			require.ErrorIs(t, err, redislimit.ErrLayout)
			require.ErrorContains(t, err, text)
		}
		require.Equal(t, before, s.Dump(ctx, nameOf(key)).Val())
	}

	require.NoError(t, s.Set(ctx, "weir:d:01", "text", 0).Err())
	require.True(t, take(t, l, "d", 1).Allowed, "under its name in layout 1, such data is ignored")
	require.Equal(t, "text", s.Get(ctx, "weir:d:01").Val())
}
