package mixed

import (
	"context"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// A rush has players reserve as fast as they can, for long enough that even a busy machine
// stops some in the middle of a call. They move from key to key together, which keeps each
// key's history short enough to check.
type rush struct {
	gate  *gate
	calls atomic.Int64
}

func (r *rush) join(ctx context.Context, p *player) {
	const callsPerKey, mostCalls, longest = 40, 10_000, 20 * time.Millisecond
	st := p.stage
	var made []*call
	r.gate.pass()
	for end := st.time.elapsed() + longest; ; {
		number, began := r.calls.Add(1), st.now()
		if number > mostCalls || began.at > end {
			break
		}
		key := number / callsPerKey
		c := &call{op: opReserve, claim: claim{root, strconv.FormatInt(key, 10), 1}, began: began}
		made = append(made, c)
		// Most keys see no Cancel, since the gap that one leaves can hide a turn that is too early.
		if cancel := p.makeReservation(ctx, c, weir.Never); cancel != nil && key%4 == 0 && number%3 == 0 {
			p.cancelReservation(c, cancel)
		}
	}
	st.history.add(made)
}
