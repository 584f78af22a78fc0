package promlimit_test

import (
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/contrib/promlimit"
	"github.com/weir/weir/monitor"
)

// scrape returns each sample by its name and its labels' values, in label order.
func scrape(t *testing.T, registry *prometheus.Registry) map[string]float64 {
	server := httptest.NewServer(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	defer server.Close()
	response, err := server.Client().Get(server.URL)
	require.NoError(t, err)
	defer response.Body.Close()
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(response.Body)
	require.NoError(t, err)

	samples := map[string]float64{}
	for name, family := range families {
		require.Equal(t, strings.HasSuffix(name, "_total"), family.GetType() == dto.MetricType_COUNTER, name)
		for _, m := range family.GetMetric() {
			id := name
			for _, label := range m.GetLabel() {
				id += " " + label.GetValue()
			}
			require.NotContains(t, id, "secret")
			samples[id] = m.GetCounter().GetValue() + m.GetGauge().GetValue()
		}
	}
	return samples
}

func TestScrape(t *testing.T) {
	registry, monitors := prometheus.NewPedanticRegistry(), subjects(t)
	for _, m := range monitors {
		require.NoError(t, registry.Register(promlimit.NewCollector(m)))
	}
	samples := scrape(t, registry)
	require.Subset(t, samples, map[string]float64{
		"weir_decisions_total local allowed none " + oddName:         2,
		"weir_decisions_total local denied limited " + oddName:       3,
		"weir_decisions_total local denied blocked " + oddName:       0,
		"weir_decisions_total faulty shadowed limited " + oddName:    4,
		"weir_decisions_total remote shadowed impossible " + oddName: 0,

		"weir_refunds_total local":                  1,
		"weir_shadow local":                         0,
		"weir_table_keys local":                     1,
		"weir_shadow faulty":                        1,
		"weir_errors_total faulty":                  7,
		"weir_table_keys faulty":                    11,
		"weir_table_bytes faulty":                   12,
		"weir_table_swept_total faulty":             13,
		"weir_table_evicted_throttled_total faulty": 9,
		"weir_table_evicted_total faulty":           14,
		"weir_table_refused_total faulty":           15,
		"weir_outage_active faulty":                 1,
		"weir_outage_starts_total faulty":           16,
		"weir_outage_fallbacks_total faulty":        17,
		"weir_journal_keys faulty":                  18,
		"weir_journal_bytes faulty":                 19,
		"weir_journal_dropped_total faulty":         20,
	})
	require.NotContains(t, samples, "weir_table_keys remote")
	require.NotContains(t, samples, "weir_outage_active local")
	require.NotContains(t, samples, "weir_journal_keys local")

	monitors[0].SetShadow(true)
	require.Equal(t, 1.0, scrape(t, registry)["weir_shadow local"])

	problems, err := testutil.GatherAndLint(registry)
	require.NoError(t, err)
	require.Empty(t, problems)
}

func TestRegistryRefusesBadMonitors(t *testing.T) {
	registry := prometheus.NewRegistry()
	require.NoError(t, registry.Register(promlimit.NewCollector(subjects(t)[0])))
	require.ErrorAs(t, registry.Register(promlimit.NewCollector(subjects(t)[0])), new(prometheus.AlreadyRegisteredError))
	require.ErrorContains(t, registry.Register(promlimit.NewCollector(nil)), "monitor is nil")
}

func TestPlansAddToTheirMonitorsSeries(t *testing.T) {
	registry, m := prometheus.NewPedanticRegistry(), subjects(t)[0]
	require.NoError(t, registry.Register(promlimit.NewCollector(m)))
	before := scrape(t, registry)
	usePlans(t, m, 1000)
	after := scrape(t, registry)
	require.Len(t, after, len(before))
	require.Subset(t, after, map[string]float64{
		"weir_decisions_total local allowed none " + oddName:   1002,
		"weir_decisions_total local denied limited " + oddName: 1003,
		"weir_table_keys local":                                1001,
	})
}

func TestMonitorsThatComeAndGo(t *testing.T) {
	all, shown := subjects(t), 1
	registry := prometheus.NewRegistry()
	require.NoError(t, registry.Register(promlimit.NewCollectorFunc(func() []*monitor.Monitor { return all[:shown] })))
	require.Contains(t, scrape(t, registry), "weir_errors_total "+all[0].Name())
	require.NotContains(t, scrape(t, registry), "weir_errors_total "+all[1].Name())
	shown = 2
	require.Contains(t, scrape(t, registry), "weir_errors_total "+all[1].Name())
}
