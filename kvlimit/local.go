package kvlimit

import (
	"fmt"
	"hash/maphash"
	"sync"

	"github.com/weir/weir"
)

// localCounts decides by a weir.Limiter.
type localCounts struct {
	limiter *weir.Limiter
	// locks serializes each client's calls. The limiter would not over-admit
	// without it, but it charges its rules one by one, so a call that saw
	// another's partial charge could report the wrong window as full.
	locks [256]sync.Mutex
	seed  maphash.Seed
}

func newLocalCounts(limits windowLimits, clock weir.Clock) (*localCounts, error) {
	limiter, err := weir.New(weir.Config{Rules: limits.rules(1), Clock: clock})
	if err != nil {
		return nil, fmt.Errorf("kvlimit: %w", err)
	}
	return &localCounts{limiter: limiter, seed: maphash.MakeSeed()}, nil
}

func (l *localCounts) check(client string, c ceiling) (Result, error) {
	turn := &l.locks[maphash.String(l.seed, client)%uint64(len(l.locks))]
	turn.Lock()
	defer turn.Unlock()
	if c != (ceiling{}) {
		// A retry must not hold a neighbour's place, even for a moment.
		if r := l.peek(client); !r.Allowed {
			return r, nil
		}
	}
	return c.guard(client, func() (Result, error) { return l.take(client), nil })
}

func (l *localCounts) take(client string) Result {
	for !l.limiter.Allow(client) {
		if r := l.peek(client); !r.Allowed {
			return r
		}
		// The full window has just ended.
	}
	return Result{Allowed: true}
}

// peek looks at the usage of each rule. A Decision would describe the rule with the longest
// wait, but a full minute must be reported first.
func (l *localCounts) peek(client string) Result {
	usage := l.limiter.Usage(client)
	return fullness{!usage[minuteRule].Allowed, !usage[tenRule].Allowed}.result()
}
