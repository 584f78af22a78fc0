package redislimit

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func TestUnknownAlgorithmHasNoStoredKind(t *testing.T) {
	for _, burst := range []int64{0, 1} {
		_, err := newMeter(weir.Rule{Algorithm: 99, Limit: 1, Period: time.Second, Burst: burst})
		require.ErrorContains(t, err, "algorithm is Algorithm(99), which this backend does not support")
	}
}

func TestCalendarRulesAreRefused(t *testing.T) {
	err := Config{Rules: []weir.Rule{weir.Calendar(1, weir.Month, nil)}}.Validate()
	require.ErrorContains(t, err, `rule 1 ("1/month"): algorithm is calendar, which this backend does not support`)
}

func TestConcurrencyRulesAreRefused(t *testing.T) {
	err := Config{Rules: []weir.Rule{weir.Concurrency(20, 10*time.Minute)}}.Validate()
	require.ErrorContains(t, err, `rule 1 ("20/10m concurrent"): algorithm is concurrent, which this backend does not support`)
}
