package httplimit

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"sync/atomic"
	"time"
	"weak"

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

// missesPerEviction is how many misses it takes, on average, for a full cache to
// admit a backend. So busy backends soon get in, and thousands of quiet plans seldom
// push them out or write to shared memory.
const missesPerEviction = 64

// A policyCache holds the policies of up to 16 backends, and keeps none of those
// alive. That takes a weak pointer, so a backend that is not a pointer is not cached.
type policyCache struct {
	slots [16]atomic.Pointer[ruleSet] // filled in order, then replaced in turn
	added atomic.Uint32               // how many sets have been given a slot
	// single promises that there is only ever one backend. It gets the first slot,
	// whatever its type, and is spared the cost of being recognized.
	single bool
}

// A ruleSet is one backend's rules, and the policy of each.
type ruleSet struct {
	// The address is quick to compare. The weak pointer tells the backend from a later
	// one at its address, and the type from one that is its first field.
	address uintptr
	backend weak.Pointer[byte]
	typ     reflect.Type

	rules    []weir.Rule
	policies []atomic.Pointer[policy] // each made when first needed

	// reads is how many times the rules have been read and found unchanged, for
	// decisions made between the times since and last. The three are not updated
	// together, but a race only causes extra reads.
	since, last, reads atomic.Int64
}

// find returns the policy for a decision of b, which must not be changed. One that is not
// cached is made in room, so that it needs no allocation.
func (c *policyCache) find(b weir.Backend, d *weir.Decision, room *policy) *policy {
	if b == nil {
		*room = barePolicy(d)
		return room
	}
	now, v := d.UnixNano, reflect.ValueOf(b)
	if now == 0 { // a wrapper's own decision
		now = time.Now().UnixNano()
	}
	slot, set := c.lookup(v)
	if set == nil || !set.trusted(d.UnixNano) || !describes(set.rules, d) {
		rules := b.Rules()
		if !describes(rules, d) {
			*room = barePolicy(d) // d was made under other rules, or by a wrapper
			return room
		}
		if slot == nil {
			if slot = c.admit(v); slot == nil {
				*room = newPolicy(rules, int(d.RuleIndex), now)
				return room
			}
		}
		if set == nil || !slices.Equal(rules, set.rules) {
			set = newRuleSet(v, rules)
			slot.Store(set)
		}
		set.confirm(d.UnixNano)
	}
	p := set.policies[d.RuleIndex].Load()
	if p == nil || now < p.first || now > p.last {
		made := newPolicy(set.rules, int(d.RuleIndex), now)
		p = &made
		set.policies[d.RuleIndex].Store(p)
	}
	return p
}

func (c *policyCache) lookup(backend reflect.Value) (*atomic.Pointer[ruleSet], *ruleSet) {
	if c.single {
		return &c.slots[0], c.slots[0].Load()
	}
	if backend.Kind() != reflect.Pointer {
		return nil, nil
	}
	address := uintptr(backend.UnsafePointer())
	for i := range c.slots {
		if set := c.slots[i].Load(); set != nil && set.address == address && set.typ == backend.Type() && set.backend.Value() != nil {
			return &c.slots[i], set
		}
	}
	return nil, nil
}

// admit returns the slot for a backend that is not cached, or nil if it is to stay out.
func (c *policyCache) admit(backend reflect.Value) *atomic.Pointer[ruleSet] {
	size := uint32(len(c.slots))
	if backend.Kind() != reflect.Pointer || c.added.Load() >= size && rand.Uint32N(missesPerEviction) != 0 {
		return nil
	}
	return &c.slots[(c.added.Add(1)-1)%size]
}

func newRuleSet(backend reflect.Value, rules []weir.Rule) *ruleSet {
	set := &ruleSet{rules: slices.Clone(rules), policies: make([]atomic.Pointer[policy], len(rules))}
	if backend.Kind() == reflect.Pointer {
		p := backend.UnsafePointer()
		set.address, set.backend, set.typ = uintptr(p), weak.Make((*byte)(p)), backend.Type()
	}
	return set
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

// describes reports whether the rule in d has the same name and capacity in rules,
// and counts the same thing.
func describes(rules []weir.Rule, d *weir.Decision) bool {
	i := int(d.RuleIndex)
	return i < len(rules) && rules[i].Name == d.Rule && rules[i].Capacity() == d.Limit &&
		(rules[i].Algorithm == weir.AlgorithmConcurrency) == d.Concurrent
}
