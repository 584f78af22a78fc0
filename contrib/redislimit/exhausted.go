package redislimit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// A command that found no connection tries again when one of ours ends. Since other users
	// of the client give no notice, it also does so after pauses that double between these two.
	firstPoolPause, lastPoolPause = time.Millisecond, 128 * time.Millisecond
	// poolPatience is the longest that a command waits for a connection.
	poolPatience = 10 * time.Second
)

// A waitingRoom holds the commands that go-redis turned away unsent. It does that, instead of
// making them wait, when MaxActiveConns is less than PoolSize.
type waitingRoom struct {
	freed  chan struct{} // unbuffered, so that it wakes the command that has waited longest
	closed <-chan struct{}
	gate   *ringGate // nil unless the client is a Ring
}

// do calls command until that finds a connection. On a Ring, shard is the server that it goes to.
func (w waitingRoom) do(ctx context.Context, shard *redis.Client, command func() error) error {
	send := func() error { return w.gate.do(shard, command) }
	err := send()
	if errors.Is(err, redis.ErrPoolExhausted) {
		err = w.retry(ctx, send)
	}
	select {
	case w.freed <- struct{}{}:
	default:
	}
	return err
}

func (w waitingRoom) retry(ctx context.Context, send func() error) error {
	began := time.Now()
	for pause := firstPoolPause; ; pause = min(2*pause, lastPoolPause) {
		select {
		case <-w.freed:
		case <-time.After(pause):
		case <-w.closed:
			return ErrClosed
		case <-ctx.Done():
			return ctx.Err()
		}
		err := send()
		if !errors.Is(err, redis.ErrPoolExhausted) {
			return err
		}
		if time.Since(began) > poolPatience {
			return fmt.Errorf("%w for %v; raise the client's MaxActiveConns", err, poolPatience)
		}
	}
}
