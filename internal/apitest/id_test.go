package apitest

import (
	"math"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

func TestIDAndItsKeyShareOneUsage(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 5, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		random := rand.New(rand.NewPCG(1, 2))
		check := func(l *weir.Limiter, id uint64) {
			key := weir.IDKey(id)
			require.True(t, l.AllowID(id))
			require.True(t, l.Allow(key))
			require.EqualValues(t, 1, l.TakeID(id, 2).Remaining)
			require.Equal(t, l.Peek(key, 2), l.TakeID(id, 2))
			require.Equal(t, l.Peek(key, 2), l.TakeID(id, 2), "a second denial")
			require.True(t, l.AllowID(id))
			require.False(t, l.AllowID(id))
			l.Reset(key)
			require.True(t, l.AllowID(id))
			require.NoError(t, l.Block(key, time.Hour))
			require.False(t, l.AllowID(id))
		}
		r := p.Rules(t, rule)
		for _, id := range []uint64{0, 1, math.MaxUint64} {
			check(r.Limiter, id)
		}
		for range 100 {
			check(r.Limiter, random.Uint64())
		}
		plan, err := p.Rules(t, testrig.EveryAlgorithm(1, time.Hour)[rule.Algorithm-weir.AlgorithmTokenBucket]).WithRules(rule)
		require.NoError(t, err)
		check(plan, 7)
	})
}

// Snapshots and servers keep usage under these bytes.
func TestIDKeyNeverChanges(t *testing.T) {
	key := weir.IDKey(0x0102030405060708)
	require.Equal(t, "\xffweir-id\x08\x07\x06\x05\x04\x03\x02\x01", key)
	require.False(t, utf8.ValidString(key))
}

func TestAddrIDIsOneForEachClient(t *testing.T) {
	for text, want := range map[string]uint64{
		"192.0.2.1":            0xffffffff_c0000201,
		"::ffff:192.0.2.1":     0xffffffff_c0000201,
		"64:ff9b::192.0.2.1":   0xffffffff_c0000201,
		"0.0.0.0":              0xffffffff_00000000,
		"2001:db8:1:2::":       0x20010db8_00010002,
		"2001:db8:1:2:3:4:5:6": 0x20010db8_00010002,
		"0:0:c000:201::":       0x00000000_c0000201,
		"fe80::1%eth0":         0xfe800000_00000000,
		"::1":                  0,
	} {
		require.Equal(t, want, weir.AddrID(netip.MustParseAddr(text)), text)
	}
	require.Equal(t, uint64(0xfffffffe_00000000), weir.AddrID(netip.Addr{}))
}
