package monitor_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/monitor"
)

func TestNewRefusesATypedNilBackend(t *testing.T) {
	_, err := monitor.New((*monitor.Monitor)(nil), monitor.Config{})
	require.EqualError(t, err, "monitor: the backend is a nil *monitor.Monitor; give the limiter to watch")
}
