package main

import (
	"fmt"
	"math"
	"slices"
)

// Names in the comparison on a Redis server.
const (
	perDecision       = "ns/decision"
	serverPerDecision = "server-ns/decision"
	leases            = "weir-leases"
	pooled            = "redis_rate" // on go-redis's pool of connections, without pipelining
)

func (c contest) isRemote() bool { return c.unit == perDecision || c.unit == serverPerDecision }

// remote returns a table for each workload on a server, with a row for each limiter.
func (r *results) remote() (text string) {
	for _, c := range r.contests {
		if c.unit != perDecision {
			continue
		}
		server := r.find(c.workload, serverPerDecision, c.cores)
		text += fmt.Sprintf("### %s, %s shared with the server\n\n", c.workload, coresText(c.cores)) +
			row("Limiter", "Decisions a second", "Server CPU per decision, µs", "Against "+pooled, "Against the best peer") + "|---|--:|--:|--:|--:|\n"
		for _, name := range slices.Sorted(slices.Values(r.limiters)) {
			if samples := c.samples[name]; samples != nil {
				_, lead := c.lead(name)
				text += row(name, number(1e9/median(samples)), fmt.Sprintf("%.3g", median(server.samples[name])/1e3),
					multiple(ratio(c.samples[pooled], samples)), multiple(lead))
			}
		}
		text += "\n"
	}
	return text
}

func multiple(x float64) string { return target{unit: "x"}.format("%.2f", x) }

// remoteTargets returns none unless a workload on a server was run.
func (r *results) remoteTargets() []target {
	if !slices.ContainsFunc(r.contests, contest.isRemote) {
		return nil
	}
	lead := func(limiter string) float64 {
		_, ratio := r.find("redis-1k", perDecision, anyCores).lead(limiter)
		return ratio
	}
	direct := lead(weir)
	_, leased := r.find("redis-busy", perDecision, anyCores).lead(leases)
	return []target{
		{"Redis against redis_rate at its best", direct, atLeast, 2, math.NaN(), "x"},
		{"Redis behind a guard against redis_rate at its best", lead("weir-guard"), atLeast, 1.8, math.NaN(), "x"},
		{"Redis windows against redis_rate at its best", min(lead("weir-fixed"), lead("weir-sliding")), atLeast, 1.7, math.NaN(), "x"},
		{"Redis throughput of 1,000 plans against one rule's", lead("weir-plans") / direct, atLeast, 0.8, math.NaN(), "x"},
		{"Redis time of three claims against one", direct / lead("weir-3-claims"), atMost, 1.6, math.NaN(), "x"},
		{"leases on busy keys against redis_rate at its best", leased, atLeast, 100, math.NaN(), "x"},
	}
}
