package fair

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
)

// This file is the arithmetic: how much of the ceiling a key must leave, given its usage.
//
// Keys that want more than their share drain the ceiling to what they must leave. Whichever has used
// less must leave less, and so gets the next units, until their usage is in proportion to their
// weights. The rule depends on no other key, so the nodes of a fleet need not tell each other anything.

const (
	// minHeadroom is the units of a small bucket that every key may use. With fewer, the bucket
	// would overflow between the calls of a key that is alone.
	minHeadroom = 3
	// leastDoublings makes even the smallest bucket tell apart keys that have 1/512 of its rate.
	leastDoublings = 9

	// These make the default Memory.
	memoryUnits    = 200
	shortestMemory = 20 * time.Second
	longestMemory  = 24 * time.Hour

	// placesPoll is how often the first waiter looks for a place that another process has released.
	placesPoll = 50 * time.Millisecond
)

// A scale is what follows from the ceiling's rules and the range of weights. It never changes.
type scale struct {
	rules             []weir.Rule
	capacities        []int64 // of the rules
	concurrent, leaky bool
	// isShared is false if a limit is 0, or no bucket or concurrency rule is finite. No key then has
	// to leave anything.
	isShared bool
	// smallest is the position of the rule that holds the fewest units, and capacity is how many.
	smallest uint8
	capacity int64
	interval float64 // the nanoseconds in which a bucket gains one unit

	memory  time.Duration
	perTick arith.Divisor

	lightest, heaviest float64 // among the weights
	// reserve is the most units that a key must leave: four fifths of a bucket, or one fifth of a
	// concurrency rule.
	reserve int64
	// Of a concurrency rule a key must leave the part of the reserve that it has of the rest, to this
	// power. It is low enough that a key of the heaviest weight leaves half.
	power float64
	// ample is the units, well above the reserve, with which a bucket is likely to pass any key's call.
	ample int64
	// A key must leave the whole reserve of a bucket if log2(1 + rank×perRank) is top, and below
	// that in proportion. perTop is 2^64 divided by top.
	perRank     float64
	top, perTop uint64
}

func checkShareable(rules []weir.Rule) error {
	if len(rules) == 0 {
		return errors.New("fair: the ceiling has no rules; give it a bucket or a concurrency rule")
	}
	if first := rules[0]; !isSteady(first) {
		return fmt.Errorf("fair: the ceiling's first rule, %q, is a window, whose units all come back at once; put a bucket or a concurrency rule first", first)
	}
	for _, r := range rules {
		if r.Capacity() == 1 {
			return fmt.Errorf("fair: the ceiling's rule %q holds one unit, so none can be kept for another key; let it hold 2 or more", r)
		}
	}
	return nil
}

// isSteady reports whether r's units come back a few at a time.
func isSteady(r weir.Rule) bool {
	return r.Algorithm == weir.AlgorithmTokenBucket || r.Algorithm == weir.AlgorithmLeakyBucket || r.Algorithm == weir.AlgorithmConcurrency
}

// hasRate reports whether r's limit is neither 0 nor unlimited.
func hasRate(r weir.Rule) bool { return r.Limit != 0 && r.Limit != weir.Unlimited }

// newScale returns that of one or more valid rules. A memory of 0 means the default.
func newScale(rules []weir.Rule, memory time.Duration, lightest, heaviest float64) *scale {
	s := &scale{rules: rules, capacity: rules[0].Capacity(), memory: memory, lightest: lightest, heaviest: heaviest}
	s.concurrent = rules[0].Algorithm == weir.AlgorithmConcurrency
	for i, r := range rules {
		s.capacities = append(s.capacities, r.Capacity())
		if s.leaky = s.leaky || r.Algorithm == weir.AlgorithmLeakyBucket; r.Capacity() < s.capacity {
			s.smallest, s.capacity = uint8(i), r.Capacity()
		}
	}
	var burst int64
	if i := slices.IndexFunc(rules, func(r weir.Rule) bool { return isSteady(r) && hasRate(r) }); i >= 0 {
		burst, s.interval = rules[i].Capacity(), float64(rules[i].Period)/float64(rules[i].Limit)
	}
	if memory == 0 {
		s.memory = max(s.timeToGain(max(burst, memoryUnits), longestMemory), shortestMemory)
	}
	s.perTick = arith.NewDivisor(int64(s.memory / ticksPerMemory))

	if s.isShared = burst > 0 && s.capacity > 0; !s.isShared {
		return s
	}
	if s.concurrent {
		s.reserve, s.power = s.capacity/5, 1/math.Log2(max(heaviest/lightest, 4))
		return s
	}
	s.reserve = min(arith.Scale(s.capacity, 4, 0, 5), max(s.capacity-minHeadroom, s.capacity/2))
	for _, r := range rules {
		// What is left of a short window is lost when it ends, so leave only what the bucket cannot use.
		if !isSteady(r) && r.Period <= s.memory {
			spare := r.Limit - int64(min(float64(r.Period)/s.interval, float64(r.Limit)))
			s.reserve = min(s.reserve, max(spare, r.Limit/100))
		}
	}
	s.ample = s.reserve + (s.capacity-s.reserve)/2
	// This is the usage of a key that has the whole rate, or has just had much of the burst.
	whole := max(float64(s.memory/longPart)/s.interval, float64(s.capacity)/2)
	// A small bucket has few steps, and spends them on the keys that could crowd out others.
	s.perRank = heaviest * min(math.Exp2(float64(max(s.reserve, leastDoublings)))/whole, 1)
	s.top = log2(1 + whole*s.perRank/lightest)
	s.perTop, _ = bits.Div64(1, 0, s.top+1)
	return s
}

