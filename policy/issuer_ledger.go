package policy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/replay"
)

// This file makes each settlement once among all the replicas on a Redis.

const (
	// maxHeldBytes bounds the settlements that an outage holds up.
	maxHeldBytes = 64 << 20
	// retryEvery is how often they are tried.
	retryEvery = 250 * time.Millisecond
	// replayGrace is how long another replica may take to send its journal once Redis is back. A refund
	// that came before its charge would find nothing to give back.
	replayGrace = 5 * time.Second
	// senders is how many are sent at a time, which is one batch for Redis.
	senders = 64
	// closePatience is how long close goes on trying while Redis does not answer.
	closePatience = 2 * time.Second
)

// A ledger marks on Redis the requests that have been settled. Only the replica that has made a
// request's mark corrects its charges.
//
// A mark is the one unit of a concurrency rule, under the request's id, and is never released. With
// that kind of rule, a take whose answer is lost is undone, so a mark can be tried again.
type ledger struct {
	policy *Policy
	marks  *fleet.Guard

	mu        sync.Mutex // guards the next four
	held      map[ticketID]*settlement
	heldBytes int
	downAt    time.Time // when Redis last failed to answer
	isClosed  bool

	stop    chan struct{}
	stopped sync.WaitGroup
}

// A settlement is a receipt whose claims are corrections, and which has yet to be marked.
type settlement struct {
	receipt
	made time.Time // by the policy's clock
	// waitsFrom is the real time at which it was made, if it has to follow another replica's journal.
	waitsFrom time.Time
}

// A markState is what is known of whether a request has been settled.
type markState uint8

const (
	unknown markState = iota
	unsettled
	settled
)

func newLedger(p *Policy) (*ledger, error) {
	// A limit's prefix has no parentheses, since its name is escaped.
	backend, err := p.stores.redis.Limiter(p.stores.prefixOf("")+"(tickets)", []weir.Rule{weir.Concurrency(1, settledMemory)})
	if err != nil {
		return nil, err
	}
	l := &ledger{policy: p, held: map[ticketID]*settlement{}, stop: make(chan struct{})}
	l.marks, err = fleet.NewGuard(backend, fleet.GuardConfig{
		Fallback: fleet.FallbackDeny, Timeout: p.stores.Timeout, OnError: func(err error) { p.options.report(in("tickets", err)) },
	})
	if err == nil {
		l.stopped.Go(l.keepSending)
	}
	return l, err
}

// stateIn returns what the answer to a take or a peek of a mark says of the time before it.
func (l *ledger) stateIn(d weir.Decision, err error) markState {
	switch {
	case err != nil || d.Fallback:
		l.mu.Lock()
		defer l.mu.Unlock()
		l.downAt = time.Now()
		return unknown
	case d.Allowed:
		return unsettled
	}
	return settled
}

func (l *ledger) look(ctx context.Context, id ticketID) markState {
	if l.isHeld(id) {
		return settled
	}
	return l.stateIn(l.marks.PeekContext(ctx, id.key(), 1))
}

func (l *ledger) isHeld(id ticketID) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.held[id] != nil
}

// settle makes r's corrections, now or later, unless its request has been settled. It reports false
// if it knows that it has. isOwn says that this replica admitted the request.
func (l *ledger) settle(ctx context.Context, r *receipt, isOwn bool) (first bool, err error) {
	if l.isHeld(r.id) {
		return false, nil
	}
	s, state := &settlement{receipt: *r, made: l.policy.now()}, unknown
	if !isOwn && r.refundsFallback() {
		s.waitsFrom = time.Now()
		if l.look(ctx, r.id) == settled {
			state = settled
		}
	} else {
		state = l.stateIn(l.marks.TakeContext(ctx, r.id.key(), 1))
	}
	switch state {
	case settled:
		return false, nil
	case unsettled:
		// An error would have the caller try again, which could change nothing.
		l.policy.options.report(weir.SettleEach(ctx, r.each, r.claims...))
		return true, nil
	}
	s.claims, s.each = slices.Clone(r.claims), slices.Clone(r.each) // r will be reused
	if first, err = l.hold(s); first {
		s.preview(ctx)
	}
	return first, err
}

// refundsFallback reports whether r gives back some of a charge that a fallback admitted.
func (r *receipt) refundsFallback() bool {
	for i := range r.claims {
		if r.claims[i].N < 0 && r.each[i].Fallback {
			return true
		}
	}
	return false
}

// size is about how many bytes s takes.
func (s *settlement) size() int { return 300 + 200*len(s.claims) + s.textSize() }

