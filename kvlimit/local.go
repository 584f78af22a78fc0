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
	// locks serializes each client's calls. The limiter would not over-admit
	// without it, but it charges its rules one by one, so a call that saw
	// another's partial charge could report the wrong window as full.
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
		// A Decision describes the rule with the longest wait, but a full minute
		// must be reported first, so look at the usage of each rule.
		usage := l.limiter.Usage(client)
		if r := (fullness{!usage[minuteRule].Allowed, !usage[tenRule].Allowed}).result(); !r.Allowed {
			return r
		}
		// The full window has just ended.
	}
	return Result{Allowed: true}
}
