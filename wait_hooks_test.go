//go:build weirhooks

package weir

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/hook"
)

// atNextCommit runs f just before the next swap that any goroutine makes.
func atNextCommit(t *testing.T, f func()) {
	stop := func(p hook.Point) {
		if p == hook.Commit {
			hook.Func.Store(nil)
			f()
		}
	}
	hook.Func.Store(&stop)
	t.Cleanup(func() { hook.Func.Store(nil) })
}

func TestParkedWaiterThatLosesItsTurnIsPacedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter(Config{Rules: []Rule{LeakyBucket(1, time.Second, 5)}}, true)
		l.Allow("k")
		time.Sleep(time.Minute)
		start, parked, resume, done := time.Now(), make(chan bool), make(chan bool), make(chan bool)
		atNextCommit(t, func() { close(parked); <-resume })
		go func() {
			defer close(done)
			r := l.Reserve("k", 1, Never)
			assert.Zero(t, r.Delay())
		}()
		<-parked
		atNextCommit(t, func() { close(resume); <-done })
		require.NoError(t, l.Wait(t.Context(), "k", 1))
		require.Equal(t, time.Second, time.Since(start))
	})
}

func TestParkedSettleThatRaisesTheRateWakesANewWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter(Config{Rules: []Rule{TokenBucket(1, time.Hour, 1)}}, true)
		fast, err := l.WithRules(TokenBucket(1, time.Second, 1))
		require.NoError(t, err)
		taken, start, done := l.Take("k", 1), time.Now(), make(chan error)
		atNextCommit(t, func() {
			go func() { done <- l.Wait(t.Context(), "k", 1) }()
			synctest.Wait()
		})
		fast.Settle("k", taken, 1)
		require.NoError(t, <-done)
		require.Equal(t, 2*time.Second, time.Since(start))
	})
}
