package iolimit_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func TestConcurrencyRuleIsRefused(t *testing.T) {
	bothWays(t, func(t *testing.T, move mover) {
		l := newLimiter(t, weir.Concurrency(1000, time.Minute))
		out, err := move(t.Context(), l, "k", noise(10))
		require.ErrorContains(t, err, `rule "1000/min concurrent" limits concurrency`)
		assert.Empty(t, out)
		assert.Zero(t, l.Len())
	})
}
