// Package kvlimit limits form submissions in two fixed windows, of one minute
// and of ten. Its answers, keys and values are those of the npm package
// @mezzanine-stack/ratelimit-kv 0.1.0, so a Go service can replace that package
// or share a Cloudflare KV namespace with it.
//
// [Limiter.Check] decides one submission, and [Limiter.Middleware] guards a
// handler. [CloudflareStore] reaches KV through Cloudflare's REST API.
//
// A [Limiter] counts its own calls exactly. Several that share a [Store] can miss
// one another's, since KV is eventually consistent and has no atomic increment.
package kvlimit

import (
	"context"
	"errors"

	"github.com/weir/weir"
)

// A Result is the answer to one call of [Limiter.Check].
type Result struct {
	Allowed bool
	// RetryAfterSeconds is 0 for a pass, 60 if the minute is full, and otherwise
	// 600. It is the length of the full window, which may well end sooner.
	RetryAfterSeconds int
}

// fullness says which of a client's windows have no room.
type fullness struct{ minute, ten bool }

func (f fullness) result() Result {
	switch {
	case f.minute:
		return Result{RetryAfterSeconds: 60}
	case f.ten:
		return Result{RetryAfterSeconds: 600}
	}
	return Result{Allowed: true}
}

// A Limiter gives each client a budget for each minute and each ten minutes,
// counted from the Unix epoch. It is safe for concurrent use. Make one with
// [New].
//
// It reads both counts in parallel, and after a pass writes each plus one, the minute's
// first. With a Store it remembers the highest counts that it has seen, for up to 16,384
// clients, and takes a lower one for a stale read. So deleting a key does not free a client
// that it remembers. Without a Store the counts are exact, and a client's calls take turns
// on one of 256 mutexes.
type Limiter struct {
	// Exactly one is set.
	local  *localCounts
	stored *storedCounts

	addresses *addressCounts
}

// New returns a Limiter, or an error that names what is wrong with c.
func New(c Config) (*Limiter, error) {
	l, limits := new(Limiter), c.limits()
	l.addresses = &addressCounts{limits: limits, config: weir.Config{Rules: limits.rules(defaultClientsPerAddress), Clock: c.Clock}}
	if c.Store != nil {
		l.stored = newStoredCounts(c.Store, limits, c.Clock)
		return l, nil
	}
	var err error
	if l.local, err = newLocalCounts(limits, c.Clock); err != nil {
		return nil, err
	}
	return l, nil
}

// Check reports whether the client with an address and a User-Agent may pass,
// and counts the call if so. A denial is not an error, and writes nothing.
//
// The address is used as it is spelt, and must be UTF-8 of at most 256 bytes.
// The User-Agent is at most 32 KiB; bytes in it that are not UTF-8 count as
// U+FFFD, as JavaScript's TextDecoder reads them.
//
// If the Store fails, the error wraps the Store's and the Result is zero. The
// call may then have been counted in one window or both. A client that is known
// to have filled a window is denied without a call to the Store. One client's
// calls take turns at the Store, and each waits for its turn until ctx is done.
// If the Store times out, the calls that were waiting behind that one get its error.
func (l *Limiter) Check(ctx context.Context, ip, ua string) (Result, error) {
	client, err := clientID(ip, ua)
	if err != nil {
		return Result{}, err
	}
	return l.check(ctx, client, policy{})
}

// A policy is what a middleware adds to Check.
type policy struct {
	ceiling  ceiling
	failOpen bool // a call that the Store fails is served, and so must be counted
}

func (l *Limiter) check(ctx context.Context, client string, p policy) (Result, error) {
	switch {
	case l.stored != nil:
		return l.stored.check(ctx, client, p)
	case l.local != nil:
		return l.local.check(client, p.ceiling)
	}
	return Result{}, errNotMade
}

var errNotMade = errors.New("kvlimit: the Limiter was not made by New")

// Close stops the background sweepers of the counts in this process, and returns
// nil. It does not close a Store. It may be called twice, and calls made after it
// still decide correctly.
func (l *Limiter) Close() error {
	if l.addresses != nil {
		l.addresses.close()
	}
	if l.local == nil {
		return nil
	}
	return l.local.limiter.Close()
}
