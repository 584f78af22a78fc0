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
func TestLayoutVersion1(t *testing.T) {
	t.Parallel()
	stored := map[string]string{
		"s": unhex(t, `01 0665172c3b4940
			01 58ec5fc895a679 04950dae403e 066517c1dd62dc 06651728a7c240 066517a3360249 000000000003e8 00034630b8a000 00000000001b58
			02 5f7a3e5ee87702 000000000000 066517ff2c2400 06651728a7c240 06651728988000 00000000000004 00000000000000 00000000000014
			03 0d7d31cec50a07 000000000000 066518d5bfc800 06651728a7c240 06651728988000 00000000000004 00000000000000 0000000000001e
			04 9db3f5ae2e51c6 000000000000 066517ff3b6640 06651728a7c240 00000000000001 00000000000000 00000000000000 00000000000000
			05 00000000000001 000000000000 066517ff3b6640 06651728a7c240 00000000000001 00000000000002 00000000000005 00000000000001`),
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
	require.Equal(t, stored, s.HGetAll(ctx, "weir:written:07").Val())

	// A key of 129 bytes, under its digest.
	require.NoError(t, s.HSet(ctx, "weir:9094034fb2d0ce2e407c9b260f2806ab2efb352e200722fd6296d9cf1cf7e6f5:##", stored).Err())
	for _, rule := range append(rules, weir.TokenBucket(1, time.Hour, 50).Named("api")) {
		d := take(t, s.dial(t, clock, rule), strings.Repeat("k", 129), 1)
		require.Equal(t, rule.Capacity()-4, d.Remaining, rule)
		require.Equal(t, time.Minute, d.RetryAfter, rule)
	}
}

func TestUnknownDataIsLeftAlone(t *testing.T) {
	t.Parallel()
	s, ctx := startRedis(t), t.Context()
	l := s.dial(t, nil, weir.TokenBucket(1, time.Hour, 1))
	require.NoError(t, s.HSet(ctx, "weir:a:01", "s", "\x02"+strings.Repeat("\x00", 63)).Err())
	require.NoError(t, s.HSet(ctx, "weir:b:01", "s", "\x01short").Err())
	require.NoError(t, s.Set(ctx, "weir:c:01", "text", 0).Err())
	for key, text := range map[string]string{"a": "has version 2", "b": "another program", "c": "another program"} {
		before := s.Dump(ctx, "weir:"+key+":01").Val()
		_, err := l.TakeContext(ctx, key, 1)
		for _, err := range []error{
			err, l.SettleContext(ctx, key, weir.Decision{Allowed: true}, 1), l.BlockContext(ctx, key, time.Hour), l.ResetContext(ctx, key),
		} {
			require.ErrorIs(t, err, redislimit.ErrLayout)
			require.ErrorContains(t, err, text)
		}
		require.Equal(t, before, s.Dump(ctx, "weir:"+key+":01").Val())
	}
}
