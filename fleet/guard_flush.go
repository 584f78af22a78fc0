package fleet

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/replay"
)

// This file sends one key's entry of the journal to the backend.

const (
	// refundsPerCall is how many go in one call to Redis.
	refundsPerCall = 64
	// flushPatience is for how many Timeouts a call waits for its key's entry to be sent.
	flushPatience = 4
)

// A flush is one attempt at sending a key's entry.
type flush struct {
	done chan struct{}
	err  error // may be read once done is closed
}

// catchUp returns nil once the backend has what the journal now holds for a key.
func (f *guardFamily) catchUp(ctx context.Context, key string) error {
	// An attempt that has begun may miss the latest changes, but the one after it cannot.
	for range 2 {
		attempt, joined := f.beginFlush(key)
		if attempt == nil {
			break
		}
		select {
		case <-attempt.done:
		case <-ctx.Done():
			return ctx.Err()
		}
		if attempt.err != nil || !joined {
			return attempt.err
		}
	}
	return nil
}

// beginFlush returns the attempt to send a key's entry, and whether it had begun already. It
// returns nil if there is no entry.
func (f *guardFamily) beginFlush(key string) (_ *flush, joined bool) {
	s := f.journal.lock(key)
	defer s.mu.Unlock()
	e := s.entries[key]
	if e == nil {
		return nil, false
	}
	if e.flush != nil {
		return e.flush, true
	}
	attempt, via := &flush{done: make(chan struct{})}, e.via
	e.flush, key = attempt, e.key
	go func() {
		// A backend that has no ids loses a step that fails, so none is risked on a doubtful one.
		if !f.breaker.isHealthy() {
			attempt.err = f.peek(context.Background(), via.backend, key)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		if attempt.err == nil {
			attempt.err = f.sendSteps(s, e)
		}
		if attempt.err == nil {
			e.seal(f.now())
			attempt.err = f.sendSteps(s, e)
		}
		e.flush = nil
		f.journal.update(s, e)
		close(attempt.done)
	}()
	return attempt, false
}

// sendSteps makes the steps that e has now, until one fails. The caller holds the lock of s,
// which is let go during each call.
func (f *guardFamily) sendSteps(s *journalShard, e *entry) (err error) {
	for left := len(e.steps); left > 0 && err == nil; left-- {
		do := e.steps[0]
		s.mu.Unlock()
		do, err = f.sendStep(do)
		if s.mu.Lock(); do == nil && err != nil {
			s.droppedAt = max(s.droppedAt, f.now())
		}
		switch {
		case len(e.steps) == 0: // the journal has been closed
			return err
		case do != nil:
			e.steps[0] = do
		default:
			e.steps[0], e.steps = nil, e.steps[1:]
		}
	}
	return err
}

// sendStep makes one call. If that leaves something to do, it returns the step that does it. The
// error is nil if the backend has answered.
func (f *guardFamily) sendStep(do step) (rest step, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), f.timeout)
	defer cancel()
	if err = do(ctx); err == nil {
		return nil, nil
	}
	if rest = resender(err); rest != nil {
		return rest, err
	}
	f.journal.dropped.Add(1)
	f.tell(fmt.Errorf("%w: %w", ErrDropped, err))
	if errors.Is(err, replay.ErrTooLate) || errors.Is(err, weir.ErrFull) {
		return nil, nil
	}
	return nil, err
}

// resender returns the step that completes a correction which has failed with err, or nil if
// sending it again could make it twice.
func resender(err error) step {
	var pending *replay.Pending
	if errors.As(err, &pending) {
		return pending.Await
	}
	return nil
}

// seal turns all that e holds into steps.
func (e *entry) seal(now int64) {
	e.forgetLapsed(now)
	key, via := e.key, e.via
	if at := e.reset; at != 0 {
		e.steps = append(e.steps, func(ctx context.Context) error {
			return via.backend.ResetContext(replay.With(ctx, &replay.Late{At: at}), key)
		})
	}
	if e.lifted != 0 {
		e.steps = append(e.steps, via.blockStep(key, e.lifted, 0))
	}
	if e.blocked != 0 {
		e.steps = append(e.steps, via.blockStep(key, e.blocked, e.blockedUntil))
	}
	if len(e.tally.spans) > 0 {
		e.steps = append(e.steps, via.chargeStep(key, e.tally))
	}
	perCall := 1
	if via.clock != nil {
		perCall = refundsPerCall
	}
	e.sealedRefunds = cap(e.refunds)
	for refunds := range slices.Chunk(e.refunds, perCall) {
		e.steps = append(e.steps, refundStep(key, refunds))
	}
	e.reset, e.lifted, e.blocked, e.blockedUntil, e.refunds, e.tally = 0, 0, 0, 0, nil, tally{}
}

// blockStep returns the step for a block that was made at a time, and lasts until another. If that
// is 0, it lifts one.
func (s *fallback) blockStep(key string, at, until int64) step {
	return func(ctx context.Context) error {
		left := time.Duration(max(until-s.now(), 0))
		if until != 0 && left == 0 {
			return nil
		}
		err := s.backend.BlockContext(replay.With(ctx, &replay.Late{At: at, Until: until}), key, left)
		if err != nil && resender(err) == nil && !errors.Is(err, weir.ErrFull) && !errors.Is(err, replay.ErrTooLate) && until != 0 {
			return &replay.Pending{Err: err, Await: s.blockStep(key, at, until)} // twice is the same as once
		}
		return err
	}
}

func refundStep(key string, refunds []refund) step {
	return func(ctx context.Context) error {
		var late replay.Late
		claims, each := make([]weir.Claim, len(refunds)), make([]weir.Decision, len(refunds))
		for i, r := range refunds {
			claims[i], each[i], late.At = weir.Claim{Backend: r.via.backend, Key: key, N: -r.units}, r.taken, max(late.At, r.at)
		}
		return weir.SettleEach(replay.With(ctx, &late), each, claims...)
	}
}

func (s *fallback) chargeStep(key string, t tally) step {
	return func(ctx context.Context) error {
		now := s.now()
		t.advance(s.backend.Rules(), s.share.nodes, now)
		isConcurrency := t.rules[0].Algorithm == weir.AlgorithmConcurrency
		if isConcurrency && s.clock == nil {
			// It would put older units in the present window, where their release would miss them.
			t.spans = slices.DeleteFunc(t.spans, func(o span) bool { return lapse(t.rules[0], o.last) < lapse(t.rules[0], now) })
		}
		late, amount := t.describe(now)
		if amount == 0 {
			return nil
		}
		taken := weir.Decision{Allowed: true, Fallback: true, UnixNano: late.At, Concurrent: isConcurrency}
		return s.backend.SettleContext(replay.With(ctx, late), key, taken, amount)
	}
}
