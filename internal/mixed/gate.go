package mixed

import (
	"runtime"
	"sync/atomic"
	"time"
)

// A gate holds goroutines until all have come and two are running at once. Without the
// second condition, a busy machine often runs them one after another.
type gate struct {
	missing, beats atomic.Int64
	open           atomic.Bool
}

func newGate(goroutines int64) *gate {
	g := new(gate)
	g.missing.Store(goroutines)
	return g
}

// canRace reports whether two goroutines can run at once.
func canRace() bool { return min(runtime.GOMAXPROCS(0), runtime.NumCPU()) > 1 }

func (g *gate) pass() {
	const patience, enough = 5 * time.Millisecond, 20
	g.missing.Add(-1)
	for g.missing.Load() > 0 {
		runtime.Gosched()
	}
	if !canRace() {
		return
	}
	// A beat that does not follow this goroutine's last one shows that another is running.
	start, last, others := time.Now(), int64(0), 0
	for !g.open.Load() && others < enough && time.Since(start) < patience {
		beat := g.beats.Add(1)
		if beat != last+1 {
			others++
		}
		last = beat
	}
	g.open.Store(true)
}
