package redislimit

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/pairing"
)

const (
	nameSize = 5 // of a name's digest
	// maxFormerNames is through how many renamings an idle key keeps a rule's usage.
	maxFormerNames = 16
	// hasPlans is added to the algorithm in a shape.
	hasPlans = 64
)

// A shape is what a record says of its rule, so that any node can pair it with its own:
// the algorithm, the period, and digests of the name, the zone and the numbers. It is part
// of the stored layout.
type shape [20]byte

func shapeOf(r weir.Rule) shape {
	var s shape
	s[0] = byte(r.Algorithm)
	if r.Name != "" {
		digest(s[1:1+nameSize], r.Name)
	}
	binary.BigEndian.PutUint64(s[6:14], math.Float64bits(float64(r.Period)))
	digest(s[14:17], cmp.Or(r.Zone, "UTC"))
	digest(s[17:20], fmt.Sprint(r.Limit, r.Burst))
	return s
}

func (s *shape) name() string { return string(s[1 : 1+nameSize]) }

// digest fills into with the start of text's SHA-256.
func digest(into []byte, text string) {
	sum := sha256.Sum256([]byte(text))
	copy(into, sum[:])
}

// A storedRule says how a rule's usage is kept, by its Limiter and by that one's plans.
type storedRule struct {
	rule    weir.Rule
	shape   shape
	layout1 string // how to find its record in layout 1
	history
}

// A history is what this process's calls of SetRules have done to a rule. They do not
// reach the server, so the script does it to each key when that is next used.
type history struct {
	began       time.Time // when it was added or got its present shape, or zero
	renamed     time.Time
	formerNames string // their digests, the latest first
	// Changed is when a bucket last got other numbers, before there were plans. It then had
	// the rate of span and rate. If it was lowered, cut is the most units that it kept. If it
	// was or became unlimited, all three are 0, and it kept none.
	changed         time.Time
	span, rate, cut int64
}

// storeAs returns how valid rules are stored, with no history. The caller holds f.setting.
func (f *family) storeAs(rules []weir.Rule) []storedRule {
	stored := make([]storedRule, len(rules))
	for i, r := range rules {
		stored[i] = storedRule{rule: r, shape: shapeOf(r), layout1: f.old.describe(r, rules[:i])}
	}
	return stored
}

// replace returns how rules are stored that take the place of f's now. The caller holds
// f.setting.
func (f *family) replace(rules []weir.Rule) []storedRule {
	next, now := f.storeAs(rules), f.now()
	for j, i := range pairStored(f.stored, next, nil) {
		next[j].shape[0] |= f.stored[0].shape[0] & hasPlans
		if i < 0 {
			next[j].began = now
		} else {
			next[j].inherit(&f.stored[i], now)
		}
	}
	return next
}

// inherit records that s takes over from old.
func (s *storedRule) inherit(old *storedRule, now time.Time) {
	s.history, s.layout1 = old.history, withEarlier(s.layout1, old.layout1)
	from, to := old.rule, s.rule
	if from.Name != to.Name && from.Name != "" {
		s.renamed = now
		s.formerNames = old.shape.name() + s.formerNames[:min(len(s.formerNames), (maxFormerNames-1)*nameSize)]
	}
	if !pairing.SameShape(plain(from), plain(to)) && (!isBucket(from) || !isBucket(to)) {
		s.began, s.changed, s.cut = now, time.Time{}, 0
	}
	if !isBucket(to) || s.shape[0]&hasPlans != 0 || from.Limit == to.Limit && from.Period == to.Period && from.Burst == to.Burst {
		return
	}
	if refillsAtOnce(from) || refillsAtOnce(to) {
		s.changed, s.span, s.rate, s.cut = now, 0, 0, 0
		return
	}
	if to.Limit == 0 { // so keys keep their rates
		return
	}
	m, _ := newMeter(to)
	s.changed, s.span, s.rate, s.cut = now, m.span, m.rate, 0
	if to.Burst < from.Capacity() || arith.ProductLess(uint64(to.Limit), uint64(from.Period), uint64(from.Limit), uint64(to.Period)) {
		s.cut = 2 * to.Burst
	}
}

// pairStored is [pairing.Pair].
func pairStored(from, to []storedRule, may func(from, to pairing.Rule) bool) []int {
	list := func(stored []storedRule) []pairing.Rule {
		rules := make([]pairing.Rule, len(stored))
		for i := range stored {
			rules[i] = plain(stored[i].rule)
		}
		return rules
	}
	return pairing.Pair(list(from), list(to), may)
}

// namesAgree reports whether the rules of two nodes may pair.
func namesAgree(a, b pairing.Rule) bool { return a.Name == b.Name || a.Name == "" || b.Name == "" }

func plain(r weir.Rule) pairing.Rule {
	return pairing.Rule{Name: r.Name, Algorithm: r.Algorithm.String(), Limit: r.Limit, Period: r.Period, Burst: r.Burst, Zone: r.Zone}
}
