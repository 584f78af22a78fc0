package tsc

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/arith"
)

// Bounds on the built-in clock's error against the runtime's, in nanoseconds.
const (
	// soundLag is the widest bracket at 1 GHz, 3 µs, plus trustFor at a rate
	// that is 0.098% low by design and 0.03% more through such a bracket.
	soundLag = 4300
	// toleratedLead is the most by which an anchor lets the counter lead.
	toleratedLead = MaxLag / 4
	// faultLead holds whatever the counter does.
	faultLead = TrustFor + toleratedLead
)

// counterRig runs a counterClock on a simulated machine, and measures its error.
type counterRig struct {
	clock Clock
	rng   *rand.Rand

	now      int64  // the runtime's clock
	ticks    uint64 // the counter
	fraction int64  // millionths of a tick
	kHz      int64

	pause     func() int64 // time lost on each side of a reading of the runtime's clock
	meanwhile func()       // runs after each ordered reading of the counter

	lead, lag    int64 // the worst so far
	fast, slow   int   // readings by the counter, and by the runtime's clock
	calibrations int
}

func newCounterRig(kHz int64, ticks uint64) *counterRig {
	return &counterRig{
		rng: rand.New(rand.NewPCG(uint64(kHz), ticks)), now: 1_800_000_000e9, ticks: ticks, kHz: kHz,
		pause: func() int64 { return 20 }, meanwhile: func() {},
	}
}

// calibratedRig returns a rig at 3 GHz that has just anchored.
func calibratedRig(t *testing.T) *counterRig {
	r := newCounterRig(3e6, 1<<56)
	r.run(2 * CalibrateFor)
	r.pass(TrustFor)
	r.read()
	require.Equal(t, 1, r.calibrations)
	return r
}

func (r *counterRig) pass(nanos int64) {
	ticks, fraction := arith.MulAddDiv(nanos, r.kHz, r.fraction, 1e6)
	r.now, r.ticks, r.fraction = r.now+nanos, r.ticks+uint64(ticks), fraction
}

func (r *counterRig) jump(nanos int64) { r.ticks += uint64(nanos * (r.kHz / 1e6)) }

func (r *counterRig) counter() uint64 {
	defer r.meanwhile()
	return r.ticks
}

func (r *counterRig) runtime() int64 {
	r.pass(r.pause())
	defer r.pass(r.pause())
	return r.now
}

// readCounterClock is clock.read on any counter. It reports whether that served.
func readCounterClock(c *Clock, quick, ordered func() uint64, runtime func() int64) (int64, bool) {
	if cal := c.Calibration.Load(); cal != nil {
		if now, ok := cal.Convert(quick()); ok {
			return now, true
		}
	}
	return c.Anchor(ordered, runtime), false
}

func (r *counterRig) read() {
	before, was := r.now, r.clock.Calibration.Load()
	got, fast := readCounterClock(&r.clock, func() uint64 { return r.ticks }, r.counter, r.runtime)
	r.lead, r.lag = max(r.lead, got-r.now), max(r.lag, before-got)
	if fast {
		r.fast++
	} else {
		r.slow++
	}
	if cal := r.clock.Calibration.Load(); cal != nil && cal != was {
		r.calibrations++
	}
}

// run reads the clock every 5 µs or so, for a time.
func (r *counterRig) run(nanos int64) {
	for end := r.now + nanos; r.now < end; r.pass(r.rng.Int64N(10_000)) {
		r.read()
	}
}

func (r *counterRig) requireWithin(t *testing.T, lead, lag int64) {
	t.Helper()
	t.Logf("lead %d ns, lag %d ns, %d calibrations", r.lead, r.lag, r.calibrations)
	require.LessOrEqual(t, r.lead, lead, "lead")
	require.LessOrEqual(t, r.lag, lag, "lag")
}

// requireSound checks that from now on the counter serves, and serves well.
func (r *counterRig) requireSound(t *testing.T) {
	t.Helper()
	r.lead, r.lag, r.fast, r.slow = 0, 0, 0, 0
	r.run(20 * TrustFor)
	require.Zero(t, r.lead, "lead")
	require.LessOrEqual(t, r.lag, int64(soundLag), "lag")
	require.Greater(t, r.fast, 50*r.slow, "readings by the counter")
}