// hold keeps s for later, and reports whether it is its request's first.
func (l *ledger) hold(s *settlement) (bool, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.held[s.id] != nil:
		return false, nil
	case l.isClosed || l.heldBytes+s.size() > maxHeldBytes:
		return false, fmt.Errorf("%w, and no more settlements can wait for it; send this one again later", fleet.ErrOutage)
	}
	l.held[s.id], l.heldBytes = s, l.heldBytes+s.size()
	return true, nil
}

// preview has this replica's mirrors follow s. It leaves out a refund of what a fallback has admitted. The
// journal still has that charge whole, and would grow into a debt if the mirror gave the units out again.
func (s *settlement) preview(ctx context.Context) {
	for i, c := range s.claims {
		if c.N > 0 || !s.each[i].Fallback {
			// This goes round the monitor, which would count it twice. A mirror cannot fail.
			_ = c.Backend.(*Backend).Unwrap().SettleContext(replay.Preview(ctx), c.Key, s.each[i], c.N)
		}
	}
}

func (l *ledger) keepSending() {
	for tick := time.Tick(retryEvery); ; {
		select {
		case <-l.stop:
			return
		case <-tick:
			l.sendHeld(replayGrace)
		}
	}
}

// sendHeld tries the settlements that are held, until Redis fails. It returns how many are left.
func (l *ledger) sendHeld(grace time.Duration) (left int) {
	l.mu.Lock()
	var some *settlement
	for _, some = range l.held {
		break
	}
	l.mu.Unlock()
	ctx := context.Background()
	if some != nil && l.stateIn(l.marks.PeekContext(ctx, some.id.key(), 1)) != unknown {
		l.sendAll(ctx, grace)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.held)
}

func (l *ledger) sendAll(ctx context.Context, grace time.Duration) {
	l.mu.Lock()
	all, isUpForLong := slices.Collect(maps.Values(l.held)), time.Since(l.downAt) >= grace
	l.mu.Unlock()
	slices.SortFunc(all, func(a, b *settlement) int { return cmp.Compare(a.made.UnixNano(), b.made.UnixNano()) })
	var group errgroup.Group
	var failed atomic.Bool
	group.SetLimit(senders)
	for _, s := range all {
		if failed.Load() {
			break
		}
		if s.waitsFrom.IsZero() || isUpForLong && time.Since(s.waitsFrom) >= grace {
			group.Go(func() error { failed.CompareAndSwap(false, !l.send(ctx, s)); return nil })
		}
	}
	_ = group.Wait() // none returns an error
}

var errTooLate = errors.New("a settlement was dropped, since Redis was down for so long that it may have forgotten an earlier one")

// send marks a settlement that was held, and makes it if it is the first. It reports whether Redis answered.
func (l *ledger) send(ctx context.Context, s *settlement) bool {
	switch l.stateIn(l.marks.TakeContext(ctx, s.id.key(), 1)) {
	case unknown:
		return false
	case unsettled:
		// A request that was admitted in the outage cannot have been marked before it.
		if l.policy.now().Before(s.expires) || slices.ContainsFunc(s.each, func(d weir.Decision) bool { return d.Fallback }) {
			l.policy.options.report(s.makeLate(ctx))
		} else {
			l.policy.options.report(errTooLate)
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.held, s.id)
	l.heldBytes -= s.size()
	return true
}

// makeLate makes s's corrections as of the time of s, so that only what would still count is charged.
func (s *settlement) makeLate(ctx context.Context) (err error) {
	at := s.made.UnixNano()
	for i, c := range s.claims {
		late := &replay.Late{At: at, LevelsAt: at, Charges: []replay.Charge{{At: at, Units: c.N}}}
		err = errors.Join(err, weir.SettleEach(replay.With(ctx, late), s.each[i:i+1], c))
	}
	return err
}

// close sends what is held, for as long as that gets anywhere.
func (l *ledger) close() error {
	l.mu.Lock()
	wasClosed, left := l.isClosed, len(l.held)
	l.isClosed = true
	l.mu.Unlock()
	if wasClosed {
		return nil
	}
	close(l.stop)
	l.stopped.Wait()
	for giveUp := time.Now().Add(closePatience); left > 0 && time.Now().Before(giveUp); {
		before := left
		if left = l.sendHeld(0); left < before {
			giveUp = time.Now().Add(closePatience)
		} else {
			time.Sleep(retryEvery)
		}
	}
	if err := l.marks.Close(); left == 0 {
		return err
	}
	return fmt.Errorf("%w: %d settlements could not be sent", fleet.ErrDropped, left)
}
