package refmodel

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

// A Pair makes each call on one key of a limiter and of the reference model, and requires the
// same answer.
type Pair struct {
	*testrig.Rig
	t     *testing.T
	model *reference
}

// NewPair returns a Pair with one rule.
func NewPair(t *testing.T, path testrig.Path, rule weir.Rule) *Pair {
	r := path.Rules(t, rule)
	return &Pair{r, t, newReference(r.Start.UnixNano(), []weir.Rule{rule})}
}

// Pass lets time go by.
func (p *Pair) Pass(d time.Duration) {
	p.model.now += int64(d)
	p.Clock.Advance(d)
}

// Uptime returns all the time that has gone by.
func (p *Pair) Uptime() time.Duration { return p.Clock.Now().Sub(p.Start) }

// Charge is Take.
func (p *Pair) Charge(n int64) weir.Decision {
	p.t.Helper()
	d := p.Take("k", n)
	require.Equal(p.t, p.model.take("k", n), d, "%v, cost %d", p.model.rules[0], n)
	return d
}

// Correct is Settle.
func (p *Pair) Correct(d weir.Decision, delta int64) {
	p.Settle("k", d, delta)
	p.model.settle("k", d, delta)
}

// Retry waits out a denial of n units, which must end on the very nanosecond.
func (p *Pair) Retry(d weir.Decision, n int64) weir.Decision {
	p.t.Helper()
	p.Pass(d.RetryAfter - 1)
	require.Equal(p.t, time.Nanosecond, p.Take("k", n).RetryAfter, p.model.rules[0])
	p.Pass(1)
	d = p.Charge(n)
	require.True(p.t, d.Allowed, p.model.rules[0])
	return d
}
