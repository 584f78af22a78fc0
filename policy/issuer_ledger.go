package policy

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/replay"
)

// These bound what a ledger keeps for Redis: settlements, and the numbers of requests that need only a mark.
const (
	maxHeldBytes = 64 << 20
	maxUnmarked  = 8 << 20
)

var errLedgerFull = fmt.Errorf("%w, and no more settlements can wait for it; send this one again later", fleet.ErrOutage)

// A ledger makes each settlement once among all the replicas on a Redis. Only the replica that
// makes a request's mark there corrects its charges, so without Redis a settlement is held.
//
// The exception is a request that a fallback has admitted. Its charge is only in that replica's journal, so
// it belongs to that replica's outage, and until the outage ends only that replica settles it, with no mark.
// Afterwards the replica hands the outage over: it sends those marks, waits for its journals, and
// then marks the outage itself, for as long as those marks are sure to last. A settlement of such a
// request elsewhere is held until that mark is seen.
//
// A mark is the one unit of a concurrency rule, and is never released. With that kind of rule, a
// take whose answer is lost is undone, so a mark can be tried again.
type ledger struct {
	policy  *Policy
	marks   *fleet.Guard
	self    [saltSize]byte // this replica, as in its tickets' ids
	settled *ticketSet     // those that this replica knows of
	mover   *mover

	mu        sync.Mutex // guards the next seven
	held      map[ticketID]*settlement
	heldBytes int
	outages   uint64    // how many have begun
	current   *outage   // nil if there is none
	ended     *outage   // the one before, until it has been handed over
	downAt    time.Time // when Redis last failed to answer
	isClosed  bool

	stop    chan struct{}
	stopped sync.WaitGroup
}

// An outage is a time in which this replica's fallbacks have admitted requests.
type outage struct {
	number  uint64   // from 1
	settled []uint64 // the numbers of those that were settled in it, and have yet to be marked
	endedAt time.Time
}

// A settlement is one that has yet to be marked.
type settlement struct {
	id     ticketID
	outage uint64
	made   time.Time
	// receipt has the corrections as its claims. They are bytes, so that a reload may replace their limits.
	receipt string
}

// size is about how many bytes s takes.
func (s *settlement) size() int { return 150 + len(s.receipt) }

// A markState is what is known of a mark.
type markState uint8

const (
	unknown markState = iota
	unmarked
	marked
)

func newLedger(s *Issuer) (*ledger, error) {
	p := s.policy
	// A limit's prefix has no parentheses, since its name is escaped.
	backend, err := p.stores.redis.Limiter(p.stores.prefixOf("")+"(tickets)", []weir.Rule{markRule})
	if err != nil {
		return nil, err
	}
	l := &ledger{policy: p, self: s.sealer.salt, settled: &s.settled, mover: &s.mover, held: map[ticketID]*settlement{}, stop: make(chan struct{})}
	l.marks, err = fleet.NewGuard(backend, fleet.GuardConfig{
		Fallback: fleet.FallbackDeny, Timeout: p.stores.Timeout, OnError: func(err error) { p.options.report(in("tickets", err)) },
	})
	if err == nil {
		l.stopped.Go(l.keepSending)
	}
	return l, err
}

var markRule = weir.Concurrency(1, settledMemory)

// stateIn returns what the answer to a take or a peek of a mark says of the time before it.
func stateIn(d weir.Decision, err error) markState {
	switch {
	case err != nil || d.Fallback:
		return unknown
	case d.Allowed:
		return unmarked
	}
	return marked
}

func (l *ledger) look(ctx context.Context, key string) markState {
	return stateIn(l.marks.PeekContext(ctx, key, 1))
}

// mark makes a mark, and returns its state before.
func (l *ledger) mark(ctx context.Context, key string) markState {
	return stateIn(l.marks.TakeContext(ctx, key, 1))
}

// outageKey returns that of the mark by which a replica hands over one of its outages.
func outageKey(issuer [saltSize]byte, number uint64) string {
	return "outage " + ticketID{issuer, number}.key()
}

