// Package redislimit keeps weir's limits in Redis or Valkey, so that they hold
// across processes and outlive them.
//
// A [Limiter] is a [weir.Backend] that decides as a [weir.Limiter] does, to the
// microsecond. Each decision is atomic, takes one round trip, and never runs
// twice. [Dial] makes its own connection; [NewValkey] and [NewGoRedis] use yours.
package redislimit

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

const (
	defaultPrefix = "weir"
	maxPrefixLen  = 256
	maxPlainKey   = 128 // a longer key is stored under its SHA-256
)

var (
	// ErrClosed is the error of a call made after [Limiter.Close].
	ErrClosed = errors.New("redislimit: the limiter is closed")
	// ErrLayout is wrapped by the error of a call on a key that holds data of a
	// later release, or of another program. The data is left as it is.
	ErrLayout = errors.New("redislimit: unknown stored layout")
)

// Config describes a [Limiter]. Only Rules is required.
type Config struct {
	// Rules must all let a call pass. Beyond the range that [weir.Rule] states,
	// a window's period must be whole microseconds and a burst at most 10^15.
	Rules []weir.Rule
	// Prefix starts the name of every stored key: at most 256 bytes, and "weir"
	// if empty. Limiters with one prefix share a key's block, and its usage of
	// each rule that they have in common.
	Prefix string
	// Clock supplies the time in place of the server, for tests and for servers
	// that refuse TIME in scripts. Nodes' clocks must then agree.
	Clock weir.Clock
	// DisableBatching sends each call as a script call of its own. Set it behind
	// a sharding proxy that routes a script by its first key alone.
	DisableBatching bool
}

// Validate reports the first setting that is out of range.
func (c Config) Validate() error {
	if len(c.Prefix) > maxPrefixLen {
		return fmt.Errorf("redislimit: Prefix is %d bytes long; use at most %d", len(c.Prefix), maxPrefixLen)
	}
	if err := (weir.Config{Rules: c.Rules, Clock: c.Clock}).Validate(); err != nil {
		return err
	}
	for i, r := range c.Rules {
		if _, err := newMeter(r); err != nil {
			return fmt.Errorf("redislimit: rule %d (%q): %w", i+1, r.String(), err)
		}
	}
	return nil
}

// A Limiter applies rules to keys whose state is on a server. It is safe for
// concurrent use. A call that returns an error was charged once or not at all.
type Limiter struct {
	prefix string
	clock  weir.Clock // nil means the server's clock is used
	conn   conn
	queue  queue

	rules      atomic.Pointer[ruleSet]
	setRulesMu sync.Mutex // held by SetRules
	closed     atomic.Bool
	closeOnce  sync.Once
}

var (
	_ weir.Backend = (*Limiter)(nil)
	_ weir.Peeker  = (*Limiter)(nil)
)

// newLimiter returns a Limiter that uses conn. c must be valid.
func newLimiter(conn conn, c Config) *Limiter {
	l := &Limiter{prefix: c.Prefix, clock: c.Clock, conn: conn}
	if l.prefix == "" {
		l.prefix = defaultPrefix
	}
	l.queue.send = l.send
	l.queue.unbatched.Store(c.DisableBatching || conn.sharded)
	l.rules.Store(new(ruleSet).next(c.Rules, l.now()))
	return l
}

func (l *Limiter) now() time.Time {
	if l.clock == nil {
		return time.Now()
	}
	return l.clock.Now()
}

// TakeContext is [weir.Limiter.Take]. Waits are rounded up to microseconds.
func (l *Limiter) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	return l.do(ctx, key, request{op: opTake, n: n})
}

// PeekContext is [weir.Limiter.Peek].
func (l *Limiter) PeekContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	return l.do(ctx, key, request{op: opPeek, n: n})
}

// SettleContext is [weir.Limiter.Settle].
func (l *Limiter) SettleContext(ctx context.Context, key string, taken weir.Decision, delta int64) error {
	if !taken.Allowed || delta == 0 {
		return nil
	}
	r := request{op: opCharge, n: min(delta, maxOperand)}
	if delta < 0 {
		r = request{op: opRefund, n: -max(delta, -maxOperand), charged: max(taken.UnixNano/1000, 0)}
	}
	_, err := l.do(ctx, key, r)
	return err
}

// BlockContext is [weir.Limiter.Block]. The block holds for every limiter with
// the same prefix.
func (l *Limiter) BlockContext(ctx context.Context, key string, d time.Duration) error {
	r := request{op: opBlock}
	if d > 0 {
		r.n = int64((d-1)/time.Microsecond) + 1
	}
	_, err := l.do(ctx, key, r)
	return err
}

// ResetContext is [weir.Limiter.Reset]. It forgets the key's block and its usage
// of this limiter's rules, and leaves that of unrelated rules.
func (l *Limiter) ResetContext(ctx context.Context, key string) error {
	_, err := l.do(ctx, key, request{op: opReset})
	return err
}

// Rules returns a copy of the rules in force.
func (l *Limiter) Rules() []weir.Rule { return l.rules.Load().rules() }

// SetRules is [weir.Limiter.SetRules], for this Limiter alone. It does not talk
// to the server: a key's usage is converted when the key is next used. So a key
// that has expired under the old rules starts unused, and a rule that is dropped
// and later restored still has its earlier usage.
func (l *Limiter) SetRules(rules ...weir.Rule) error {
	if err := (Config{Rules: rules}).Validate(); err != nil {
		return err
	}
	l.setRulesMu.Lock()
	defer l.setRulesMu.Unlock()
	l.rules.Store(l.rules.Load().next(rules, l.now()))
	return nil
}

// Close makes later calls fail with [ErrClosed], and closes the connection if
// [Dial] made it. It may be called twice.
func (l *Limiter) Close() error {
	l.closed.Store(true)
	l.closeOnce.Do(l.conn.close)
	return nil
}

func (l *Limiter) do(ctx context.Context, key string, r request) (weir.Decision, error) {
	if l.closed.Load() {
		return weir.Decision{}, ErrClosed
	}
	r.key = l.storedKey(key)
	return l.queue.do(ctx, r)
}

// storedKey returns the name under which the server stores key. The result never
// shares memory with key, so it can outlive the call. It ends with the key's
// length so that different pairs of prefix and key cannot give the same name.
func (l *Limiter) storedKey(key string) string {
	if len(key) > maxPlainKey {
		sum := sha256.Sum256([]byte(key))
		return l.prefix + ":" + hex.EncodeToString(sum[:]) + ":##"
	}
	const digits = "0123456789abcdef"
	high, low := len(key)>>4, len(key)&15
	return l.prefix + ":" + key + ":" + digits[high:high+1] + digits[low:low+1]
}

// send runs a batch as one script call, and gives each call its answer.
func (l *Limiter) send(ctx context.Context, batch []*call) error {
	if l.closed.Load() {
		return ErrClosed
	}
	rules, now := l.rules.Load(), l.now()
	if us := now.UnixMicro(); l.clock != nil && (us <= 0 || us >= maxOperand) {
		return fmt.Errorf("redislimit: Clock reads %v; it must be from 1970 to 2111", now)
	}
	keys, calls := rules.encodeCalls(batch)
	reply, err := l.conn.run(ctx, keys, rules.encode(now, l.clock != nil), calls)
	if err != nil {
		return fmt.Errorf("redislimit: %w", err)
	}
	return rules.decode(reply, batch)
}