// requireRecovery checks the error through a fault, and a new calibration.
func (r *counterRig) requireRecovery(t *testing.T, lead, lag int64) {
	t.Helper()
	before := r.calibrations
	r.run(4 * CalibrateFor)
	r.requireWithin(t, lead, lag)
	require.Greater(t, r.calibrations, before, "calibrations")
	r.requireSound(t)
}

func TestSoundCounterNeverLeads(t *testing.T) {
	var worst int64
	for _, kHz := range []int64{1_001_000, 2_445_406, 3e6, 15_900_000} {
		widest := (MaxBracket - 1) * 1e6 / kHz
		// Each bracket is empty, or as wide as may be and wholly after the
		// reading: the worst for both the rate and the offset.
		for start := range uint64(12) {
			r := newCounterRig(kHz, start<<60)
			side := 0
			r.pause = func() int64 {
				if side++; side%2 == 0 && r.rng.IntN(2) == 0 {
					return widest
				}
				return 0
			}
			r.run(3 * CalibrateFor)
			require.Equal(t, 1, r.calibrations)
			require.Zero(t, r.lead, "%d kHz", kHz)
			require.LessOrEqual(t, r.lag, widest+soundLag-3000, "%d kHz", kHz)
			r.requireSound(t)
			worst = max(worst, r.lag)
		}
	}
	require.Greater(t, worst, int64(soundLag*9/10), "the bound was not approached")
}

func TestCounterOfUnlikelyRateIsNotUsed(t *testing.T) {
	for _, kHz := range []int64{0, 25_000, 999_000, 16_100_000} {
		r := newCounterRig(kHz, 1<<40)
		r.run(4 * CalibrateFor)
		require.Zero(t, r.fast, "%d kHz", kHz)
		r.requireWithin(t, 0, 0)
	}
}

func TestCounterJumps(t *testing.T) {
	const hour = int64(time.Hour)
	for _, c := range []struct{ jump, lead, lag int64 }{
		{10_000, 10_000, soundLag},
		{490_000, 490_000, soundLag},
		{TrustFor, 0, soundLag}, // out of the trusted span, so seen at once
		{hour, 0, soundLag},
		{-10_000, 0, 10_000 + soundLag},
		{-490_000, 0, 490_000 + soundLag},
		{-TrustFor, 0, soundLag},
		{-hour, 0, soundLag},
	} {
		t.Run(time.Duration(c.jump).String(), func(t *testing.T) {
			r := calibratedRig(t)
			r.run(TrustFor / 2)
			r.jump(c.jump)
			r.requireRecovery(t, c.lead, c.lag)
		})
	}
}

func TestTinyCounterJumpsAreAbsorbed(t *testing.T) {
	for _, jump := range []int64{2000, -2000} {
		r := calibratedRig(t)
		r.run(TrustFor / 2)
		r.jump(jump)
		r.run(5 * TrustFor)
		r.requireWithin(t, max(jump, 0), soundLag+max(-jump, 0))
		r.requireSound(t)
		require.Equal(t, 1, r.calibrations)
	}
}

// A counter that goes back to where it was last anchored looks like one that
// has hardly moved. The error is the whole jump, but lasts only trustFor.
func TestCounterJumpBackIntoTheTrustedSpan(t *testing.T) {
	const idle = int64(time.Hour)
	r := calibratedRig(t)
	r.pass(idle)
	r.jump(-idle)
	r.run(TrustFor)
	require.InDelta(t, idle, r.lag, soundLag)
	r.lag = 0
	r.requireRecovery(t, 0, soundLag)
}

func TestCounterJumpsWhileItsRateIsMeasured(t *testing.T) {
	for _, c := range []struct{ jump, lead, lag int64 }{
		{-CalibrateFor / 2, TrustFor / 2, soundLag}, // seems half as fast as it is
		{CalibrateFor, 0, TrustFor + soundLag},      // seems twice as fast
	} {
		r := newCounterRig(3e6, 1<<56)
		r.run(CalibrateFor / 2)
		r.jump(c.jump)
		r.run(CalibrateFor/2 + TrustFor/4)
		require.Equal(t, 1, r.calibrations)
		r.requireRecovery(t, c.lead+toleratedLead, c.lag)
	}
}

