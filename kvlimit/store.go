package kvlimit

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir"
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
	known  fullClients
}

func newStoredCounts(store Store, limits windowLimits, clock weir.Clock) *storedCounts {
	s := &storedCounts{store: store, limits: limits, now: time.Now}
	if clock != nil {
		s.now = clock.Now
	}
	return s
}

func (s *storedCounts) check(ctx context.Context, client string) (Result, error) {
	at := windowsAt(s.now())
	if r := s.known.lookup(client, at).result(); !r.Allowed {
		return r, nil
	}
	minuteKey := "rl:" + client + ":m:" + strconv.FormatInt(at.minute, 10)
	tenKey := "rl:" + client + ":t:" + strconv.FormatInt(at.ten, 10)

	var minute, ten float64
	reads, readCtx := errgroup.WithContext(ctx)
	reads.Go(func() (err error) { minute, err = s.read(readCtx, minuteKey); return err })
	reads.Go(func() (err error) { ten, err = s.read(readCtx, tenKey); return err })
	if err := reads.Wait(); err != nil {
		return Result{}, err
	}

	r := s.fullAt(minute, ten).result()
	if r.Allowed {
		minute, ten = minute+1, ten+1
		// One after the other, so that a Store which refuses the first write
		// is spared the second.
		if err := s.write(ctx, minuteKey, minute, minuteKeyTTL); err != nil {
			return Result{}, err
		}
		if err := s.write(ctx, tenKey, ten, tenKeyTTL); err != nil {
			return Result{}, err
		}
	}
	s.known.remember(client, at, s.fullAt(minute, ten))
	return r, nil
}

func (s *storedCounts) fullAt(minute, ten float64) fullness {
	return fullness{minute >= float64(s.limits.minute), ten >= float64(s.limits.ten)}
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
