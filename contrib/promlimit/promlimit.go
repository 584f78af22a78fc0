// Package promlimit exports a [monitor.Monitor] to Prometheus. Figures are read
// at each scrape, so a call costs nothing more. No label holds a key.
package promlimit

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/weir/weir/monitor"
)

// NewCollector returns a collector of m's figures, each with m's name as its
// label "limiter". Register one for each monitor; a registry refuses a second
// of the same name, and the collector of a nil monitor.
//
// The metrics are weir_decisions_total, by rule, outcome and reason;
// weir_errors_total, weir_refunds_total and weir_shadow; and weir_table_*,
// weir_outage_* and weir_journal_* if the backend has such figures.
func NewCollector(m *monitor.Monitor) prometheus.Collector {
	if m == nil {
		return invalid{}
	}
	c := &collector{monitor: m}
	desc := func(name, help string, labels ...string) *prometheus.Desc {
		d := prometheus.NewDesc("weir_"+name, help, labels, prometheus.Labels{"limiter": m.Name()})
		c.all = append(c.all, d)
		return d
	}
	c.decisions = desc("decisions_total", "Calls by binding rule, outcome (allowed, denied or shadowed) and reason.", "rule", "outcome", "reason")
	c.errors = desc("errors_total", "Calls that the backend failed.")
	c.refunds = desc("refunds_total", "Settlements that gave units back.")
	c.shadow = desc("shadow", "1 in shadow mode, when nothing is denied.")
	c.keys = desc("table_keys", "Keys held.")
	c.bytes = desc("table_bytes", "Memory of the table.")
	c.swept = desc("table_swept_total", "Idle keys dropped.")
	c.evicted = desc("table_evicted_total", "Keys in use dropped to make room.")
	c.forgiven = desc("table_evicted_throttled_total", "Evicted keys that had been refused or were blocked.")
	c.refused = desc("table_refused_total", "Calls denied because the table was full.")
	c.down = desc("outage_active", "1 while the backend is taken to be down.")
	c.outages = desc("outage_starts_total", "Times that the backend went down.")
	c.fallbacks = desc("outage_fallbacks_total", "Calls answered without the backend.")
	c.unsent = desc("journal_keys", "Keys with something yet to send to the backend.")
	c.unsentBytes = desc("journal_bytes", "Memory of the journal.")
	c.dropped = desc("journal_dropped_total", "Journal entries that were given up.")
	return c
}

// NewCollectorFunc is [NewCollector] for monitors that come and go, such as a policy's. It calls
// monitors at each scrape. It describes no metric ahead, so a registry cannot check their names.
func NewCollectorFunc(monitors func() []*monitor.Monitor) prometheus.Collector {
	return changing(monitors)
}

type changing func() []*monitor.Monitor

func (changing) Describe(chan<- *prometheus.Desc) {}

func (monitors changing) Collect(out chan<- prometheus.Metric) {
	for _, m := range monitors() {
		NewCollector(m).Collect(out)
	}
}

type collector struct {
	monitor *monitor.Monitor
	all     []*prometheus.Desc

	decisions, errors, refunds, shadow             *prometheus.Desc
	keys, bytes, swept, evicted, forgiven, refused *prometheus.Desc
	down, outages, fallbacks                       *prometheus.Desc
	unsent, unsentBytes, dropped                   *prometheus.Desc
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, d := range c.all {
		out <- d
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue
	send := func(d *prometheus.Desc, kind prometheus.ValueType, value int64, labels ...string) {
		metric, err := prometheus.NewConstMetric(d, kind, float64(value), labels...)
		if err != nil {
			metric = prometheus.NewInvalidMetric(d, err)
		}
		out <- metric
	}

	s := c.monitor.Snapshot()
	for _, r := range s.Rules {
		send(c.decisions, counter, r.Allowed, r.Rule, "allowed", "none")
		for reason, n := range r.Denied.All() {
			send(c.decisions, counter, n, r.Rule, "denied", reason.String())
		}
		for reason, n := range r.Shadowed.All() {
			send(c.decisions, counter, n, r.Rule, "shadowed", reason.String())
		}
	}
	send(c.errors, counter, s.Errors)
	send(c.refunds, counter, s.Refunds)
	send(c.shadow, gauge, bit[s.Shadow])
	if t := s.Table; t != nil {
		send(c.keys, gauge, int64(t.Keys))
		send(c.bytes, gauge, t.Bytes)
		send(c.swept, counter, t.Swept)
		send(c.evicted, counter, t.Evicted)
		send(c.forgiven, counter, t.EvictedThrottled)
		send(c.refused, counter, t.RefusedFull)
	}
	if o := s.Outage; o != nil {
		send(c.down, gauge, bit[o.Active])
		send(c.outages, counter, o.Outages)
		send(c.fallbacks, counter, o.Fallbacks)
	}
	if j := s.Journal; j != nil {
		send(c.unsent, gauge, j.Keys)
		send(c.unsentBytes, gauge, j.Bytes)
		send(c.dropped, counter, j.Dropped)
	}
}

var bit = map[bool]int64{true: 1}

// invalid is a collector that no registry accepts.
type invalid struct{}

func (invalid) Describe(out chan<- *prometheus.Desc) {
	out <- prometheus.NewInvalidDesc(errors.New("promlimit: the monitor is nil; make one with monitor.New"))
}

func (invalid) Collect(chan<- prometheus.Metric) {}