func TestCounterChangesItsRate(t *testing.T) {
	for _, factor := range []float64{0.4, 0.9, 0.99, 1.002, 1.01, 2, 5} {
		t.Run(fmt.Sprint(factor), func(t *testing.T) {
			r := calibratedRig(t)
			r.kHz = int64(float64(r.kHz) * factor)
			// The trusted span now takes trustFor / factor.
			gain := int64(TrustFor - TrustFor/factor)
			r.requireRecovery(t, max(gain+toleratedLead, 0), max(-gain, 0)+soundLag)
		})
	}
}

// NTP slews the runtime's clock by up to 0.05%.
func TestCounterAllowsForSlewing(t *testing.T) {
	for _, kHz := range []int64{3e6 - 1500, 3e6 + 1500} {
		r := calibratedRig(t)
		r.kHz = kHz
		r.requireSound(t)
		require.Equal(t, 1, r.calibrations)
	}
}

// fastSlew is the most by which chrony slews the runtime's clock, in ppm.
const fastSlew = 83_333

// slew makes the runtime's clock gain ppm on a steady counter of 3 GHz. The rig
// measures in the runtime's time, where it is the counter that seems to change.
func (r *counterRig) slew(ppm int64) { r.kHz = 3e6 * 1e6 / (1e6 + ppm) }

// requireNear checks that the worst errors are within bounds and close to them.
func (r *counterRig) requireNear(t *testing.T, lead, lag int64) {
	t.Helper()
	r.requireWithin(t, lead, lag)
	require.GreaterOrEqual(t, r.lead, lead*9/10, "the bound on the lead was not approached")
	require.GreaterOrEqual(t, r.lag, lag*9/10-soundLag, "the bound on the lag was not approached")
}

// A change of slew goes unseen until the trusted span ends, so the error is what
// the old and new rates differ by over that span. It does not add up.
func TestFastSlewMovesTheClockByLittle(t *testing.T) {
	for name, c := range map[string]struct{ from, to, lead, lag int64 }{
		"a speed-up starts":       {0, fastSlew, 0, 85_000},
		"a speed-up stops":        {fastSlew, 0, 79_000, soundLag},
		"a slow-down starts":      {0, -fastSlew, 85_000, soundLag},
		"a slow-down stops":       {-fastSlew, 0, 0, 93_000},
		"a speed-up is reversed":  {fastSlew, -fastSlew, 156_000, soundLag},
		"a slow-down is reversed": {-fastSlew, fastSlew, 0, 184_000},
	} {
		t.Run(name, func(t *testing.T) {
			var worst counterRig
			for phase := int64(0); phase < TrustFor; phase += TrustFor / 50 {
				r := newCounterRig(3e6, 1<<56+uint64(phase))
				r.slew(c.from)
				r.run(2*CalibrateFor + phase)
				r.slew(c.to)
				r.run(2 * CalibrateFor)
				worst.lead, worst.lag = max(worst.lead, r.lead), max(worst.lag, r.lag)
				r.requireSound(t) // at the new rate, while any slew goes on
				require.Equal(t, 2, r.calibrations)
			}
			worst.requireNear(t, c.lead, c.lag)
		})
	}
}

// A short slew may start or stop while the rate is being measured. That can
// leave a rate that is wrong by too little to be dropped, so the clock may go on
// trailing by more than soundLag, though by less than counterSlack.
func TestFastSlewsOfAnyLength(t *testing.T) {
	const lastingLag = 6500
	for _, c := range []struct{ ppm, lead, lag int64 }{
		{fastSlew, 79_000, 85_000},
		{-fastSlew, 85_000, 93_000},
	} {
		t.Run(fmt.Sprint(c.ppm), func(t *testing.T) {
			r := calibratedRig(t)
			var during, after counterRig
			for range 300 {
				r.slew(c.ppm)
				r.run(r.rng.Int64N(2 * CalibrateFor))
				r.slew(0)
				r.run(4 * CalibrateFor)
				during.lead, during.lag = max(during.lead, r.lead), max(during.lag, r.lag)
				r.lead, r.lag = 0, 0
				r.run(2 * TrustFor)
				after.lead, after.lag = max(after.lead, r.lead), max(after.lag, r.lag)
			}
			during.requireNear(t, c.lead, c.lag)
			after.requireWithin(t, toleratedLead, lastingLag)
		})
	}
}

