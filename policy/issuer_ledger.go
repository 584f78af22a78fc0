package policy

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/replay"
)

// maxHeldBytes bounds what a ledger keeps for Redis.
const maxHeldBytes = 64 << 20

var errLedgerFull = fmt.Errorf("%w, and no more settlements can wait for it; send this one again later", fleet.ErrOutage)

// A ledger makes each settlement once among all the replicas on a Redis. Only the replica that
// makes a request's mark there corrects its charges, so without Redis a settlement is held.
//
// The exception is a request that a fallback has admitted. Its charge is only in that replica's journal, so
// it belongs to that replica's outage, and until the outage ends only that replica settles it, with no mark.
// Afterwards the replica hands the outage over: it sends those marks, waits for its journals, and
// then marks the outage itself. The others hold their settlements of such requests until they see that.
//
// A mark is the one unit of a concurrency rule, and is never released. With that kind of rule, a
// take whose answer is lost is undone, so a mark can be tried again.
type ledger struct {
	policy  *Policy
	marks   *fleet.Guard
	self    [saltSize]byte // this replica, as in its tickets' ids
	settled *ticketSet     // those that this replica knows of

	mu        sync.Mutex // guards the next seven
	held      map[ticketID]*settlement
	heldBytes int
	outages   uint64    // how many have begun
	current   *outage   // nil if there is none
	ended     []*outage // those that have yet to be handed over, oldest first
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

// bytesPerNumber is about what each of an outage's settled takes.
const bytesPerNumber = 16

// A settlement is a receipt whose claims are corrections, and which has yet to be marked.
type settlement struct {
	receipt
	made time.Time
}

// size is about how many bytes s takes.
func (s *settlement) size() int { return 300 + 200*len(s.claims) + s.textSize() }

// A markState is what is known of a mark.
type markState uint8

const (
	unknown markState = iota
	unmarked
	marked
)

func newLedger(p *Policy, self [saltSize]byte, settled *ticketSet) (*ledger, error) {
	// A limit's prefix has no parentheses, since its name is escaped.
	backend, err := p.stores.redis.Limiter(p.stores.prefixOf("")+"(tickets)", []weir.Rule{markRule})
	if err != nil {
		return nil, err
	}
	l := &ledger{policy: p, self: self, settled: settled, held: map[ticketID]*settlement{}, stop: make(chan struct{})}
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

// isInOutage reports whether r belongs to an outage of this replica's that has not ended. The caller holds l.mu.
func (l *ledger) isInOutage(r *receipt) bool {
	return l.current != nil && r.id.issuer == l.self && r.outage == l.current.number
}

// mayMark reports whether r belongs to no other replica's outage, or to one that has been handed over.
func (l *ledger) mayMark(ctx context.Context, r *receipt) bool {
	return r.outage == 0 || r.id.issuer == l.self || l.look(ctx, outageKey(r.id.issuer, r.outage)) == marked
}

// stateOf returns whether r's request has been settled. It takes r out of an outage that has been
// handed over, since a renewed ticket may outlast the mark of that.
func (l *ledger) stateOf(ctx context.Context, r *receipt) markState {
	l.mu.Lock()
	isSettled, isInOutage := l.held[r.id] != nil || l.settled.has(r.id), l.isInOutage(r)
	l.mu.Unlock()
	switch {
	case isSettled:
		return marked
	case isInOutage:
		return unmarked
	case r.outage != 0 && l.look(ctx, outageKey(r.id.issuer, r.outage)) == marked:
		r.outage = 0
	case r.outage != 0 && r.id.issuer != l.self:
		return unknown
	}
	return l.look(ctx, r.id.key())
}

// settle makes r's corrections, now or later, unless its request has been settled. It reports false
// if it knows that it has.
func (l *ledger) settle(ctx context.Context, r *receipt, now time.Time) (first bool, _ error) {
	state, err := l.markHere(r, now)
	if err != nil {
		return false, err
	}
	if state == unknown && l.mayMark(ctx, r) {
		state = l.mark(ctx, r.id.key())
	}
	if state == unknown {
		return l.hold(ctx, r, now)
	}
	if l.settled.add(r.id, now); state == unmarked {
		// An error would have the caller try again, which could change nothing.
		l.policy.options.report(weir.SettleEach(ctx, r.each, r.claims...))
	}
	return state == unmarked, nil
}

// markHere is mark for what this replica can tell without Redis.
func (l *ledger) markHere(r *receipt, now time.Time) (markState, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.held[r.id] != nil || l.settled.has(r.id):
		return marked, nil
	case !l.isInOutage(r):
		return unknown, nil
	case l.isClosed || l.heldBytes+bytesPerNumber > maxHeldBytes:
		return unknown, errLedgerFull
	}
	l.settled.add(r.id, now)
	l.current.settled, l.heldBytes = append(l.current.settled, r.id.number), l.heldBytes+bytesPerNumber
	return unmarked, nil
}

// hold keeps r's corrections for later, and reports whether they are the first of its request here.
func (l *ledger) hold(ctx context.Context, r *receipt, now time.Time) (first bool, err error) {
	s := &settlement{receipt{id: r.id, outage: r.outage, expires: r.expires, claims: slices.Clone(r.claims), each: slices.Clone(r.each)}, now}
	l.mu.Lock()
	switch {
	case l.held[s.id] != nil || l.settled.has(s.id):
	case l.isClosed || l.heldBytes+s.size() > maxHeldBytes:
		err = errLedgerFull
	default:
		l.held[s.id], l.heldBytes, first = s, l.heldBytes+s.size(), true
	}
	l.mu.Unlock()
	if first {
		s.preview(ctx)
	}
	return first, err
}

// preview has this replica's mirrors follow s, apart from its refunds. Those may be repeats, and
// the units that the mirror gave out again would become debt.
func (s *settlement) preview(ctx context.Context) {
	for i, c := range s.claims {
		if c.N > 0 || s.each[i].Concurrent {
			// This goes round the monitor, which would count it twice. A mirror cannot fail.
			_ = c.Backend.(*Backend).Unwrap().SettleContext(replay.Preview(ctx), c.Key, s.each[i], c.N)
		}
	}
}
