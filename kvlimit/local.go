package kvlimit

import (
	"fmt"
	"hash/maphash"
	"sync"
	"time"

	"github.com/weir/weir"
)

// The positions of the rules.
const (
	minuteRule = iota
	tenRule
)

// localCounts decides by a weir.Limiter.
type localCounts struct {
	limiter *weir.Limiter
	// A client's calls take turns. The limiter never over-admits without that,
	// but charges its rules one by one, and a call that saw another's half-made
	// charge could name the wrong window as the full one.
	locks [256]sync.Mutex
	seed  maphash.Seed
}

func newLocalCounts(limits windowLimits, clock weir.Clock) (*localCounts, error) {
	limiter, err := weir.New(weir.Config{
		Rules: []weir.Rule{
			minuteRule: weir.FixedWindow(int64(limits.minute), time.Minute),
			tenRule:    weir.FixedWindow(int64(limits.ten), 10*time.Minute),
		},
		Clock: clock,
	})
	if err != nil {
		return nil, fmt.Errorf("kvlimit: %w", err)
	}
	return &localCounts{limiter: limiter, seed: maphash.MakeSeed()}, nil
}

func (l *localCounts) check(client string) Result {
	turn := &l.locks[maphash.String(l.seed, client)%uint64(len(l.locks))]
	turn.Lock()
	defer turn.Unlock()
	for !l.limiter.Allow(client) {
		// A Decision would name the longest wait, where the minute must come first.
		usage := l.limiter.Usage(client)
		if r := (fullness{!usage[minuteRule].Allowed, !usage[tenRule].Allowed}).result(); !r.Allowed {
			return r
		}
		// The full window has just ended.
	}
	return Result{Allowed: true}
}