// The runtime's clock stands still while the machine sleeps, and the limiter's
// time does too, whatever the counter has done meanwhile.
func TestSuspendAddsNoTime(t *testing.T) {
	for name, c := range map[string]struct {
		sleep        func(*counterRig)
		calibrations int
	}{
		"the counter stands still":     {func(*counterRig) {}, 1},
		"the counter runs 1 ms":        {func(r *counterRig) { r.jump(TrustFor) }, 2},
		"the counter runs 8 hours":     {func(r *counterRig) { r.jump(int64(8 * time.Hour)) }, 2},
		"the counter starts from zero": {func(r *counterRig) { r.ticks = 0 }, 2},
	} {
		t.Run(name, func(t *testing.T) {
			for phase := int64(0); phase < TrustFor; phase += TrustFor / 10 {
				r := calibratedRig(t)
				r.run(phase)
				c.sleep(r)
				r.run(2 * CalibrateFor)
				r.requireWithin(t, 0, soundLag)
				r.requireSound(t)
				require.Equal(t, c.calibrations, r.calibrations)
			}
		})
	}
}

// The rate is measured between two readings, which on an idle limiter may be
// hours apart. A suspend between them gives a wrong rate, and if that is one
// from 1 to 16 GHz it serves for one trusted span.
func TestSuspendWhileTheRateIsMeasured(t *testing.T) {
	const hour = int64(time.Hour)
	for name, c := range map[string]struct {
		sleep     func(*counterRig)
		lead, lag int64
	}{
		"the counter seems to run at 15.9 GHz": {func(r *counterRig) { r.jump(hour * 43 / 10) }, 0, 4_310_000},
		"the counter seems to run at 27 GHz":   {func(r *counterRig) { r.jump(8 * hour) }, 0, soundLag},
		"a reset makes it seem 1.02 GHz":       {func(r *counterRig) { r.ticks = 0 }, 660_000, soundLag},
	} {
		t.Run(name, func(t *testing.T) {
			r := newCounterRig(3e6, uint64(3*hour*66/100))
			r.read()
			c.sleep(r)
			r.pass(hour)
			r.run(3 * CalibrateFor)
			r.requireNear(t, c.lead, c.lag)
			r.requireSound(t)
		})
	}
}

func TestCounterDrifts(t *testing.T) {
	for _, step := range []int64{-300, 300} { // 0.01% each millisecond
		r := calibratedRig(t)
		for range 200 {
			r.kHz += step
			r.run(TrustFor)
		}
		r.requireWithin(t, toleratedLead+1000, MaxLag)
		require.Greater(t, r.calibrations, 2)
	}
}

// No reading can tell that the counter has stopped. A forced anchor does.
func TestCounterStalls(t *testing.T) {
	const stall = 20 * TrustFor
	for _, audited := range []bool{false, true} {
		r := calibratedRig(t)
		r.kHz = 0
		r.run(stall)
		require.InDelta(t, stall, r.lag, 10_000+soundLag)
		if audited {
			r.clock.Anchor(r.counter, r.runtime)
			r.lag = 0
			r.run(4 * CalibrateFor)
			r.requireWithin(t, 0, 0)
		}
		r.kHz = 3e6
		r.requireRecovery(t, faultLead, stall+10_000+soundLag)
	}
}

func TestCounterUnderAnyFaultsLeadsByLittle(t *testing.T) {
	r := calibratedRig(t)
	for range 500 {
		if r.rng.IntN(4) == 0 {
			r.kHz = 1e6 + r.rng.Int64N(15e6)
		} else {
			r.jump((r.rng.Int64N(2001) - 1000) << r.rng.IntN(16))
		}
		r.run(r.rng.Int64N(CalibrateFor))
	}
	require.Greater(t, r.calibrations, 50)
	require.Greater(t, r.lead, int64(TrustFor/2), "the faults were too mild")
	r.requireWithin(t, faultLead, math.MaxInt64)
}

