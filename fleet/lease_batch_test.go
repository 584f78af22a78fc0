package fleet

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/weir/weir"
)

// rulesOnly is a backend that can only list its rules.
type rulesOnly struct {
	weir.Backend
	rules []weir.Rule
}

func (b rulesOnly) Rules() []weir.Rule { return b.rules }

func TestNothingIsLeasedUnderAnUnknownAlgorithm(t *testing.T) {
	rules := []weir.Rule{weir.TokenBucket(1, time.Second, 1), {Algorithm: 99, Limit: 1, Period: time.Hour}}
	assert.Zero(t, windowLeft(rules, 1))
	_, err := NewLeases(rulesOnly{rules: rules}, LeaseConfig{})
	assert.ErrorContains(t, err, "rule 2 has the algorithm Algorithm(99)")
}

func TestBatchesEndWithTheCalendarsWindow(t *testing.T) {
	zone := time.FixedZone("", 3600)
	at := time.Date(2027, 2, 28, 23, 59, 0, 0, zone).UnixNano()
	assert.Equal(t, time.Minute, windowLeft([]weir.Rule{weir.Calendar(1, weir.Month, zone)}, at))
}
