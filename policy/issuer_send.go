package policy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/replay"
)

// This file sends Redis what a ledger has kept for it. One goroutine at a time does so.

const (
	retryEvery = 250 * time.Millisecond
	// senders is how many marks are sent at a time, which is one batch for Redis.
	senders = 64
	// journalPatience is how long a handover waits for the journals, which may never all be empty at once.
	journalPatience = 30 * time.Second
	// closePatience is how long close goes on trying without progress.
	closePatience = 3 * time.Second
)

var (
	errTooLate  = errors.New("a settlement was dropped, since Redis was down for so long that it may have forgotten an earlier one")
	errOrphaned = errors.New("a settlement was dropped, since the replica that admitted its request in an outage has not handed that over in time")
)

func (l *ledger) keepSending() {
	for tick := time.Tick(retryEvery); ; {
		select {
		case <-l.stop:
			return
		case <-tick:
			l.send(context.Background(), journalPatience)
		}
	}
}

// unsent returns how many settlements are held, and how many marks of outages and their requests are due.
func (l *ledger) unsent() (held, marks int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, o := range []*outage{l.ended, l.current} {
		if o != nil {
			marks += len(o.settled) + 1
		}
	}
	return len(l.held), marks
}

// send tries all that is unsent, if Redis answers.
func (l *ledger) send(ctx context.Context, patience time.Duration) {
	if held, marks := l.unsent(); held+marks == 0 {
		return
	}
	isUp, now := l.canWrite(ctx), l.policy.now()
	l.mu.Lock()
	if !isUp {
		l.downAt = now
	} else if l.current != nil && l.ended == nil {
		l.current.endedAt = now
		l.ended, l.current = l.current, nil
	}
	l.mu.Unlock()
	if isUp {
		l.handOver(ctx, patience)
		l.sendHeld(ctx)
	}
}

// canWrite reports whether Redis takes a mark. One that is out of memory still answers a peek.
func (l *ledger) canWrite(ctx context.Context) bool {
	key := outageKey(l.self, 0)
	d, err := l.marks.TakeContext(ctx, key, 1)
	return stateIn(d, err) != unknown && l.marks.SettleContext(ctx, key, d, -1) == nil
}

// inParallel calls do for each index below n, until one reports a failure. It reports whether none did.
func inParallel(n int, do func(i int) bool) bool {
	var group errgroup.Group
	var failed atomic.Bool
	group.SetLimit(senders)
	for i := 0; i < n && !failed.Load(); i++ {
		group.Go(func() error { failed.CompareAndSwap(false, !do(i)); return nil })
	}
	_ = group.Wait() // none returns an error
	return !failed.Load()
}

// handOver hands over the outage that has ended, if there is one, as far as it can.
func (l *ledger) handOver(ctx context.Context, patience time.Duration) {
	l.mu.Lock()
	o, downAt := l.ended, l.downAt
	l.mu.Unlock()
	if o == nil {
		return
	}
	for len(o.settled) > 0 {
		some := o.settled[:min(len(o.settled), 16*senders)]
		if !inParallel(len(some), func(i int) bool { return l.mark(ctx, ticketID{l.self, some[i]}.key()) != unknown }) {
			return
		}
		l.mu.Lock()
		o.settled = o.settled[len(some):]
		l.mu.Unlock()
	}
	// A refund that came before its charge would find nothing to give back.
	now := l.policy.now()
	if l.policy.hasJournal() && min(now.Sub(o.endedAt), now.Sub(downAt)) < patience {
		return
	}
	// This mark is a block, since that ends at a set time. The guard sends it later if it has to.
	if l.marks.BlockContext(ctx, outageKey(l.self, o.number), o.endedAt.Add(ticketLife+lateMargin).Sub(now)) == nil {
		l.mu.Lock()
		l.ended = nil
		l.mu.Unlock()
	}
}

// hasJournal reports whether some limit has yet to send Redis what it has admitted.
func (p *Policy) hasJournal() bool {
	for own := range p.table.Load().parts() {
		if keys, _, _ := own.counter.guard.Journal(); keys > 0 {
			return true
		}
	}
	return false
}

// sendHeld makes or drops the settlements that are held, oldest first, apart from those that must wait for a handover.
func (l *ledger) sendHeld(ctx context.Context) {
	l.mu.Lock()
	all, downAt := slices.Collect(maps.Values(l.held)), l.downAt
	l.mu.Unlock()
	mayMark, now := map[ticketID]bool{}, l.policy.now()
	all = slices.DeleteFunc(all, func(s *settlement) bool {
		outage := ticketID{s.id.issuer, s.outage}
		if _, isKnown := mayMark[outage]; !isKnown {
			mayMark[outage] = l.isHandedOver(ctx, s.id.issuer, s.outage)
		}
		if !mayMark[outage] && min(now.Sub(downAt), now.Sub(s.made)) > ticketLife {
			l.forget(s, errOrphaned)
		}
		return !mayMark[outage]
	})
	slices.SortFunc(all, func(a, b *settlement) int { return cmp.Compare(a.made.UnixNano(), b.made.UnixNano()) })
	inParallel(len(all), func(i int) bool {
		switch s := all[i]; l.mark(ctx, s.id.key()) {
		case unknown:
			return false
		case marked:
			l.forget(s, nil)
		case unmarked:
			l.forget(s, l.makeLate(ctx, s))
		}
		return true
	})
}

// forget ends the holding of s, and reports its failure, if it has one.
func (l *ledger) forget(s *settlement, failure error) {
	l.policy.options.report(failure)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.settled.add(s.id, l.policy.now())
	delete(l.held, s.id)
	l.heldBytes -= s.size()
}

// makeLate makes s's corrections as of the time of s, so that only what would still count is charged.
func (l *ledger) makeLate(ctx context.Context, s *settlement) error {
	r, now := newReceipt(), l.policy.now()
	defer r.free()
	err := l.policy.readReceipt(r, s.receipt)
	if err != nil {
		return err
	} else if s.outage == 0 && now.Sub(r.expires) > lateMargin { // otherwise the handover has vouched for the marks
		return errTooLate
	}
	l.mover.pin(ctx, r, now)
	at := s.made.UnixNano()
	for i, c := range r.claims {
		late := &replay.Late{At: at, LevelsAt: at, Charges: []replay.Charge{{At: at, Units: c.N}}}
		err = errors.Join(err, weir.SettleEach(replay.With(ctx, late), r.each[i:i+1], c))
	}
	return err
}

// close sends what is unsent, for as long as that gets anywhere.
func (l *ledger) close() error {
	l.mu.Lock()
	wasClosed := l.isClosed
	l.isClosed = true
	l.mu.Unlock()
	if wasClosed {
		return nil
	}
	close(l.stop)
	l.stopped.Wait()
	held, marks := l.unsent()
	for giveUp := time.Now().Add(closePatience); held+marks > 0 && time.Now().Before(giveUp); {
		before := held + marks
		l.send(context.Background(), journalPatience)
		if held, marks = l.unsent(); held+marks < before {
			giveUp = time.Now().Add(closePatience)
		} else {
			time.Sleep(retryEvery)
		}
	}
	l.send(context.Background(), 0)
	err := l.marks.Close()
	if held, _ = l.unsent(); held > 0 {
		return fmt.Errorf("%w: %d settlements could not be sent", fleet.ErrDropped, held)
	}
	return err
}
