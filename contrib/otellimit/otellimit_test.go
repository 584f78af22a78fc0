package otellimit_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/weir/weir/contrib/otellimit"
)

// collect returns each point by its kind, name and attributes' values, in attribute order.
func collect(t *testing.T, reader sdk.Reader) map[string]int64 {
	var data metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &data))
	values := map[string]int64{}
	add := func(name string, points []metricdata.DataPoint[int64]) {
		for _, p := range points {
			id := name
			for _, a := range p.Attributes.ToSlice() {
				id += " " + a.Value.AsString()
			}
			require.NotContains(t, id, "secret")
			values[id] = p.Value
		}
	}
	for _, scope := range data.ScopeMetrics {
		for _, m := range scope.Metrics {
			switch d := m.Data.(type) {
			case metricdata.Sum[int64]:
				require.True(t, d.IsMonotonic, m.Name)
				add("sum "+m.Name, d.DataPoints)
			case metricdata.Gauge[int64]:
				add("gauge "+m.Name, d.DataPoints)
			}
		}
	}
	return values
}

func TestCollect(t *testing.T) {
	reader, monitors := sdk.NewManualReader(), subjects(t)
	provider := sdk.NewMeterProvider(sdk.WithReader(reader))
	first, err := otellimit.Register(provider, monitors[0])
	require.NoError(t, err)
	_, err = otellimit.Register(provider, monitors[1:]...)
	require.NoError(t, err)

	values := collect(t, reader)
	require.Subset(t, values, map[string]int64{
		"sum weir.decisions local allowed none " + oddName:      2,
		"sum weir.decisions local denied limited " + oddName:    3,
		"sum weir.decisions local denied blocked " + oddName:    0,
		"sum weir.decisions faulty shadowed limited " + oddName: 4,
		"sum weir.decisions remote allowed none " + oddName:     2,

		"sum weir.refunds local":                  1,
		"gauge weir.shadow local":                 0,
		"gauge weir.table.keys local":             1,
		"gauge weir.shadow faulty":                1,
		"sum weir.errors faulty":                  7,
		"gauge weir.table.keys faulty":            11,
		"gauge weir.table.memory faulty":          12,
		"sum weir.table.swept faulty":             13,
		"sum weir.table.evicted_throttled faulty": 9,
		"sum weir.table.evicted faulty":           14,
		"sum weir.table.refused faulty":           15,
		"gauge weir.outage.active faulty":         1,
		"sum weir.outage.starts faulty":           16,
		"sum weir.outage.fallbacks faulty":        17,
		"gauge weir.journal.keys faulty":          18,
		"gauge weir.journal.memory faulty":        19,
		"sum weir.journal.dropped faulty":         20,
	})
	require.NotContains(t, values, "gauge weir.table.keys remote")
	require.NotContains(t, values, "gauge weir.outage.active local")
	require.NotContains(t, values, "gauge weir.journal.keys local")
	require.Equal(t, values, collect(t, reader), "totals are not added up again")

	require.NoError(t, first.Unregister())
	monitors[2].SetShadow(true)
	values = collect(t, reader)
	require.NotContains(t, values, "gauge weir.shadow local")
	require.EqualValues(t, 1, values["gauge weir.shadow remote"])
}

func TestRegisterRefusesBadInput(t *testing.T) {
	reader, m := sdk.NewManualReader(), subjects(t)[0]
	provider := sdk.NewMeterProvider(sdk.WithReader(reader))
	_, err := otellimit.Register(nil, m)
	require.ErrorContains(t, err, "provider is nil")
	_, err = otellimit.Register(provider, m, nil)
	require.ErrorContains(t, err, "monitors[1] is nil")
	_, err = otellimit.Register(provider, m, m)
	require.ErrorContains(t, err, `two monitors are named "local"`)
	require.Empty(t, collect(t, reader))
}

func TestPlansAddToTheirMonitorsSeries(t *testing.T) {
	reader, m := sdk.NewManualReader(), subjects(t)[0]
	_, err := otellimit.Register(sdk.NewMeterProvider(sdk.WithReader(reader)), m)
	require.NoError(t, err)
	before := collect(t, reader)
	usePlans(t, m, 1000)
	after := collect(t, reader)
	require.Len(t, after, len(before))
	require.Subset(t, after, map[string]int64{
		"sum weir.decisions local allowed none " + oddName:   1002,
		"sum weir.decisions local denied limited " + oddName: 1003,
		"gauge weir.table.keys local":                        1001,
	})
}
