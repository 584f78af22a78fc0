package replay

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weir/weir"
)

const (
	// maxSpan bounds the packed requests of the last period.
	maxSpan = 256 << 20
	// tooCostly is more than any window holds.
	tooCostly = 1_000_000_000_000_001
)

// A Goal asks for the smallest limit for each Period that denies nothing to
// Percent of the clients.
type Goal struct {
	Algorithm weir.Algorithm // a sliding log or a fixed window
	Period    time.Duration
	Percent   float64 // above 0, up to 100; counted to four decimal places
}

// peaks finds the most that each client spends in one period. A limit denies
// a client nothing exactly when it is at least that client's peak.
type peaks struct {
	goal       Goal
	clients    *clients
	used, peak []int64

	window []int64 // fixed window: when each client's began

	span   []cursor // sliding log: the requests counted in used, oldest first
	held   int      // the bytes left in span
	packed []byte
}

func (p *peaks) add(batch []request) error {
	n, period := p.clients.len(), int64(p.goal.Period)
	p.used, p.peak = extend(p.used, n), extend(p.peak, n)
	if p.goal.Algorithm == weir.AlgorithmFixedWindow {
		p.window = extend(p.window, n)
		for _, r := range batch {
			if start := floorTo(r.at, period); start != p.window[r.client] {
				p.window[r.client], p.used[r.client] = start, 0
			}
			p.charge(r)
		}
		return nil
	}
	if p.goal.Algorithm != weir.AlgorithmSlidingLog {
		return fmt.Errorf("no limit can be suggested for the algorithm %v; ask for a sliding log or a fixed window", p.goal.Algorithm)
	}

	p.packed = pack(p.packed[:0], batch)
	c := cursor{rest: bytes.Clone(p.packed)}
	c.next()
	p.span = append(p.span, c)
	if p.held += len(c.rest); p.held > maxSpan {
		return fmt.Errorf(`the requests of one period take over %d MiB; suggest for a shorter one, or for a fixed window, as in --suggest "%v fixed"`,
			maxSpan>>20, p.goal.Period)
	}
	for _, r := range batch {
		p.expire(r.at - period)
		p.charge(r)
	}
	return nil
}

// charge may overflow used, but only after peak has passed every valid limit.
func (p *peaks) charge(r request) {
	p.used[r.client] += min(r.cost, tooCostly)
	p.peak[r.client] = max(p.peak[r.client], p.used[r.client])
}

// expire gives back the requests up to a time, which is before the newest.
func (p *peaks) expire(upTo int64) {
	for c := &p.span[0]; c.head.at <= upTo; c = &p.span[0] {
		p.used[c.head.client] -= min(c.head.cost, tooCostly)
		p.held -= len(c.rest)
		if c.next() {
			p.held += len(c.rest)
		} else {
			*c, p.span = cursor{}, p.span[1:]
		}
	}
}

func (p *peaks) suggest() (weir.Rule, *Suggestion, error) {
	slices.Sort(p.peak)
	perMillion := max(int64(math.Round(p.goal.Percent*1e4)), 1)
	needed := (int64(len(p.peak))*perMillion + 999_999) / 1_000_000
	rule := weir.Rule{Algorithm: p.goal.Algorithm, Limit: max(p.peak[needed-1], 1), Period: p.goal.Period}
	if _, err := rule.MarshalText(); err != nil {
		return rule, nil, fmt.Errorf("no limit is large enough for %v%% of the clients; check the costs, or lower --share: %w", p.goal.Percent, err)
	}
	untouched, _ := slices.BinarySearch(p.peak, rule.Limit+1)
	algorithm := "sliding log"
	if rule.Algorithm == weir.AlgorithmFixedWindow {
		algorithm = "fixed window"
	}
	return rule, &Suggestion{
		Rule: rule.String(), Algorithm: algorithm, Limit: rule.Limit,
		PeriodSeconds: rule.Period.Seconds(), Percent: p.goal.Percent, Untouched: int64(untouched),
	}, nil
}
