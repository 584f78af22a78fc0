package mixed

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/weir/weir"
)

// A player is one caller. Its maps are by the id of the step that made the call.
type player struct {
	stage   *stage
	calls   map[int][]*call // one for each claim; a wait's are its own until it is done
	waiters map[int]*waiter
	cancels map[int]func() error
	// gaveBack says that the last step was one that may free units.
	gaveBack bool
}

// A waiter is a goroutine in Wait or WaitAll.
type waiter struct {
	giveUp context.CancelFunc
	asleep chan struct{} // told by a fake clock
	done   chan struct{}
}

func (w *waiter) isDone() bool {
	select {
	case <-w.done:
		return true
	default:
		return false
	}
}

var errStranded = errors.New("a waiter was never let through")

func newPlayer(st *stage) *player {
	return &player{stage: st, calls: map[int][]*call{}, waiters: map[int]*waiter{}, cancels: map[int]func() error{}}
}

// reserved returns the reservations that have not been cancelled.
func (p *player) reserved() []int { return slices.Sorted(maps.Keys(p.cancels)) }

// waiting returns the waits that have not returned.
func (p *player) waiting() []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(p.waiters)), func(id int) bool { return p.waiters[id].isDone() })
}

// refundable returns the calls that have a Decision to settle.
func (p *player) refundable() []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(p.calls)), func(id int) bool { return !p.canRefund(id) })
}

func (p *player) canRefund(id int) bool {
	if w := p.waiters[id]; p.calls[id] == nil || w != nil && !w.isDone() {
		return false
	}
	c := p.calls[id][0]
	return c.passed && c.decision.Allowed && c.undone == nil
}

func (p *player) play(ctx context.Context, s step) {
	st := p.stage
	if slices.ContainsFunc(s.claims, func(c claim) bool { return c.limiter >= st.limiterCount() }) {
		return
	}
	p.gaveBack = s.target >= 0 || s.op == opSetRules
	switch s.op {
	case opWait, opWaitAll:
		p.startWaiter(ctx, s)
	case opPause:
		p.pause(s)
	default:
		st.time.rouse(nil, func() { p.act(ctx, s) })
	}
}

func (p *player) pause(s step) {
	st := p.stage
	if fake, ok := st.time.(*fakeTime); ok && s.oversleep {
		fake.now.Add(int64(s.duration))
	} else {
		st.time.pause(s.duration)
	}
	if l, ok := st.limiter(root).(*weir.Limiter); ok && s.sweep {
		st.time.rouse(nil, l.Sweep)
	}
}

// act plays a step that does not sleep.
func (p *player) act(ctx context.Context, s step) {
	switch s.op {
	case opReserve:
		p.reserve(ctx, s)
	case opCancel:
		p.cancel(s.target)
	case opGiveUp:
		p.giveUp(s.target)
	case opRefund:
		p.refund(ctx, s.target, s.units)
	case opPlan:
		p.stage.makePlan(s.limiter, s.rules)
	case opSetRules:
		p.stage.setRules(s.limiter, s.rules)
	default:
		p.charge(ctx, s, p.begin(s))
	}
}

// begin records that a step's call is about to be made.
func (p *player) begin(s step) (calls []*call) {
	for _, c := range s.claims {
		calls = append(calls, &call{op: s.op, claim: c})
	}
	p.calls[s.id] = calls
	p.stage.history.add(calls)
	began := p.stage.now()
	for _, c := range calls {
		c.began = began
	}
	return calls
}

func (p *player) startWaiter(ctx context.Context, s step) {
	ctx, giveUp := context.WithCancel(ctx)
	w := &waiter{giveUp: giveUp, asleep: make(chan struct{}, 1), done: make(chan struct{})}
	p.waiters[s.id] = w
	calls := p.begin(s)
	p.stage.time.rouse(w, func() {
		go func() {
			defer close(w.done)
			defer giveUp()
			p.charge(ctx, s, calls)
		}()
	})
}

func (p *player) giveUp(id int) {
	if w := p.waiters[id]; w != nil {
		w.giveUp()
		<-w.done
	}
}

func (p *player) giveUpAll() {
	for _, id := range p.waiting() {
		p.giveUp(id)
	}
}

// charge makes a call that takes or waits, and records its outcome.
func (p *player) charge(ctx context.Context, s step, calls []*call) {
	st := p.stage
	each := make([]weir.Decision, len(calls))
	passed, err := p.ask(ctx, s, each)
	ended := st.now()
	var refused *weir.WaitError
	if err != nil && !errors.As(err, &refused) && !errors.Is(err, context.Canceled) {
		st.history.fail(fmt.Errorf("%v: %w", s.op, err))
	}
	for i, c := range calls {
		c.ended, c.passed, c.decision = ended, passed && err == nil, each[i]
		c.gaveUp = errors.Is(err, context.Canceled)
		c.earliest, c.latest = p.leftBetween(c)
		c.pendingUntil = ended.at
		if refused != nil && c.gaveUp {
			c.pendingUntil += refused.Decision.RetryAfter // its turn may still be booked
		}
	}
}

