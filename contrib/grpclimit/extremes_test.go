package grpclimit_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/grpclimit"
)

func TestUnlimitedPassesAndZeroSaysNotToRetry(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		l, _ := newLimiter(t, weir.Calendar(weir.Unlimited, weir.Month, nil))
		client, _ := serve(t, grpclimit.Config{Backend: l}, "{}")
		require.NoError(t, call(bounded(t), client))
		require.NoError(t, l.SetRules(weir.Calendar(0, weir.Month, nil)))
		require.ErrorContains(t, call(bounded(t), client), "can never admit this call; do not retry")
	})
}
