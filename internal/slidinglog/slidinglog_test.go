package slidinglog

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// A plainLog is the units that each instant holds, oldest first.
type plainLog []struct{ at, units int64 }

func (p plainLog) lastOver(room int64) (int64, bool) {
	for _, c := range slices.Backward(p) {
		if room -= c.units; room < 0 {
			return c.at, true
		}
	}
	return 0, false
}

func TestLastOverAgreesWithAPlainSearch(t *testing.T) {
	withRefunds := map[bool]int{}
	for seed := range uint64(40) {
		r := rand.New(rand.NewPCG(seed, 1))
		var g *Log
		var plain plainLog
		now, period := int64(1), 1+r.Int64N(100)
		for range 120 {
			now += r.Int64N(3)
			n := 1 + r.Int64N(4)
			g = g.Add(now, n, now-period)
			for len(plain) > 0 && plain[0].at <= now-period {
				plain = plain[1:]
			}
			if len(plain) == 0 || plain[len(plain)-1].at != now {
				plain = append(plain, plainLog{{at: now}}...)
			}
			plain[len(plain)-1].units += n
			if c := &plain[r.IntN(len(plain))]; seed%2 == 1 && r.IntN(5) == 0 {
				g = g.Refund(c.at, n, now-period)
				c.units -= min(n, c.units)
			}
			withRefunds[g.rare != nil]++
			for room := range g.After(now-period) + 2 {
				want, wantOver := plain.lastOver(room)
				if at, over := g.LastOver(room); at != want || over != wantOver {
					t.Fatalf("seed %d: room for %d in %v: got %d, %t; want %d, %t", seed, room, plain, at, over, want, wantOver)
				}
			}
		}
	}
	require.Len(t, withRefunds, 2, "each kind of log has its own search")
}

func TestEmptyLogIsNeverOver(t *testing.T) {
	for _, g := range []*Log{nil, Empty()} {
		_, over := g.LastOver(0)
		require.False(t, over)
	}
}
