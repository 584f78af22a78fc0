package bench

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

// A reservingPair is one bucket in weir and in x/time/rate, on one fake clock.
type reservingPair struct {
	clock weirtest.Clock
	ours  *weir.Limiter
	peer  *rate.Limiter
}

type pairedReservation struct {
	ours weir.Reservation
	peer *rate.Reservation
	n    int
	turn time.Time // by the peer
}

func newReservingPair(t *testing.T, perSecond float64, burst int) *reservingPair {
	p := &reservingPair{peer: rate.NewLimiter(rate.Limit(perSecond), burst)}
	var err error
	p.ours, err = weir.New(weir.Config{Rules: []weir.Rule{weir.PerSecond(perSecond, int64(burst))}, Clock: &p.clock, SweepInterval: -1})
	require.NoError(t, err)
	return p
}

func (p *reservingPair) reserve(n int) *pairedReservation {
	now := p.clock.Now()
	r := &pairedReservation{ours: p.ours.Reserve("", int64(n), weir.Never), peer: p.peer.ReserveN(now, n), n: n}
	r.turn = now.Add(r.peer.DelayFrom(now))
	return r
}

func (p *reservingPair) cancel(r *pairedReservation) {
	r.ours.Cancel()
	r.peer.CancelAt(p.clock.Now())
}

// The peer measures what has been built on from the time that it holds for the last
// reservation. The test follows that time, and cancels only while it is right; see
// TestWhereRateMisplacesItsLastReservation.
func TestReserveAgreesWithRate(t *testing.T) {
	seen := map[string]int{}
	for seed := range uint64(400) {
		rng := rand.New(rand.NewPCG(seed, 16))
		// The peer's own comparisons of times are exact only for whole nanoseconds a unit.
		perSecond, burst := []float64{0.5, 1, 2, 8, 64}[rng.IntN(5)], 1+rng.IntN(12)
		unit := time.Duration(float64(time.Second) / perSecond)
		p := newReservingPair(t, perSecond, burst)
		var open []*pairedReservation
		var turns []time.Time // of the reservations that have not been wholly undone
		var peerLast time.Time
		for step := range 200 {
			now := p.clock.Now()
			switch op := rng.IntN(10); {
			case op < 2:
				p.clock.Advance(time.Duration(rng.IntN(16*burst)) * unit / 4)
			case op < 7:
				r := p.reserve(1 + rng.IntN(burst+1))
				require.Equal(t, r.peer.OK(), r.ours.OK(), "seed %d, step %d", seed, step)
				if !r.peer.OK() {
					seen["refused"]++
					continue
				}
				require.InDelta(t, r.turn.Sub(now), r.ours.Delay(), 1000, "seed %d, step %d", seed, step)
				open, turns, peerLast = append(open, r), append(turns, r.turn), r.turn
			case len(open) > 0:
				i := max(len(open)-1-rng.IntN(3), 0)
				r, last := open[i], slices.MaxFunc(turns, time.Time.Compare)
				switch built := int(last.Sub(r.turn) / unit); {
				case r.turn.Before(now):
					seen["too late"]++
				case !peerLast.Equal(last):
					seen["left out"]++
					continue
				case r.turn.Equal(last):
					seen["whole"]++
					turns = slices.Delete(turns, slices.IndexFunc(turns, last.Equal), slices.IndexFunc(turns, last.Equal)+1)
					if before := last.Add(-time.Duration(r.n) * unit); !before.Before(now) {
						peerLast = before
					}
				case built < r.n:
					seen["in part"]++
				default:
					seen["built on"]++
				}
				p.cancel(r)
				open = slices.Delete(open, i, i+1)
			}
		}
	}
	t.Log(seen)
	require.Len(t, seen, 6)
}

func TestReserveAgreesWithRateAtAnyRate(t *testing.T) {
	for seed := range uint64(200) {
		rng := rand.New(rand.NewPCG(seed, 17))
		perSecond, burst := float64(1+rng.IntN(100_000))/float64(1+rng.IntN(100)), 1+rng.IntN(100)
		p := newReservingPair(t, perSecond, burst)
		for step := range 300 {
			p.clock.Advance(time.Duration(rng.Float64() * float64(burst) / 2 / perSecond * 1e9))
			r := p.reserve(1 + rng.IntN(burst))
			require.InDelta(t, r.turn.Sub(p.clock.Now()), r.ours.Delay(), 1000, "seed %d, step %d", seed, step)
			if rng.IntN(4) == 0 {
				p.cancel(r)
			}
		}
	}
}

func TestWhereRateMisplacesItsLastReservation(t *testing.T) {
	t.Run("it gives back more than was taken", func(t *testing.T) {
		p := newReservingPair(t, 1, 5)
		p.reserve(5)
		five, one := p.reserve(5), p.reserve(1)
		p.cancel(five)
		p.reserve(1) // whose turn is before that of one
		before := p.reserve(0)
		require.Equal(t, 3*time.Second, before.ours.Delay())
		p.cancel(one)
		after := p.reserve(0)
		require.InDelta(t, time.Second, before.ours.Delay()-after.ours.Delay(), 1, "a later booking costs a refund 1 ns")
		require.Equal(t, 3*time.Second, before.turn.Sub(after.turn))
	})
	t.Run("it keeps what nothing is built on", func(t *testing.T) {
		p := newReservingPair(t, 1, 3)
		first, second := p.reserve(1), p.reserve(3)
		p.cancel(second)
		p.cancel(first)
		require.EqualValues(t, 3, p.ours.Peek("", 0).Remaining)
		require.InDelta(t, 2, p.peer.TokensAt(p.clock.Now()), 1e-9)
	})
}
