package otellimit_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/weir/weir/contrib/otellimit"
)

func TestRegisterRefusesATypedNilProvider(t *testing.T) {
	_, err := otellimit.Register((*metric.MeterProvider)(nil))
	require.ErrorContains(t, err, "the provider is a nil *metric.MeterProvider; give one")
}
