package fleet_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/weir/weir/fleet"
	"github.com/weir/weir/monitor"
)

func TestConstructorsRefuseATypedNilBackend(t *testing.T) {
	_, err := fleet.NewGuard((*monitor.Monitor)(nil), fleet.GuardConfig{})
	assert.EqualError(t, err, "fleet: the backend is a nil *monitor.Monitor; give NewGuard the one to guard")
	_, err = fleet.NewLeases((*fleet.Guard)(nil), fleet.LeaseConfig{})
	assert.EqualError(t, err, "fleet: the backend is a nil *fleet.Guard; give NewLeases the one that the nodes share")
}

func TestMonitorRefusesANilGuard(t *testing.T) {
	_, err := monitor.New((*fleet.Guard)(nil), monitor.Config{})
	assert.EqualError(t, err, "monitor: the backend is a nil *fleet.Guard; give the limiter to watch")
}
