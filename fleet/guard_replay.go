package fleet

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/callctx"
)

// This file sends the whole journal: in the background, and when the Guard is closed.

const (
	// looksPerProbe is how often in each ProbeInterval a guard that has a journal looks
	// whether it can be sent.
	looksPerProbe = 20
	// replayers is how many keys are sent at a time. It is one batch for Redis, so a replay
	// delays other calls by no more than that.
	replayers = 64
	// closePatience is for how long Close goes on while the backend answers.
	closePatience = 30 * time.Second
)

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
	j, r := &f.journal, &f.replayer
	if time.Now().After(r.quiet) && f.reportOverflow() {
		r.quiet = time.Now().Add(f.breaker.interval)
	}
	switch isOpen := f.breaker.phase().open(); {
	case isOpen && !f.breaker.isIdle() || time.Now().Before(r.rests):
		j.sweep(j.shard(rand.Uint64()), f.now())
	case f.breaker.isHealthy():
		if f.replayAll(context.Background()) != nil {
			r.rests = time.Now().Add(f.breaker.interval)
		}
	default:
		// Any one key may be on a server that stays down.
		if key, ok := f.anyKey(); ok && f.isDown(key) && !isOpen {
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
