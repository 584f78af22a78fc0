package httplimit

import (
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// A backend's rules can change at any time, and Backend.Rules allocates. A
// Decision reveals a change of name or capacity, but not a change of period. So
// the rules are read again for the first readsToTrust decisions of each trustFor
// interval, and the cached copy is used for the rest of it. Under light traffic
// the headers are never stale, and under heavy traffic few requests pay for the
// read.
const (
	trustFor     = int64(time.Millisecond)
	readsToTrust = 8
)

// A policyCache holds the policies of the 16 backends most recently added to it.
type policyCache struct {
	slots [16]atomic.Pointer[ruleSet] // filled in order, then replaced in turn
	added atomic.Uint32               // how many sets have been given a slot
}

// A ruleSet is one backend's rules, and the policy of each.
type ruleSet struct {
	backend  weir.Backend
	rules    []weir.Rule
	policies []atomic.Pointer[policy] // each made when first needed

	// reads is how many times the rules have been read and found unchanged, for
	// decisions made between the times since and last. The three are not updated
	// together, but a race only causes extra reads.
	since, last, reads atomic.Int64
}

// find returns the policy for a decision of b.
func (c *policyCache) find(b weir.Backend, d *weir.Decision) policy {
	if b == nil {
		return barePolicy(d)
	}
	slot, set := c.lookup(b)
	if set == nil || !set.trusted(d.UnixNano) || !set.describes(d) {
		if rules := b.Rules(); set == nil || !slices.Equal(rules, set.rules) {
			set = &ruleSet{backend: b, rules: slices.Clone(rules), policies: make([]atomic.Pointer[policy], len(rules))}
			c.store(slot, set)
		}
		if set.confirm(d.UnixNano); !set.describes(d) {
			return barePolicy(d) // d was made under other rules, or by a wrapper
		}
	}
	p := set.policies[d.RuleIndex].Load()
	if p == nil {
		made := newPolicy(set.rules, int(d.RuleIndex))
		p = &made
		set.policies[d.RuleIndex].Store(p)
	}
	return *p
}

func (c *policyCache) lookup(b weir.Backend) (*atomic.Pointer[ruleSet], *ruleSet) {
	for i := range c.slots {
		if set := c.slots[i].Load(); set != nil && set.backend == b {
			return &c.slots[i], set
		}
	}
	return nil, nil
}

// store puts set in slot or, if slot is nil, in the next slot in turn. A backend
// that cannot be compared with == is not cached.
func (c *policyCache) store(slot *atomic.Pointer[ruleSet], set *ruleSet) {
	if slot == nil {
		if !canCompare(set.backend) {
			return
		}
		slot = &c.slots[(c.added.Add(1)-1)%uint32(len(c.slots))]
	}
	slot.Store(set)
}

// canCompare reports whether == with b is sure not to panic.
func canCompare(b weir.Backend) bool {
	return reflect.TypeOf(b).Kind() == reflect.Pointer || reflect.ValueOf(b).Comparable()
}

// trusted reports whether the cached rules can be used for a decision made at
// time now without reading them again. It requires the time to have advanced, so
// with a stopped fake clock the rules are always read.
func (s *ruleSet) trusted(now int64) bool {
	return s.reads.Load() >= readsToTrust && now > s.last.Load() && now-s.since.Load() < trustFor
}

// confirm records that the rules were read, and matched s, for a decision made at
// time now.
func (s *ruleSet) confirm(now int64) {
	if age := now - s.since.Load(); age >= trustFor || age <= -trustFor {
		s.reads.Store(0)
		s.since.Store(now)
	}
	s.last.Store(now)
	s.reads.Add(1)
}

// describes reports whether the rule in d has the same name and capacity in s.
func (s *ruleSet) describes(d *weir.Decision) bool {
	i := int(d.RuleIndex)
	return i < len(s.rules) && s.rules[i].Name == d.Rule && s.rules[i].Capacity() == d.Limit
}
