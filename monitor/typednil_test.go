package monitor_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/fleet"
	"github.com/weir/weir/monitor"
)

func TestNewRefusesATypedNilBackend(t *testing.T) {
	_, err := monitor.New((*fleet.Guard)(nil), monitor.Config{})
	require.EqualError(t, err, "monitor: the backend is a nil *fleet.Guard; give the limiter to watch")
}
