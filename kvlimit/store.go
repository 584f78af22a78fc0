package kvlimit

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/callctx"
)

// A Store holds counts as text, as Cloudflare KV does. It must be safe for
// concurrent use, and should return once ctx is done.
type Store interface {
	// Get returns the value of key. A key that is missing or has expired is not
	// an error; any other failure must be, or it would pass for an unused budget.
	Get(ctx context.Context, key string) (value string, found bool, err error)
	// Put sets the value of key, to expire after ttl.
	Put(ctx context.Context, key, value string, ttl time.Duration) error
}

const (
	minuteKeyTTL = 90 * time.Second
	tenKeyTTL    = 700 * time.Second
	// maxCountBytes bounds a stored value. No count that is written exceeds 25.
	maxCountBytes = 512
)

// windowPair numbers the two windows that hold an instant, from the epoch.
type windowPair struct{ minute, ten int64 }

func windowsAt(t time.Time) windowPair {
	const ten = 10 * time.Minute
	return windowPair{t.Truncate(time.Minute).Unix() / 60, t.Truncate(ten).Unix() / 600}
}

// storedCounts decides by the counts in a Store.
type storedCounts struct {
	store  Store
	limits windowLimits
	now    func() time.Time
	turns  turns
	known  knownCounts
}

func newStoredCounts(store Store, limits windowLimits, clock weir.Clock) *storedCounts {
	s := &storedCounts{store: store, limits: limits, now: time.Now, turns: turns{lines: map[string]*line{}}}
	if clock != nil {
		s.now = clock.Now
	}
	return s
}

func (s *storedCounts) check(ctx context.Context, client string, p policy) (Result, error) {
	turn, err := s.turns.take(ctx, client)
	if err != nil {
		return Result{}, err
	}
	defer turn.end()

	at := windowsAt(s.now())
	known := s.known.lookup(client, at)
	if r := s.resultAt(known); !r.Allowed {
		return r, nil
	}
	return p.ceiling.guard(client, func() (Result, error) {
		r, err := turn.use(ctx, func() (Result, error) { return s.ask(ctx, client, at, &known) })
		if err != nil && p.failOpen && callctx.Ended(ctx) == nil { // so the request is served
			s.known.remember(client, at, counts{max(known.minute, 0) + 1, max(known.ten, 0) + 1})
		}
		return r, err
	})
}

// ask raises known to the counts in the Store, decides by those, and writes a pass.
func (s *storedCounts) ask(ctx context.Context, client string, at windowPair, known *counts) (Result, error) {
	minuteKey := "rl:" + client + ":m:" + strconv.FormatInt(at.minute, 10)
	tenKey := "rl:" + client + ":t:" + strconv.FormatInt(at.ten, 10)

	var stored counts
	reads, readCtx := errgroup.WithContext(ctx)
	reads.Go(func() (err error) { stored.minute, err = s.read(readCtx, minuteKey); return err })
	reads.Go(func() (err error) { stored.ten, err = s.read(readCtx, tenKey); return err })
	if err := reads.Wait(); err != nil {
		return Result{}, err
	}
	*known = counts{max(known.minute, stored.minute), max(known.ten, stored.ten)}
	if r := s.resultAt(*known); !r.Allowed {
		s.known.remember(client, at, *known)
		return r, nil
	}

	// One after the other, so that a Store which refuses the first write is spared the second.
	if err := s.write(ctx, minuteKey, known.minute+1, minuteKeyTTL); err != nil {
		return Result{}, err
	}
	if err := s.write(ctx, tenKey, known.ten+1, tenKeyTTL); err != nil {
		s.known.remember(client, at, counts{known.minute + 1, known.ten})
		return Result{}, err
	}
	s.known.remember(client, at, counts{known.minute + 1, known.ten + 1})
	return Result{Allowed: true}, nil
}

func (s *storedCounts) resultAt(c counts) Result {
	return fullness{c.minute >= float64(s.limits.minute), c.ten >= float64(s.limits.ten)}.result()
}

func (s *storedCounts) read(ctx context.Context, key string) (float64, error) {
	value, found, err := s.store.Get(ctx, key)
	switch {
	case err != nil:
		return 0, fmt.Errorf("kvlimit: reading %q: %w", key, err)
	case !found:
		return 0, nil
	case len(value) > maxCountBytes:
		return 0, fmt.Errorf("kvlimit: %q holds %d bytes, and a count is at most %d; delete the key", key, len(value), maxCountBytes)
	}
	return parseCount(value), nil
}

func (s *storedCounts) write(ctx context.Context, key string, count float64, ttl time.Duration) error {
	if err := s.store.Put(ctx, key, formatCount(count), ttl); err != nil {
		return fmt.Errorf("kvlimit: writing %q: %w", key, err)
	}
	return nil
}
