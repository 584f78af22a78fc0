package kvlimit

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/weir/weir/internal/callctx"
)

// turns lets one call at a time use each client's counts, since a Store cannot add to one
// atomically. It holds nothing for a client that has no call under way.
type turns struct {
	mu    sync.Mutex
	lines map[string]*line
}

// A line is the calls under way for one client.
type line struct {
	free     chan struct{} // holds a value while it is nobody's turn
	calls    int
	timeouts int   // how many calls the Store has kept until its timeout
	timeout  error // the last of those
}

// A turn is one call's place at the head of a line.
type turn struct {
	turns  *turns
	client string
	line   *line
	// timeout is set if the Store timed out while this call waited. The call then fails too,
	// or the last in a line would wait for the timeouts of all the others.
	timeout error
}

// take waits for the client's earlier calls, or until ctx is done. The turn must be ended.
func (t *turns) take(ctx context.Context, client string) (turn, error) {
	l, isFirst, timeouts := t.join(client)
	if !isFirst {
		select {
		case <-l.free:
		case <-ctx.Done():
			t.leave(client, l)
			return turn{}, fmt.Errorf("kvlimit: waiting for the client's earlier calls: %w", ctx.Err())
		}
	}
	own := turn{turns: t, client: client, line: l}
	if l.timeouts > timeouts { // only the call whose turn it is changes these
		own.timeout = l.timeout
	}
	return own, nil
}

func (t *turns) join(client string) (l *line, isFirst bool, timeouts int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if l = t.lines[client]; l == nil {
		l = &line{free: make(chan struct{}, 1)}
		t.lines[client] = l
	}
	l.calls++
	return l, l.calls == 1, l.timeouts
}

func (t *turns) leave(client string, l *line) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if l.calls--; l.calls == 0 {
		delete(t.lines, client)
	}
}

// use runs call, which asks the Store, unless that has just timed out.
func (t turn) use(ctx context.Context, call func() (Result, error)) (Result, error) {
	if t.timeout != nil {
		return Result{}, t.timeout
	}
	r, err := call()
	if errors.Is(err, context.DeadlineExceeded) && callctx.Ended(ctx) == nil {
		t.turns.mu.Lock()
		defer t.turns.mu.Unlock()
		t.line.timeouts, t.line.timeout = t.line.timeouts+1, err
	}
	return r, err
}

func (t turn) end() {
	t.line.free <- struct{}{}
	t.turns.leave(t.client, t.line)
}