// timeToGain returns how long the bucket takes to gain some units, or most if that is less.
func (s *scale) timeToGain(units int64, most time.Duration) time.Duration {
	if d := float64(units) * s.interval; d < float64(most) {
		return time.Duration(d)
	}
	return most
}

// leave returns the units that a call of n, from 1 to the capacity, must leave. Its key's rank is
// its usage divided by its weight.
//
// The rank sets how much the ceiling must hold before the call, not after it. Otherwise large
// calls would always lose to small ones.
func (s *scale) leave(rank float64, n int64) int64 {
	var needed int64
	if s.concurrent {
		part := min(rank*s.lightest/float64(s.capacity-s.reserve), 1)
		needed = int64(math.Ceil(float64(s.reserve) * math.Pow(part, s.power)))
	} else {
		part := min(log2(1+rank*s.perRank), s.top) * s.perTop
		units, _ := bits.Mul64(part, uint64(s.reserve+1))
		needed = int64(units)
	}
	// Half of that stays even after a large call, which would otherwise leave the others nothing.
	return min(max(needed-(n-1), needed/2), s.capacity-n)
}

// log2 returns nearly the logarithm of x, which is at least 1, with 24 bits of fraction. It rises
// with x, and is quick: it is the float's exponent, with its mantissa as the fraction.
func log2(x float64) uint64 { return (math.Float64bits(x) - math.Float64bits(1)) >> (52 - 24) }

// patience returns how much longer than the ceiling says a denied call had better wait: the time in
// which its key has lately been given n units. It is never so long that the bucket would overflow.
func (s *scale) patience(used float64, n, leave int64) time.Duration {
	if s.concurrent {
		return 0
	}
	longest := s.timeToGain(max(s.capacity-leave-n, 0)/2, s.poll())
	if pace := float64(n) * float64(s.memory/longPart) / (used + 1); pace < float64(longest) {
		return time.Duration(pace)
	}
	return longest
}

// poll returns the longest that the first waiter sleeps, since meanwhile its key's usage fades.
func (s *scale) poll() time.Duration {
	if s.concurrent {
		return placesPoll
	}
	return s.memory / shortPart
}

// placesRule returns the rule by which each key's units out are counted. It denies nothing,
// and its units lapse with the ceiling's.
func (s *scale) placesRule() weir.Rule {
	hold := time.Minute
	if s.concurrent {
		hold = s.rules[0].Period
	}
	return weir.Concurrency(weir.Unlimited, hold)
}

// counted returns how much of a correction by n units counts as its key's usage.
func (s *scale) counted(n int64) int64 {
	if !s.isShared {
		return n
	}
	return min(max(n, -s.capacity), 2*s.capacity)
}

// tick returns the number of the tick that holds a Unix time.
func (s *scale) tick(unixNano int64) uint32 {
	const beforeAnyClock = -1 << 60
	return uint32(s.perTick.Into(uint64(unixNano - beforeAnyClock)))
}

// conceal takes out of the ceiling's Decision on n units what it says of other keys' usage. Level
// has to stay, for refunds, but is in no header.
func (s *scale) conceal(d *weir.Decision, n int64) {
	switch {
	case d.Limit == 0 && d.Reason != weir.ReasonImpossible: // there has been no answer
	case d.Reason == weir.ReasonNone:
		if d.RuleIndex != s.smallest {
			d.RuleIndex, d.Rule, d.Level = s.smallest, s.rules[s.smallest].Name, 0
		}
		d.Limit, d.Remaining, d.ResetAfter = s.capacity, max(s.capacity-n, 0), 0
	case d.Reason == weir.ReasonImpossible:
		d.Remaining, d.ResetAfter = d.Limit, 0
	default:
		d.Remaining, d.ResetAfter = 0, d.RetryAfter
	}
}
