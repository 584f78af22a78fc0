package replay

import (
	"errors"
	"strconv"

	"github.com/weir/weir"
)

// groupSize is how many clients share a limiter. Keys never affect each other,
// so the grouping changes no decision. It is faster than one limiter with room
// for MaxClients, which would scatter a few clients over a thousand shards.
const groupSize = 1000

// A trial is one policy's limiters and its denials.
type trial struct {
	config   weir.Config
	keys     [groupSize]string // stand for the clients of any group
	limiters []*weir.Limiter   // for each group
	byRule   []int64
	byClient []int64
}

func newTrial(rules []weir.Rule, clock weir.Clock) *trial {
	t := &trial{
		// A table that is at most half full has room for every key.
		config: weir.Config{Rules: rules, Clock: clock, SweepInterval: -1, MaxKeys: 2 * groupSize, WhenFull: weir.DenyNewKeys},
		byRule: make([]int64, len(rules)),
	}
	for i := range t.keys {
		t.keys[i] = strconv.Itoa(i)
	}
	return t
}

// grow makes room for n clients.
func (t *trial) grow(n int) error {
	t.byClient = extend(t.byClient, n)
	for len(t.limiters)*groupSize < n {
		limiter, err := weir.New(t.config)
		if err != nil {
			return err
		}
		t.limiters = append(t.limiters, limiter)
	}
	return nil
}

// take decides r at the clock's time, and counts a denial in denied too.
func (t *trial) take(r request, denied *int64) error {
	d := t.limiters[r.client/groupSize].Take(t.keys[r.client%groupSize], r.cost)
	if d.Allowed {
		return nil
	}
	if d.Reason == weir.ReasonFull {
		return errors.New("a limiter had no room for a client")
	}
	*denied++
	t.byRule[d.RuleIndex]++
	t.byClient[r.client]++
	return nil
}