func TestPauseWhileAnchoring(t *testing.T) {
	for _, pause := range []int64{900, 5000, TrustFor, int64(time.Minute)} {
		r := newCounterRig(3e6, 1<<56)
		pauses := 0
		r.pause = func() int64 {
			if r.rng.IntN(4) != 0 {
				return 20
			}
			pauses++
			return pause
		}
		for r.fast < 10_000 {
			r.run(TrustFor)
		}
		require.Greater(t, pauses, 10)
		require.Equal(t, 1, r.calibrations)
		r.requireWithin(t, 0, soundLag)
	}
}

// A caller stops with its sample taken, and stores it after others have
// calibrated and anchored many times.
func TestAnchorThatIsOvertaken(t *testing.T) {
	for _, head := range []int64{0, CalibrateFor / 2, 2 * CalibrateFor} {
		r := newCounterRig(3e6, 1<<56)
		r.run(head)
		r.pass(CalibrateFor)
		readings := 0
		r.meanwhile = func() {
			if readings++; readings == 2 {
				r.run(3 * CalibrateFor)
			}
		}
		r.read()
		require.Greater(t, readings, 20)
		r.requireWithin(t, 0, soundLag)
		r.requireSound(t)
	}
}

func TestCounterAfterLongIdleness(t *testing.T) {
	r := calibratedRig(t)
	for _, idle := range []time.Duration{time.Second, time.Hour, 366 * 24 * time.Hour, 10 * 366 * 24 * time.Hour} {
		r.pass(int64(idle))
		r.requireSound(t)
	}
	require.Equal(t, 1, r.calibrations)
}

func TestCounterWrapsAround(t *testing.T) {
	for _, kHz := range []int64{1_001_000, 3e6, 15_900_000} {
		for _, edge := range []uint64{1 << 63, 0} {
			for _, after := range []int64{CalibrateFor / 2, 3*CalibrateFor + TrustFor/2} {
				r := newCounterRig(kHz, edge-uint64(after*kHz/1e6))
				r.run(7 * CalibrateFor)
				require.Less(t, r.ticks-edge, uint64(1<<40), "the counter did not pass the edge")
				r.requireWithin(t, 0, soundLag)
				r.requireSound(t)
			}
		}
	}
}

func TestConcurrentAnchors(t *testing.T) {
	var (
		c        Clock
		now      atomic.Int64
		fast     atomic.Int64
		inside   atomic.Int64 // callers in anchor
		overlaps atomic.Int64
		wg       sync.WaitGroup
	)
	for seed := range uint64(8) {
		wg.Go(func() {
			rng := rand.New(rand.NewPCG(seed, 0))
			counter := func() uint64 {
				if rng.IntN(4) == 0 {
					defer runtime.Gosched()
				}
				return 3 * uint64(now.Add(10))
			}
			ordered := func() uint64 {
				if inside.Add(1) > 1 {
					overlaps.Add(1)
				}
				defer inside.Add(-1)
				return counter()
			}
			for range 5000 {
				before := now.Add(rng.Int64N(50_000))
				got, ok := readCounterClock(&c, counter, ordered, func() int64 { return now.Add(10) })
				if after := now.Load(); got > after || got < before-soundLag {
					assert.Failf(t, "out of bounds", "read %d between %d and %d", got, before, after)
					return
				}
				if ok {
					fast.Add(1)
				}
			}
		})
	}
	wg.Wait()
	require.Positive(t, fast.Load())
	require.Positive(t, overlaps.Load())
}

func TestTSCIsUsedOnlyWhereTheKernelTrustsIt(t *testing.T) {
	for _, c := range []struct {
		current, available string
		want               bool
	}{
		{"tsc\n", "tsc hpet acpi_pm \n", true},
		{"tsc\n", "", true},
		{"kvm-clock\n", "kvm-clock tsc acpi_pm \n", true},
		{"kvm-clock\n", "kvm-clock acpi_pm \n", false},
		{"kvm-clock\n", "kvm-clock tsc-early \n", false},
		{"hyperv_clocksource_tsc_page\n", "hyperv_clocksource_tsc_page acpi_pm \n", false},
		{"hpet\n", "hpet acpi_pm refined-jiffies jiffies tsc \n", false},
		{"", "", false},
	} {
		require.Equal(t, c.want, kernelTrustsTSC(c.current, c.available), "%q among %q", c.current, c.available)
	}
}
