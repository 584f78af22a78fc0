package main

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/weir/weir/contrib/promlimit"
)

// metrics serves the limits' figures, and the server's own.
type metrics struct {
	http.Handler
	reloadFailed *prometheus.GaugeVec
	badRequests  prometheus.Counter
}

func newMetrics(s *server) *metrics {
	m := &metrics{
		reloadFailed: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "weir_server_reload_failed", Help: "1 if the last reload failed, so that older files are in force.",
		}, []string{"source"}),
		badRequests: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "weir_server_bad_requests_total", Help: "Calls that were refused as malformed, or for want of a token.",
		}),
	}
	for _, from := range s.sources {
		m.noteReload(from.name, nil)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		m.reloadFailed, m.badRequests, promlimit.NewCollectorFunc(s.monitors),
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
	)
	m.Handler = promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
	return m
}

func (m *metrics) noteReload(source string, err error) {
	if gauge := m.reloadFailed.WithLabelValues(source); err != nil {
		gauge.Set(1)
	} else {
		gauge.Set(0)
	}
}
