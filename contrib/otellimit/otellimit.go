// Package otellimit exports a [monitor.Monitor] as OpenTelemetry metrics.
// Figures are read at each collection, so a call costs nothing more. No
// attribute holds a key.
package otellimit

import (
	"context"
	"errors"
	"fmt"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/weir/weir/monitor"
)

const scope = "github.com/weir/weir/contrib/otellimit"

// Register reports the monitors' figures to provider until the Registration is
// ended, each with its monitor's name as the attribute "limiter". It refuses two
// monitors of one name; across calls, keeping names apart is up to the caller.
//
// The instruments are weir.decisions, by rule, outcome and reason; weir.errors,
// weir.refunds and weir.shadow; and weir.table.*, weir.outage.* and
// weir.journal.* if the backend has such figures.
func Register(provider metric.MeterProvider, monitors ...*monitor.Monitor) (metric.Registration, error) {
	if provider == nil {
		return nil, errors.New("otellimit: the provider is nil; give one, such as otel.GetMeterProvider()")
	}
	named := map[string]*monitor.Monitor{}
	for i, m := range monitors {
		switch {
		case m == nil:
			return nil, fmt.Errorf("otellimit: monitors[%d] is nil; make one with monitor.New", i)
		case named[m.Name()] != nil:
			return nil, fmt.Errorf("otellimit: two monitors are named %q; give each its own Config.Name", m.Name())
		}
		named[m.Name()] = m
	}
	meter := provider.Meter(scope)
	in, err := newInstruments(meter)
	if err != nil {
		return nil, fmt.Errorf("otellimit: %w", err)
	}
	return meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		for _, m := range named {
			in.observe(o, m.Snapshot())
		}
		return nil
	}, in.all...)
}

type instruments struct {
	all []metric.Observable

	decisions, errors, refunds, shadow             metric.Int64Observable
	keys, bytes, swept, evicted, forgiven, refused metric.Int64Observable
	down, outages, fallbacks                       metric.Int64Observable
	unsent, unsentBytes, dropped                   metric.Int64Observable
}

func newInstruments(meter metric.Meter) (in *instruments, err error) {
	in = new(instruments)
	keep := func(o metric.Int64Observable, failure error) metric.Int64Observable {
		in.all, err = append(in.all, o), errors.Join(err, failure)
		return o
	}
	counter := func(name, unit, help string) metric.Int64Observable {
		return keep(meter.Int64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(help)))
	}
	gauge := func(name, unit, help string) metric.Int64Observable {
		return keep(meter.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(help)))
	}
	in.decisions = counter("weir.decisions", "{call}", "Calls by binding rule, outcome (allowed, denied or shadowed) and reason.")
	in.errors = counter("weir.errors", "{call}", "Calls that the backend failed.")
	in.refunds = counter("weir.refunds", "{call}", "Settlements that gave units back.")
	in.shadow = gauge("weir.shadow", "", "1 in shadow mode, when nothing is denied.")
	in.keys = gauge("weir.table.keys", "{key}", "Keys held.")
	in.bytes = gauge("weir.table.memory", "By", "Memory of the table.")
	in.swept = counter("weir.table.swept", "{key}", "Idle keys dropped.")
	in.evicted = counter("weir.table.evicted", "{key}", "Keys in use dropped to make room.")
	in.forgiven = counter("weir.table.evicted_throttled", "{key}", "Evicted keys that had been refused or were blocked.")
	in.refused = counter("weir.table.refused", "{call}", "Calls denied because the table was full.")
	in.down = gauge("weir.outage.active", "", "1 while the backend is taken to be down.")
	in.outages = counter("weir.outage.starts", "{outage}", "Times that the backend went down.")
	in.fallbacks = counter("weir.outage.fallbacks", "{call}", "Calls answered without the backend.")
	in.unsent = gauge("weir.journal.keys", "{key}", "Keys with something yet to send to the backend.")
	in.unsentBytes = gauge("weir.journal.memory", "By", "Memory of the journal.")
	in.dropped = counter("weir.journal.dropped", "{entry}", "Journal entries that were given up.")
	return in, err
}

func (in *instruments) observe(o metric.Observer, s monitor.Snapshot) {
	name := attribute.String("limiter", s.Name)
	for _, r := range s.Rules {
		decided := func(outcome, reason string, n int64) {
			o.ObserveInt64(in.decisions, n, metric.WithAttributes(name,
				attribute.String("rule", r.Rule), attribute.String("outcome", outcome), attribute.String("reason", reason)))
		}
		decided("allowed", "none", r.Allowed)
		for reason, n := range r.Denied.All() {
			decided("denied", reason.String(), n)
		}
		for reason, n := range r.Shadowed.All() {
			decided("shadowed", reason.String(), n)
		}
	}
	limiter := metric.WithAttributes(name)
	o.ObserveInt64(in.errors, s.Errors, limiter)
	o.ObserveInt64(in.refunds, s.Refunds, limiter)
	o.ObserveInt64(in.shadow, bit[s.Shadow], limiter)
	if t := s.Table; t != nil {
		o.ObserveInt64(in.keys, int64(t.Keys), limiter)
		o.ObserveInt64(in.bytes, t.Bytes, limiter)
		o.ObserveInt64(in.swept, t.Swept, limiter)
		o.ObserveInt64(in.evicted, t.Evicted, limiter)
		o.ObserveInt64(in.forgiven, t.EvictedThrottled, limiter)
		o.ObserveInt64(in.refused, t.RefusedFull, limiter)
	}
	if out := s.Outage; out != nil {
		o.ObserveInt64(in.down, bit[out.Active], limiter)
		o.ObserveInt64(in.outages, out.Outages, limiter)
		o.ObserveInt64(in.fallbacks, out.Fallbacks, limiter)
	}
	if j := s.Journal; j != nil {
		o.ObserveInt64(in.unsent, j.Keys, limiter)
		o.ObserveInt64(in.unsentBytes, j.Bytes, limiter)
		o.ObserveInt64(in.dropped, j.Dropped, limiter)
	}
}

var bit = map[bool]int64{true: 1}