// ask makes a step's call, and sets the Decision that settles each claim, if there is one.
func (p *player) ask(ctx context.Context, s step, each []weir.Decision) (passed bool, err error) {
	var claims []weir.Claim
	for _, c := range s.claims {
		claims = append(claims, weir.Claim{Backend: p.stage.limiter(c.limiter), Key: c.key, N: c.n})
	}
	first := claims[0]
	var d weir.Decision
	switch {
	case s.op == opTakeAll && s.each:
		d, err = weir.TakeEach(ctx, each, claims...)
		return d.Allowed, err
	case s.op == opWaitAll && s.each:
		d, err = weir.WaitEach(ctx, each, claims...)
		return d.Allowed, err
	case s.op == opTakeAll:
		d, err = weir.TakeAll(ctx, claims...)
	case s.op == opWaitAll:
		d, err = weir.WaitAll(ctx, claims...)
	case s.op == opWait:
		w, ok := first.Backend.(weir.Waiter)
		if !ok {
			return false, fmt.Errorf("%T is not a weir.Waiter", first.Backend)
		}
		d, err = w.WaitContext(ctx, first.Key, first.N)
	default:
		if l, ok := first.Backend.(*weir.Limiter); ok && s.op == opAllow {
			return l.Allow(first.Key), nil
		}
		d, err = first.Backend.TakeContext(ctx, first.Key, first.N)
	}
	for i := range each {
		each[i] = d
	}
	return d.Allowed, err
}

// leftBetween returns the times between which a call's units left. That is when it returned,
// unless a goroutine may wake long after its turn, as in real time.
func (p *player) leftBetween(c *call) (earliest, latest time.Duration) {
	st := p.stage
	decided := c.decision.Time().Sub(st.time.origin())
	switch {
	case st.isFake() && !st.late:
		return c.ended.at, c.ended.at
	case c.passed && c.op == opTake:
		return decided, decided
	case c.passed && c.op == opWait && st.subject.ReportsTurns && st.history.hadOnlyBuckets():
		return decided, decided
	}
	return c.began.at, c.ended.at
}

func (p *player) reserve(ctx context.Context, s step) {
	if cancel := p.makeReservation(ctx, p.begin(s)[0], s.duration); cancel != nil {
		p.cancels[s.id] = cancel
	}
}

// makeReservation makes c, and returns what cancels it, or nil if it is not OK.
func (p *player) makeReservation(ctx context.Context, c *call, maxDelay time.Duration) func() error {
	st := p.stage
	delay, cancel, err := st.subject.Reserve(ctx, st.limiter(c.limiter), c.key, c.n, maxDelay)
	c.ended = st.now()
	c.pendingUntil = c.ended.at
	switch {
	case err != nil:
		st.history.fail(fmt.Errorf("reserving: %w", err))
	case delay == weir.Never:
	case delay < 0 || delay > maxDelay:
		st.history.fail(fmt.Errorf("a reservation has a delay of %v; want 0 to %v", delay, maxDelay))
	default:
		c.passed, c.earliest, c.latest = true, c.began.at+delay, c.ended.at+delay
		c.pendingUntil = c.latest
		return cancel
	}
	return nil
}

func (p *player) cancel(id int) {
	if cancel := p.cancels[id]; cancel != nil {
		delete(p.cancels, id)
		p.cancelReservation(p.calls[id][0], cancel)
	}
}

// cancelReservation cancels c. If its turn has passed, it has been used all the same.
func (p *player) cancelReservation(c *call, cancel func() error) {
	st := p.stage
	u := &undoing{began: st.now()}
	if u.began.at <= c.latest+st.history.slack() {
		u.units = c.n
	}
	if err := cancel(); err != nil {
		st.history.fail(fmt.Errorf("cancelling: %w", err))
	}
	u.ended = st.now()
	c.undone = u
}

// refund gives back up to that many units of each claim of a call.
func (p *player) refund(ctx context.Context, id int, units int64) {
	if !p.canRefund(id) {
		return
	}
	st := p.stage
	for _, c := range p.calls[id] {
		u := &undoing{began: st.now(), units: min(units, c.n)}
		if err := st.limiter(c.limiter).SettleContext(ctx, c.key, c.decision, -u.units); err != nil {
			st.history.fail(fmt.Errorf("refunding: %w", err))
		}
		u.ended = st.now()
		c.undone = u
	}
}
