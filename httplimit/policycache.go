package httplimit

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"sync/atomic"
	"time"
	"weak"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/inflight"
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
	// edge is the windowEdge of the latest of those decisions that had one.
	edge atomic.Int64
}

// A view is a backend's rules as they stood at one of its decisions.
type view struct {
	rules []weir.Rule // nil if there is no backend, or the decision is bare
	set   *ruleSet    // nil unless the rules are cached, and describe the decision
}

// view returns the rules of b, which has just made d.
func (c *policyCache) view(b weir.Backend, d *weir.Decision) view {
	if b == nil || inflight.IsBare(d) {
		return view{}
	}
	v := reflect.ValueOf(b)
	slot, set := c.lookup(v)
	if set != nil && set.trusted(d) && describes(set.rules, d) {
		return view{set.rules, set}
	}
	rules := b.Rules()
	if !describes(rules, d) {
		return view{rules: rules}
	}
	if slot == nil {
		if slot = c.admit(v); slot == nil {
			return view{rules: rules}
		}
	}
	if set == nil || !slices.Equal(rules, set.rules) {
		set = newRuleSet(v, rules)
		slot.Store(set)
	}
	set.confirm(d)
	return view{set.rules, set}
}

func (v view) concurrent() bool { return inflight.IsConcurrency(v.rules) }

// policy returns the policy for d, the decision that v was made for.
func (v view) policy(d *weir.Decision) policy {
	now := d.UnixNano
	if now == 0 { // a wrapper's own decision
		now = time.Now().UnixNano()
	}
	if v.set == nil {
		if !describes(v.rules, d) {
			return barePolicy(d, v.concurrent()) // d was made under other rules, or by a wrapper
		}
		return newPolicy(v.rules, int(d.RuleIndex), now)
	}
	p := v.set.policies[d.RuleIndex].Load()
	if p == nil || now < p.first || now > p.last {
		made := newPolicy(v.rules, int(d.RuleIndex), now)
		p = &made
		v.set.policies[d.RuleIndex].Store(p)
	}
	return *p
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

// trusted reports whether the cached rules can be used for d without reading them
// again. It requires the time to have advanced, so with a stopped fake clock the
// rules are always read.
func (s *ruleSet) trusted(d *weir.Decision) bool {
	if edge := windowEdge(d); edge != 0 && edge != s.edge.Load() {
		return false
	}
	now := d.UnixNano
	return s.reads.Load() >= readsToTrust && now > s.last.Load() && now-s.since.Load() < trustFor
}

// windowEdge returns the Unix time at which d's rule is unused again, if d could be a
// pass under a concurrency rule, and otherwise 0. That time is the edge of a window,
// which falls on a whole millisecond where a bucket's hardly ever does. So an edge that
// is new gives away a concurrency rule that has replaced a rate of the same name and
// capacity, whose units would otherwise go unreleased while the cache is trusted.
func windowEdge(d *weir.Decision) int64 {
	if edge := d.UnixNano + int64(d.ResetAfter); edge%int64(time.Millisecond) == 0 && d.Allowed && d.RuleIndex == 0 {
		return edge
	}
	return 0
}

// confirm records that the rules were read for d, and matched s.
func (s *ruleSet) confirm(d *weir.Decision) {
	now := d.UnixNano
	if edge := windowEdge(d); edge != 0 {
		s.edge.Store(edge)
	}
	if age := now - s.since.Load(); age >= trustFor || age <= -trustFor {
		s.reads.Store(0)
		s.since.Store(now)
	}
	s.last.Store(now)
	s.reads.Add(1)
}

// describes reports whether the rule in d has the same name and capacity in rules.
func describes(rules []weir.Rule, d *weir.Decision) bool {
	i := int(d.RuleIndex)
	return i < len(rules) && rules[i].Name == d.Rule && rules[i].Capacity() == d.Limit
}
