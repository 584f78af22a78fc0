package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/callctx"
	"github.com/weir/weir/internal/replay"
)

// This file sends the journal to the backend: a key's entry before any other call on that key,
// and the rest in the background.

const (
	// looksPerProbe is how often in each ProbeInterval a guard that has a journal looks
	// whether it can be sent.
	looksPerProbe = 20
	// replayers is how many keys are sent at a time. It is one batch for Redis, so a replay
	// delays other calls by no more than that.
	replayers = 64
	// refundsPerCall is how many go in one call to Redis.
	refundsPerCall = 64
	// flushPatience is for how many Timeouts a call waits for its key's entry to be sent.
	flushPatience = 4
	// closePatience is for how long Close goes on while the backend answers.
	closePatience = 30 * time.Second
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

// A replayer is the background's state. Only the function that its timer runs uses the plain fields.
type replayer struct {
	timing       atomic.Bool // the timer is set, or its function is running
	rests, quiet time.Time   // until when it sends nothing, and reports no overflow
}

// lookLater sets the replayer's timer, unless it is set.
func (f *guardFamily) lookLater() {
	if r := &f.replayer; !r.timing.Load() && !f.journal.closed.Load() && r.timing.CompareAndSwap(false, true) {
		time.AfterFunc(max(f.breaker.interval/looksPerProbe, time.Millisecond), f.look)
	}
}

// look sends the journal if the backend is up. If the node is too idle to find out, it probes.
func (f *guardFamily) look() {
	j, r, ctx := &f.journal, &f.replayer, context.Background()
	if time.Now().After(r.quiet) && f.reportOverflow() {
		r.quiet = time.Now().Add(f.breaker.interval)
	}
	switch isOpen := f.breaker.phase().open(); {
	case isOpen && !f.breaker.isIdle() || time.Now().Before(r.rests):
		j.sweep(j.shard(rand.Uint64()), f.now())
	case f.breaker.isHealthy():
		if f.replayAll(ctx) != nil {
			r.rests = time.Now().Add(f.breaker.interval)
		}
	default:
		// Any one key may be on a server that stays down.
		if key, ok := f.anyKey(); ok && f.isDown(ctx, f.root, key) && !isOpen {
			r.rests = time.Now().Add(f.breaker.interval)
		}
	}
	if r.timing.Store(false); j.keys.Load() > 0 || j.overflowed.Load() > 0 {
		f.lookLater()
	}
}

// reportOverflow tells OnError of what has had no room since it last did, if anything has.
func (f *guardFamily) reportOverflow() bool {
	n := f.journal.overflowed.Swap(0)
	if n > 0 {
		f.tell(fmt.Errorf("%w: %d had no room in its %d bytes; raise MaxJournal", ErrDropped, n, f.journal.maxBytes))
	}
	return n > 0
}

// anyKey returns a random one of the journal's keys.
func (f *guardFamily) anyKey() (string, bool) {
	for i, first := uint64(0), rand.Uint64N(journalShards); i < journalShards; i++ {
		if keys := f.journal.sweep(f.journal.shard(first+i), f.now()); len(keys) > 0 {
			return keys[0], true
		}
	}
	return "", false
}

// replayAll tries once to send each key's entry, and returns the first failure. It gives up if an
// outage begins, or many fail in a row. Those do not count against the backend, which may only
// be busy with them.
func (f *guardFamily) replayAll(ctx context.Context) error {
	var senders errgroup.Group
	var failures atomic.Int64
	senders.SetLimit(replayers)
	phase := f.breaker.phase()
	goesOn := func() bool {
		now := f.breaker.phase()
		return failures.Load() < replayers && ctx.Err() == nil && (now == phase || !now.open())
	}
	for i, first := uint64(0), rand.Uint64N(journalShards); i < journalShards && goesOn(); i++ {
		for _, key := range f.journal.sweep(f.journal.shard(first+i), f.now()) {
			if !goesOn() {
				break
			}
			senders.Go(func() error {
				err := f.catchUp(ctx, key)
				if err != nil {
					failures.Add(1)
				} else {
					failures.Store(0)
				}
				return err
			})
		}
	}
	err := senders.Wait()
	if err != nil {
		f.tell(err)
	}
	return err
}

// closeJournal sends what it can, and returns an error for the rest.
func (f *guardFamily) closeJournal() (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), closePatience)
	defer cancel()
	// It goes on for as long as it gets anywhere, and a client that has to reconnect has a moment.
	for least, giveUp := f.journal.keys.Load(), time.Now().Add(callctx.Timeout); least > 0 && ctx.Err() == nil; {
		err = f.replayAll(ctx)
		if left := f.journal.keys.Load(); left < least {
			least, giveUp = left, time.Now().Add(callctx.Timeout)
		} else if time.Now().After(giveUp) {
			break
		} else {
			time.Sleep(callctx.Timeout / 4)
		}
	}
	f.reportOverflow()
	if lost := f.journal.close(); lost > 0 {
		return fmt.Errorf("%w: those of %d keys could not be sent before Close: %w", ErrDropped, lost, cmp.Or(err, ErrOutage))
	}
	return nil
}
