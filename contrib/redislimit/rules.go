package redislimit

import (
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/calendar"
)

const (
	// maxOperand bounds the numbers given to the script. Lua's numbers are
	// float64s, which hold the sum of two such numbers exactly.
	maxOperand = 1 << 52
	maxBurst   = 1_000_000_000_000_000
	// unlimitedCapacity stands for weir.Unlimited in the script. It is above any count and two operands.
	unlimitedCapacity = 1 << 55
)

// A meter is a rule converted to the numbers that the script works with.
type meter struct {
	rule weir.Rule
	zone *time.Location // of a calendar rule
	// For a window, span is its length in microseconds. A bucket regains rate
	// units every span microseconds, and takes depth + depthPart/rate
	// microseconds to regain its whole burst.
	span, rate, depth, depthPart int64
}

func isBucket(r weir.Rule) bool {
	return r.Algorithm == weir.AlgorithmTokenBucket || r.Algorithm == weir.AlgorithmLeakyBucket
}

// hasRate reports whether r's limit is neither 0 nor unlimited.
func hasRate(r weir.Rule) bool { return r.Limit != 0 && r.Limit != weir.Unlimited }

// refillsAtOnce reports whether r is an unlimited bucket. Its calls leave the key's level alone.
func refillsAtOnce(r weir.Rule) bool { return isBucket(r) && r.Limit == weir.Unlimited }

// newMeter converts a rule that weir accepts. It fails if the script cannot
// represent the rule exactly.
func newMeter(r weir.Rule) (m meter, err error) {
	m.rule = r
	switch r.Algorithm {
	case weir.AlgorithmTokenBucket, weir.AlgorithmLeakyBucket:
		return newBucketMeter(r)
	case weir.AlgorithmFixedWindow, weir.AlgorithmSlidingWindow, weir.AlgorithmSlidingLog, weir.AlgorithmConcurrency:
		if m.span = r.Period.Microseconds(); r.Period%time.Microsecond != 0 {
			err = fmt.Errorf("period is %v; a window must last whole microseconds", r.Period)
		}
	case weir.AlgorithmCalendar:
		m.zone, err = calendar.Load(r.Zone)
	default:
		err = fmt.Errorf("algorithm is %v, which this backend does not support; upgrade redislimit", r.Algorithm)
	}
	return m, err
}

func newBucketMeter(r weir.Rule) (meter, error) {
	m := meter{rule: r}
	if !hasRate(r) { // as in weir, this rate is only for units that have no other
		r = weir.TokenBucket(1, min(r.Period, time.Hour), 1)
	}
	if r.Burst > maxBurst {
		return m, fmt.Errorf("burst is %d; it must be at most 10^15", r.Burst)
	}
	// Keep the rate's fraction at nanosecond resolution if the numbers fit, so
	// that usage is rounded as in weir when the rate changes. Otherwise reduce it
	// further.
	common := arith.GCD(r.Limit, int64(r.Period))
	units, span, scale := r.Limit/common, int64(r.Period)/common, int64(1000)
	if span > maxOperand || units > maxOperand/scale {
		common = arith.GCD(span, scale)
		span, scale = span/common, scale/common
	}
	if span > maxOperand || units > maxOperand/scale {
		return m, fmt.Errorf("rate is %d per %v, a fraction too fine for the server's numbers; round the limit or the period", r.Limit, r.Period)
	}
	m.span, m.rate = span, units*scale
	m.depth, m.depthPart = mulAddDiv(r.Burst, m.span, 0, m.rate)
	return m, nil
}

// validateRules reports the first rule that weir refuses, or that the script cannot represent.
func validateRules(rules []weir.Rule) error {
	if err := (weir.Config{Rules: rules}).Validate(); err != nil {
		return err
	}
	for i, r := range rules {
		if _, err := newMeter(r); err != nil {
			return fmt.Errorf("redislimit: rule %d (%q): %w", i+1, r.String(), err)
		}
	}
	return nil
}

// A ruleSet is the rules in force. It is immutable.
type ruleSet struct {
	meters []meter
	// stored says how the usage of each is kept. A plan has its parent's.
	stored  []storedRule
	maxCost int64  // the greatest cost that every rule can hold
	buckets int    // how many of the rules are buckets
	leaky   bool   // one of them is a leaky bucket
	version uint64 // of the family, when the set was made
}

// newRuleSet returns the set for valid rules.
func newRuleSet(rules []weir.Rule, stored []storedRule, version uint64) *ruleSet {
	s := &ruleSet{meters: make([]meter, len(rules)), stored: stored, maxCost: weir.Unlimited, version: version}
	for i, r := range rules {
		s.meters[i], _ = newMeter(r)
		s.maxCost = min(s.maxCost, r.Capacity())
		s.leaky = s.leaky || r.Algorithm == weir.AlgorithmLeakyBucket
		if isBucket(r) {
			s.buckets++
		}
	}
	return s
}

func (s *ruleSet) isConcurrency() bool {
	return s.meters[0].rule.Algorithm == weir.AlgorithmConcurrency
}

// hasLine reports whether callers that wait for units of a concurrency rule have to take turns.
func (s *ruleSet) hasLine() bool { return s.isConcurrency() && s.maxCost != weir.Unlimited }

func (s *ruleSet) canHold(n int64) bool { return n >= 0 && n <= s.maxCost && s.maxCost != 0 }

// sharesUsage reports whether s and o count in some same record of a key.
func (s *ruleSet) sharesUsage(o *ruleSet) bool {
	return slices.Max(pairStored(s.stored, o.stored, namesAgree)) >= 0
}

// rules returns a copy of the set's rules.
func (s *ruleSet) rules() []weir.Rule {
	rules := make([]weir.Rule, len(s.meters))
	for i := range s.meters {
		rules[i] = s.meters[i].rule
	}
	return rules
}
