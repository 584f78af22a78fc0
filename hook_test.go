//go:build weirhooks

package weir

import (
	"iter"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/hook"
)

// This file is what the parking and interleaving tests share. The hook is
// global, so none of them runs in parallel.

var pointNames = map[hook.Point]string{
	hook.Load: "load", hook.Clock: "clock", hook.Reserve: "reserve", hook.Insert: "insert",
	hook.Commit: "commit", hook.LogAppend: "log append", hook.Undo: "undo", hook.Freeze: "freeze",
	hook.FreezeLog: "freeze log", hook.Offer: "plan", hook.Copy: "copy", hook.Publish: "publish",
	hook.ReadDirectory: "follow", hook.LockDirectory: "shortcut", hook.WriteDirectory: "lead", hook.Anchor: "anchor",
}

// pointIdle is where an actor stands when it is not in a call.
const pointIdle hook.Point = 255

// An actor is a goroutine that runs only when told to, from one point to the next.
type actor struct {
	at     hook.Point
	call   func()
	yield  func(hook.Point) bool
	resume func() (hook.Point, bool)
}

// A stage stops its actors at every point, and lets other goroutines through.
type stage struct {
	t       *testing.T
	running atomic.Pointer[actor]
}

func newStage(t *testing.T) *stage {
	s := &stage{t: t}
	stop := func(p hook.Point) {
		if a := s.running.Load(); a != nil {
			a.yield(p)
		}
	}
	hook.Func.Store(&stop)
	t.Cleanup(func() { hook.Func.Store(nil) })
	return s
}

func (s *stage) newActor() *actor {
	a := &actor{at: pointIdle}
	resume, stop := iter.Pull(func(yield func(hook.Point) bool) {
		for a.yield = yield; ; {
			if a.call(); !yield(pointIdle) {
				return
			}
		}
	})
	a.resume = resume
	s.t.Cleanup(func() {
		if a.at == pointIdle { // one left in a call by a failure may never return
			stop()
		}
	})
	return a
}

// step runs an actor to its next point, starting its call if it is idle.
func (s *stage) step(a *actor) hook.Point {
	s.running.Store(a)
	a.at, _ = a.resume()
	s.running.Store(nil)
	return a.at
}

var stagePaths = map[string]bool{"general": false, "quick": true}

// stageRules returns a rule of each algorithm that holds n units for an hour.
func stageRules(n int64) map[string]Rule {
	return map[string]Rule{
		"token": TokenBucket(n, time.Hour, n), "leaky": LeakyBucket(n, time.Hour, n),
		"fixed": FixedWindow(n, time.Hour), "sliding": SlidingWindow(n, time.Hour), "log": SlidingLog(n, time.Hour),
	}
}

func TestNormalBuildHasNoHooks(t *testing.T) {
	mentions := func(tags string) int {
		assembly, err := exec.Command("go", "build", "-tags="+tags, "-gcflags=-S", ".").CombinedOutput()
		require.NoError(t, err)
		require.True(t, strings.Contains(string(assembly), "weir.(*table).takeAt STEXT"), "no assembly was printed")
		n := 0
		for line := range strings.Lines(string(assembly)) {
			if strings.Contains(line, "hook.Func(SB)") || strings.Contains(line, "\tCALL\t") && strings.Contains(line, "hook.At(SB)") {
				n++
			}
		}
		return n
	}
	require.Zero(t, mentions(""))
	require.Positive(t, mentions("weirhooks"), "the search must find hooks where there are some")
}
