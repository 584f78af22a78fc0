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
