package redislimit

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/calendar"
)

// This file keeps quotas off servers that evict keys, since an evicted key has a new quota.

// These are how long an answer about eviction stands.
const (
	evictingLife = time.Second
	keepingLife  = time.Minute
	refusedLife  = time.Hour
	// failedLife doubles with each failure in a row, up to keepingLife.
	failedLife = 500 * time.Millisecond
)

// An evictionAnswer says whether a connection's servers may hold quotas.
type evictionAnswer struct {
	isAccepted bool          // no primary is known to evict
	err        error         // one does; before the first answer, neither is set
	backoff    time.Duration // the answer's life, if some primary failed
}

// watchEviction makes the calls on c fail if they have a quota and a primary evicts keys.
func (c *conn) watchEviction(config Config) {
	if !config.AllowEviction && c.eachPrimary != nil {
		c.eviction = new(survey[evictionAnswer])
		c.eviction.publish(evictionAnswer{}, 0)
	}
}

func isQuota(r weir.Rule) bool {
	return r.Period >= calendar.Day && r.Algorithm != weir.AlgorithmConcurrency
}

// evictionFinding returns the latest, or nil if eviction is of no concern to r.
func (r *request) evictionFinding() *finding[evictionAnswer] {
	if s := r.from.conn.eviction; s != nil {
		for i := range r.rules.meters {
			if isQuota(r.rules.meters[i].rule) {
				return s.latest.Load()
			}
		}
	}
	return nil
}

// askEviction reads the primaries' settings, publishes what they say, and returns its error.
// A setting that cannot be read is accepted.
func (c *conn) askEviction() error {
	ctx := context.Background()
	var evicting atomic.Pointer[string]
	var isRefused atomic.Bool
	err := c.eachPrimary(ctx, func(n node) error {
		info, err := n.memory(ctx)
		if isRefusal(err) {
			isRefused.Store(true)
			return nil
		}
		most, policy := infoField(info, "maxmemory"), infoField(info, "maxmemory_policy")
		if most != "" && most != "0" && policy != "" && policy != "noeviction" {
			evicting.Store(&policy)
		}
		return err
	})
	answer, life := evictionAnswer{isAccepted: true}, keepingLife
	switch policy := evicting.Load(); {
	case policy != nil:
		answer, life = evictionAnswer{err: fmt.Errorf("redislimit: the server's maxmemory-policy is %s, so it may evict a key "+
			"and renew its quota; set maxmemory-policy to noeviction, or set AllowEviction", *policy)}, evictingLife
	case err != nil:
		life = min(max(2*c.eviction.latest.Load().answer.backoff, failedLife), keepingLife)
		answer.backoff = life
	case isRefused.Load():
		life = refusedLife
	}
	c.eviction.publish(answer, life)
	return answer.err
}

// infoField returns a value from the answer to INFO, or "".
func infoField(info, name string) string {
	_, rest, _ := strings.Cut(info, "\n"+name+":")
	value, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(value)
}
