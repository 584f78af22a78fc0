package monitor_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

func TestLogLimitMustBeARate(t *testing.T) {
	rule := weir.Concurrency(1, 10*time.Minute)
	l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}, SweepInterval: -1})
	require.NoError(t, err)
	_, err = monitor.New(l, monitor.Config{LogLimit: rule})
	require.ErrorContains(t, err, `LogLimit is "1/10m concurrent"`)
}
