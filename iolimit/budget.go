// Package iolimit limits the bandwidth of readers and writers, per key, over
// any [weir.Backend]. One unit of a rule is one byte, and all the streams on a
// key share its budget.
//
// Bytes move in pieces that fit the rules in force, so a read or write may be
// of any size, and the rules may change while it runs. Under a
// [weir.Concurrency] rule every read and write fails.
//
// A piece is at most 64 KiB, half a token bucket's burst, or a sixteenth of any other
// rule's capacity. Each is a call to the backend, so with a remote one, gather small reads
// and writes with bufio. A token bucket gives the steadiest flow, and a window can leave up
// to one piece of its limit unused. A wait that cannot meet its context's deadline fails at
// once.
package iolimit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/admit"
)

// maxPiece bounds a piece, so that streams on one key take turns.
const maxPiece = 64 << 10

var errUnset = errors.New("iolimit: the context, stream or backend is nil; pass all three to NewReader or NewWriter")

// A budget is one key of one backend. It keeps a context because Read and Write
// take none.
type budget struct {
	ctx     context.Context
	backend weir.Backend
	key     string
	invalid error // what was wrong with the constructor's arguments
}

// newBudget checks the arguments of the named constructor. The constructors
// return no error, so it saves any error for Read or Write to return.
func newBudget(ctx context.Context, hasStream bool, backend weir.Backend, key, constructor string) budget {
	var missing string
	switch {
	case ctx == nil:
		missing = "context"
	case !hasStream:
		missing = "stream"
	case admit.IsMissing(backend):
		missing = "backend"
	default:
		return budget{ctx: ctx, backend: backend, key: key}
	}
	return budget{invalid: fmt.Errorf("iolimit: the %s is nil; pass one to %s", missing, constructor)}
}

// check returns the reason why b cannot be used, or nil.
func (b *budget) check() error {
	if b.invalid == nil && b.backend == nil {
		return errUnset // a zero Reader or Writer
	}
	return b.invalid
}

// piece returns the most bytes to move at once. A token bucket gets half its
// burst, so that it refills rather than overflows while a piece is moved. Other
// rules get less: a window wastes a remainder too small for a piece, and a leaky
// bucket queues only its capacity.
//
// It fails under a concurrency rule, whose units a stream would never release.
func (b *budget) piece() (int, error) {
	most := int64(maxPiece)
	for _, rule := range b.backend.Rules() {
		switch rule.Algorithm {
		case weir.AlgorithmConcurrency:
			return 0, fmt.Errorf("iolimit: rule %.200q limits concurrency, and cannot pace bytes; use a rate, such as weir.TokenBucket", rule)
		case weir.AlgorithmTokenBucket:
			most = min(most, rule.Capacity()/2)
		default:
			most = min(most, rule.Capacity()/16)
		}
	}
	return int(max(most, 1)), nil
}

// take waits until it has charged n bytes, or fewer if the rules have shrunk
// below that, and returns how many.
func (b *budget) take(n int) (int, weir.Decision, error) {
	for {
		d, err := weir.WaitAll(b.ctx, weir.Claim{Backend: b.backend, Key: b.key, N: int64(n)})
		switch {
		case err == nil:
			return n, d, nil
		case errors.Is(err, weir.ErrImpossible) && n > 1:
			piece, err := b.piece()
			if err != nil {
				return 0, d, err
			}
			n = min(n/2, piece)
		case errors.Is(err, weir.ErrQueueFull):
			if err := b.sleep(d); err != nil {
				return 0, d, err
			}
		default:
			return 0, d, err
		}
	}
}

// sleep waits for room in a full queue, failing as a wait in the queue would.
func (b *budget) sleep(d weir.Decision) error {
	if deadline, ok := b.ctx.Deadline(); ok && d.RetryAfter > time.Until(deadline) {
		return &weir.WaitError{Decision: d, Err: context.DeadlineExceeded}
	}
	select {
	case <-time.After(max(d.RetryAfter, time.Millisecond)):
		return nil
	case <-b.ctx.Done():
		return &weir.WaitError{Decision: d, Err: b.ctx.Err()}
	}
}

// settle corrects a charge of paid bytes to those that were used, even if the context has
// ended. If that fails the key stays charged, which errs on the side of the limit.
func (b *budget) settle(taken weir.Decision, paid, used int) {
	claim := weir.Claim{Backend: b.backend, Key: b.key, N: int64(paid)}
	_ = weir.Hold(b.ctx, taken, []weir.Decision{taken}, claim).Settle(0, int64(used))
}