// isHandedOver reports whether a replica's outage has been. Outage 0 stands for none.
func (l *ledger) isHandedOver(ctx context.Context, issuer [saltSize]byte, outage uint64) bool {
	return outage == 0 || l.look(ctx, outageKey(issuer, outage)) == marked
}

// currentOutage returns the number of the outage that a request belongs to, if a fallback has just admitted it.
func (l *ledger) currentOutage() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.current == nil {
		l.outages++
		l.current = &outage{number: l.outages}
	}
	return l.current.number
}

// stateHere returns what this replica can tell of r's mark without Redis, and sets r.isInOutage. The caller holds l.mu.
func (l *ledger) stateHere(r *receipt) markState {
	r.isInOutage = l.current != nil && r.id.issuer == l.self && r.outage == l.current.number
	switch {
	case l.held[r.id] != nil || l.settled.has(r.id):
		return marked
	case r.isInOutage:
		return unmarked
	}
	return unknown
}

// stateOf returns whether r's request has been settled. It takes r out of an outage that has been
// handed over, since a renewed ticket would outlast the mark of that.
func (l *ledger) stateOf(ctx context.Context, r *receipt) markState {
	l.mu.Lock()
	state := l.stateHere(r)
	l.mu.Unlock()
	if state == unknown && l.isHandedOver(ctx, r.id.issuer, r.outage) {
		r.outage, state = 0, l.look(ctx, r.id.key())
	}
	return state
}

// settle makes r's corrections, now or later, unless its request has been settled. It reports false
// if it knows that it has.
func (l *ledger) settle(ctx context.Context, r *receipt, now time.Time) (first bool, _ error) {
	state, err := l.markHere(r, now)
	if err != nil {
		return false, err
	}
	// This replica's own corrections follow its journal, so they need not wait for its handover.
	if state == unknown && (r.id.issuer == l.self || l.isHandedOver(ctx, r.id.issuer, r.outage)) {
		state = l.mark(ctx, r.id.key())
	}
	if state == unknown {
		return l.hold(ctx, r, now)
	}
	if l.settled.add(r.id, now); state == unmarked {
		l.mover.pin(ctx, r, now)
		// An error would have the caller try again, which could change nothing.
		l.policy.options.report(weir.SettleEach(ctx, r.each, r.claims...))
	}
	return state == unmarked, nil
}

// markHere is mark for what this replica can tell without Redis.
func (l *ledger) markHere(r *receipt, now time.Time) (markState, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if state := l.stateHere(r); state != unmarked {
		return state, nil
	}
	if l.isClosed || len(l.current.settled) == maxUnmarked {
		return unknown, errLedgerFull
	}
	l.settled.add(r.id, now)
	l.current.settled = append(l.current.settled, r.id.number)
	return unmarked, nil
}

// hold keeps r's corrections for later, and reports whether they are the first of its request here. A repeat
// may have found a mark meanwhile, but that may be this call's own, which timed out and is being undone.
func (l *ledger) hold(ctx context.Context, r *receipt, now time.Time) (first bool, err error) {
	s := &settlement{id: r.id, outage: r.outage, made: now, receipt: string(r.appendTo(nil))}
	l.mu.Lock()
	switch {
	case l.held[s.id] != nil:
	case l.isClosed || l.heldBytes+s.size() > maxHeldBytes:
		err = errLedgerFull
	default:
		l.held[s.id], l.heldBytes, first = s, l.heldBytes+s.size(), true
	}
	l.mu.Unlock()
	if first {
		r.preview(ctx)
	}
	return first, err
}

// preview has this replica's mirrors follow r's corrections, apart from its refunds. Those may be repeats, and
// the units that the mirror gave out again would become debt.
func (r *receipt) preview(ctx context.Context) {
	for i, c := range r.claims {
		if c.N > 0 || r.each[i].Concurrent {
			// This goes round the monitor, which would count it twice. A mirror cannot fail.
			_ = c.Backend.(*Backend).Unwrap().SettleContext(replay.Preview(ctx), c.Key, r.each[i], c.N)
		}
	}
}
