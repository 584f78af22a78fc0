package caddylimit

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/monitor"
)

const (
	// retirePatience bounds how long a store that nothing uses waits for Redis to take its
	// journal. The reload that dropped it may have left a server that is gone for good.
	retirePatience = time.Hour
	retirePoll     = 100 * time.Millisecond
)

// retirees are the stores on Redis that no configuration holds, but that are still open. A
// request can outlast its configuration, and a journal can outlast both.
var retirees = newRetireeGroup()

type retireeGroup struct {
	open    sync.WaitGroup
	exiting context.Context
	exit    context.CancelFunc
}

func newRetireeGroup() *retireeGroup {
	g := new(retireeGroup)
	g.exiting, g.exit = context.WithCancel(context.Background())
	return g
}

// add closes s once it has no more to do.
func (g *retireeGroup) add(s *store) {
	g.open.Go(func() {
		s.awaitIdle(g.exiting)
		if err := s.policy.Close(); err != nil {
			s.logError(err)
		}
	})
}

// end closes the stores now, and waits for that.
func (g *retireeGroup) end(context.Context) {
	g.exit()
	g.open.Wait()
}

// awaitIdle waits until no request uses s and its journal is empty, or until ctx ends.
func (s *store) awaitIdle(ctx context.Context) {
	for tick, lastUsed := time.Tick(retirePoll), time.Now(); ; {
		select {
		case <-tick:
		case <-ctx.Done():
			return
		}
		if s.requests.Load() > 0 {
			lastUsed = time.Now()
		} else if !slices.ContainsFunc(s.policy.Monitors(), hasJournal) || time.Since(lastUsed) > retirePatience {
			return
		}
	}
}

func hasJournal(m *monitor.Monitor) bool {
	journal := m.Snapshot().Journal
	return journal != nil && journal.Keys > 0
}
