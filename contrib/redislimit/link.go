package redislimit

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/valkey-io/valkey-go"
)

const (
	// attemptGap is the least time from one attempt to connect to the next.
	attemptGap = 500 * time.Millisecond
	// attemptPatience is how long after an attempt begins calls still wait for it.
	attemptPatience = time.Second
	// drainTime is how long a client that is no longer wanted has to finish its calls.
	drainTime = time.Second
)

// A link holds the client that [Dial] made. It makes a new one when it has none,
// or when the one it has leads to the wrong server. Only calls prompt that, so an
// idle link makes no attempts.
type link struct {
	target  target
	current atomic.Pointer[dialedClient] // nil until an attempt succeeds
	workers sync.WaitGroup
	life    context.Context // ends when the link is closed
	end     context.CancelFunc

	mu     sync.Mutex
	latest *attempt
}

// An attempt is one try at making a client.
type attempt struct {
	began time.Time
	done  chan struct{}
	err   error // may be read once done is closed
}

func newLink(t target) *link {
	l := &link{target: t}
	l.life, l.end = context.WithCancel(context.Background())
	return l
}

func (l *link) eval(ctx context.Context, command, body string, keys []string, rules, calls string) (string, error) {
	client := l.current.Load()
	if client == nil {
		if err := l.await(ctx); err != nil {
			return "", err
		}
		client = l.current.Load()
	}
	reply, err := evalValkey(ctx, client.Client, command, body, keys, rules, calls)
	if err == nil {
		return reply, nil
	}
	var refusal *valkey.ValkeyError
	refused := errors.As(err, &refusal)
	// valkey-go reopens broken connections by itself, but keeps one to a demoted
	// primary. It also stays with a dead primary if it misses Sentinel's notice.
	if isReadOnly(err) || isServerError(err, "MASTERDOWN") || !refused && client.Mode() == valkey.ClientModeSentinel {
		l.replace(client)
	}
	if refused { // perhaps by a server that valkey-go has just tried to log in to
		err = l.target.redact(err)
	}
	return "", err
}

func (l *link) eachPrimary(ctx context.Context, visit func(node) error) error {
	if l.current.Load() == nil {
		if err := l.await(ctx); err != nil {
			return err
		}
	}
	return eachValkeyPrimary(ctx, l.current.Load().Client, visit)
}

// await returns nil once the link has its first client.
func (l *link) await(ctx context.Context) error {
	a := l.replace(nil)
	if a == nil {
		return ErrClosed
	}
	select {
	case <-a.done:
		return a.err
	default:
	}
	select {
	case <-a.done:
		return a.err
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(attemptPatience - time.Since(a.began)):
		return fmt.Errorf("connecting to %s: no answer yet", l.target.address())
	}
}

// replace begins an attempt to put a new client in the place of old, unless old
// has been replaced or another attempt is running or recent. It returns the
// latest attempt, or nil if the link is closed.
func (l *link) replace(old *dialedClient) *attempt {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.life.Err() != nil {
		return nil
	}
	if a := l.latest; a != nil {
		select {
		case <-a.done:
			if l.current.Load() != old || time.Since(a.began) < attemptGap {
				return a
			}
		default:
			return a
		}
	}
	a := &attempt{began: time.Now(), done: make(chan struct{})}
	l.latest = a
	l.workers.Go(func() {
		var client *dialedClient
		if client, a.err = l.target.connect(l.life); a.err == nil {
			l.current.Store(client)
		}
		close(a.done)
		if a.err == nil && old != nil {
			sleep(l.life, drainTime)
			old.close()
		}
	})
	return a
}

func (l *link) close() {
	l.mu.Lock()
	l.end()
	l.mu.Unlock()
	l.workers.Wait()
	if client := l.current.Load(); client != nil {
		client.close()
	}
}

// sleep returns after d, or sooner if ctx ends.
func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
