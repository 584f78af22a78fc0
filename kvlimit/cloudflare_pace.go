package kvlimit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/weir/weir"
)

const (
	cfBudgetPeriod   = 5 * time.Minute
	cfCallsPerSecond = 150                     // Cloudflare allows an address 200
	cfPatience       = 1250 * time.Millisecond // enough to wait out that rule
	cfKeyPause       = time.Second             // KV takes one write a second per key
	cfDefaultPause   = time.Minute
	cfMaxPause       = 5 * time.Minute // as long as Cloudflare's own block
	cfMaxPausedKeys  = 4096
	cfAllCalls       = "api"    // the key of cfPacer.calls that is charged
	cfAllWrites      = "writes" // its other key, blocked while the day's quota is spent
)

// A cfPacer decides whether the API may be called.
type cfPacer struct {
	// calls holds the budget, and is blocked during a pause of the whole store.
	calls *weir.Limiter
	// writes holds only blocks, on keys written too fast. It is apart from
	// calls so that no number of them can evict the budget.
	writes *weir.Limiter
	now    func() time.Time
}

func newCFPacer(budget int, clock weir.Clock) (*cfPacer, error) {
	// Only a sliding log holds the limit over every five-minute span. A bucket or
	// a window can admit twice its limit in one.
	calls, err := weir.New(weir.Config{
		Rules: []weir.Rule{
			weir.SlidingLog(int64(budget), cfBudgetPeriod),
			weir.SlidingLog(cfCallsPerSecond, time.Second),
		},
		SweepInterval: -1,
		Clock:         clock,
	})
	if err != nil {
		return nil, err
	}
	writes, err := weir.New(weir.Config{
		Rules:         []weir.Rule{weir.TokenBucket(1, cfKeyPause, 1)},
		MaxKeys:       cfMaxPausedKeys,
		SweepInterval: -1,
		Clock:         clock,
	})
	if err != nil {
		return nil, err
	}
	p := &cfPacer{calls: calls, writes: writes, now: time.Now}
	if clock != nil {
		p.now = clock.Now
	}
	return p, nil
}

// admit charges one call to the budget. It waits only if that will be brief.
func (p *cfPacer) admit(ctx context.Context, key string, write bool) error {
	if write {
		if d := p.calls.Peek(cfAllWrites, 0); d.Reason == weir.ReasonBlocked {
			return &CloudflareError{Code: cfCodeDailyQuota, RetryAfter: d.RetryAfter, why: cfQuotaSpent}
		}
		// Waiting here would write an old count over a newer one.
		if d := p.writes.Peek(key, 0); !d.Allowed {
			return &CloudflareError{RetryAfter: d.RetryAfter, why: "writes to this key are paused after a 429"}
		}
	}
	brief, cancel := context.WithTimeout(ctx, cfPatience)
	defer cancel()
	err := p.calls.Wait(brief, cfAllCalls, 1)
	var refused *weir.WaitError
	if !errors.As(err, &refused) {
		return err
	}
	switch d := refused.Decision; {
	case ctx.Err() != nil:
		return fmt.Errorf("kvlimit: Cloudflare KV: %w", ctx.Err())
	case d.Reason == weir.ReasonBlocked:
		return &CloudflareError{RetryAfter: d.RetryAfter, why: "calls are paused after a 429"}
	case d.RuleIndex == 0:
		return &CloudflareError{RetryAfter: d.RetryAfter, why: "the budget of CallsPer5Minutes is spent"}
	default:
		return &CloudflareError{RetryAfter: d.RetryAfter, why: "too many calls in one second"}
	}
}

// backOff starts the pause that a 429 asks for, and returns its length.
//
// A 429 on a write, unless it asks for a longer wait, is assumed to come from
// KV's limit on writes to one key. If it came from the account's limit, the next
// read gets a 429 too and pauses the whole store.
func (p *cfPacer) backOff(key string, write bool, retryAfter string) time.Duration {
	pause, named := cfRetryAfter(retryAfter, p.now())
	// Block fails only under DenyNewKeys.
	if write && pause <= cfKeyPause {
		_ = p.writes.Block(key, cfKeyPause)
		return cfKeyPause
	}
	if !named {
		pause = cfDefaultPause
	}
	_ = p.calls.Block(cfAllCalls, pause)
	return pause
}

// pauseWrites holds back every write, and returns for how long. The pause is shorter
// than the rest of the day, so that a quota which has been raised is noticed.
func (p *cfPacer) pauseWrites() time.Duration {
	_ = p.calls.Block(cfAllWrites, cfMaxPause) // Block fails only under DenyNewKeys
	return cfMaxPause
}

// cfRetryAfter reads a Retry-After header as a time from 1 s to cfMaxPause.
func cfRetryAfter(header string, now time.Time) (pause time.Duration, ok bool) {
	if seconds, err := strconv.ParseUint(header, 10, 32); err == nil || errors.Is(err, strconv.ErrRange) {
		pause = time.Duration(seconds) * time.Second
	} else if date, err := http.ParseTime(header); err == nil {
		pause = date.Sub(now)
	} else {
		return 0, false
	}
	return min(max(pause, time.Second), cfMaxPause), true
}
