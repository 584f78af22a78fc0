package mixed

import (
	"math"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir"
)

// A moment is a time since the scene began. Its order tells apart those of one instant.
type moment struct {
	order int64
	at    time.Duration
}

func (m moment) before(other moment) bool { return m.order < other.order }

var endOfTime = moment{order: math.MaxInt64, at: weir.Never}

// A call is what a caller knows of one claim that it made.
type call struct {
	op op
	claim
	began, ended   moment
	passed, gaveUp bool
	decision       weir.Decision
	// The units of a call that passed left at some time from earliest to latest.
	earliest, latest time.Duration
	// pendingUntil is the latest time for which the call may have held a turn.
	pendingUntil time.Duration
	undone       *undoing
}

// An undoing is a refund or a Cancel. Its units count as never having left.
type undoing struct {
	began, ended moment
	units        int64
}

// left returns the units that count as having left.
func (c *call) left() int64 {
	switch {
	case !c.passed:
		return 0
	case c.undone != nil:
		return c.n - c.undone.units
	}
	return c.n
}

func (c *call) isRefunded() bool { return c.undone != nil && c.op != opReserve }

// A version is the rules that one limiter had for a while. The call that set them lasted
// from began to ended, and the one that replaced them ended at replaced.
type version struct {
	limiter                int
	rules                  []weir.Rule
	began, ended, replaced moment
}

// rule returns the rule of that name, and its position.
func (v *version) rule(name string) (weir.Rule, int) {
	i := slices.IndexFunc(v.rules, func(r weir.Rule) bool { return r.Name == name })
	return v.rules[i], i
}

// A history is all that happened in a scene. Players add to it under its lock, and the
// checker reads it once they are done.
type history struct {
	rules     []weir.Rule // that the root began with; its buckets keep their names throughout
	precision time.Duration

	mu       sync.Mutex
	calls    []*call
	versions []*version
	failure  error // the first call that went wrong in itself
}

// slack is how far two times may be from their true distance.
func (h *history) slack() time.Duration { return 2 * h.precision }

func (h *history) add(calls []*call) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.calls = append(h.calls, calls...)
}

func (h *history) fail(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.failure == nil {
		h.failure = err
	}
}

// noteVersion records a limiter's rules, unless they are those that it had.
func (h *history) noteVersion(limiter int, rules []weir.Rule, began, ended moment) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, v := range h.versions {
		if v.limiter == limiter && v.replaced == endOfTime {
			if slices.Equal(v.rules, rules) {
				return
			}
			v.replaced = ended
		}
	}
	h.versions = append(h.versions, &version{limiter, rules, began, ended, endOfTime})
}

func (h *history) hadOnlyBuckets() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return !slices.ContainsFunc(h.versions, func(v *version) bool { return !allBuckets(v.rules) })
}

// versionsDuring returns the rules that a limiter may have had between two moments.
func (h *history) versionsDuring(limiter int, from, to moment) (found []*version) {
	for _, v := range h.versions {
		if v.limiter == limiter && v.began.before(to) && from.before(v.replaced) {
			found = append(found, v)
		}
	}
	return found
}
