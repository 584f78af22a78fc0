package caddylimit

import (
	"context"
	"sync"
	"time"
)

// exitPatience bounds how long an exit waits for units to be released.
const exitPatience = 3 * time.Second

// holders are the requests under way that hold units of a concurrency rule on Redis, which
// would outlast the process. Caddy waits neither for WebSockets, nor for a request beyond
// its grace period.
var holders = newRequestGroup()

// A requestGroup is some requests that have to return before the process exits.
type requestGroup struct {
	members sync.RWMutex // each holds it for reading
	ctx     context.Context
	cancel  context.CancelFunc
}

func newRequestGroup() *requestGroup {
	g := new(requestGroup)
	g.ctx, g.cancel = context.WithCancel(context.Background())
	return g
}

// join adds a request until leave is called, and returns a context for it that ends with the
// group. If the group has ended already, so has that context.
func (g *requestGroup) join(parent context.Context) (_ context.Context, leave func()) {
	ctx, cancel := context.WithCancel(parent)
	if !g.members.TryRLock() {
		cancel()
		return ctx, func() {}
	}
	stop := context.AfterFunc(g.ctx, cancel)
	return ctx, func() {
		stop() // ctx lasts as long as parent, for the error routes
		g.members.RUnlock()
	}
}

// end cancels the requests, and waits for them to return.
func (g *requestGroup) end(context.Context) {
	g.cancel()
	returned := make(chan struct{})
	go func() {
		g.members.Lock() // for good, so that no more join
		close(returned)
	}()
	select {
	case <-returned:
	case <-time.After(exitPatience):
	}
}
