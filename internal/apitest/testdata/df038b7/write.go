// This program wrote the snapshots beside it, and usage.json, which holds the usage that
// release df038b7 reported after restoring each. They must never change. It gives the right
// files only when it is built in a checkout of that release, and writes to the current
// directory.
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

// A fixture describes one snapshot. Rules are text, with ", " between them.
type fixture struct {
	Name     string
	Rules    string
	Plan     string `json:",omitempty"`
	Readings []reading

	overdraws bool // some keys go into debt
}

// A reading is what a limiter that was restored at some time reported.
type reading struct {
	At      time.Time
	Used    map[string]string // by key: the units in use under each rule, by the plan if there is one
	Blocked map[string]string // by key: how long its block lasts
}

var keys = []string{"light", "spent", "earlier", "in debt", "in debt earlier", "blocked", "only blocked", "unused"}

func main() {
	const (
		stacked = "api=100/hour, 100/2h leaky burst 120, 100/hour fixed, 100/hour sliding, 100/hour log, 400/month Europe/Paris"
		larger  = "api=5000/hour, 5000/2h leaky burst 6000, 5000/hour fixed, 5000/hour sliding, 5000/hour log, 20000/month Europe/Paris"
	)
	fixtures := []*fixture{
		{Name: "token", Rules: "100/hour", overdraws: true},
		{Name: "leaky", Rules: "100/hour leaky burst 120", overdraws: true},
		{Name: "fixed", Rules: "100/hour fixed", overdraws: true},
		{Name: "sliding", Rules: "100/hour sliding", overdraws: true},
		{Name: "log", Rules: "100/hour log", overdraws: true},
		{Name: "calendar", Rules: "100/day calendar Asia/Tokyo", overdraws: true},
		{Name: "concurrent", Rules: "100/hour concurrent"},
		{Name: "bare-day", Rules: "1000/day", overdraws: true},
		{Name: "bare-day-stacked", Rules: "600/min, 1000/day"},
		{Name: "bare-day-plan", Rules: "1000/day", Plan: "50000/day", overdraws: true},
		{Name: "stacked", Rules: stacked, overdraws: true},
		{Name: "plan", Rules: stacked, Plan: larger},
		{Name: "plan-in-debt", Rules: stacked, Plan: larger, overdraws: true},
	}
	for _, f := range fixtures {
		f.write()
	}
	text, err := json.MarshalIndent(fixtures, "", "\t")
	check(err)
	check(os.WriteFile("usage.json", append(text, '\n'), 0o644))
}

func (f *fixture) write() {
	clock := weirtest.NewClock(time.Date(2030, time.May, 5, 11, 50, 0, 0, time.UTC))
	config := weir.Config{Rules: parse(f.Rules), Clock: clock, SweepInterval: -1}
	l, err := weir.New(config)
	check(err)
	caller := f.caller(l)
	limit := caller.Rules()[0].Capacity()
	spend := func(key string, n, more int64) {
		taken := caller.Take(key, n)
		if !taken.Allowed {
			log.Fatalf("%s: %q was denied", f.Name, key)
		}
		if f.overdraws {
			caller.Settle(key, taken, more)
		}
	}
	spend("earlier", limit*8/10, 0)
	spend("in debt earlier", limit, limit*7/10)
	clock.Advance(20 * time.Minute) // into the next hour
	spend("light", 3, 0)
	spend("spent", limit, 0)
	caller.Take("spent", 1)
	spend("earlier", limit/10, 0)
	spend("in debt", limit, limit/2)
	spend("blocked", limit/2, 0)
	check(l.Block("blocked", 2*time.Hour))
	check(l.Block("only blocked", 72*time.Hour))
	clock.Advance(7 * time.Second)

	var data bytes.Buffer
	check(l.Save(&data))
	check(os.WriteFile(f.Name+".snapshot", data.Bytes(), 0o644))
	for _, downtime := range []time.Duration{0, 25 * time.Minute} {
		clock.Advance(downtime)
		l, err = weir.Restore(config, bytes.NewReader(data.Bytes()))
		check(err)
		f.Readings = append(f.Readings, read(f.caller(l), clock.Now()))
	}
}

func (f *fixture) caller(l *weir.Limiter) *weir.Limiter {
	if f.Plan == "" {
		return l
	}
	plan, err := l.WithRules(parse(f.Plan)...)
	check(err)
	return plan
}

func read(l *weir.Limiter, now time.Time) reading {
	r := reading{At: now, Used: map[string]string{}, Blocked: map[string]string{}}
	for _, key := range keys {
		var used []int64
		for _, d := range l.Usage(key) {
			used = append(used, d.Limit-d.Remaining+d.Debt)
		}
		r.Used[key] = fmt.Sprint(used)
		if d := l.Peek(key, 0); d.Reason == weir.ReasonBlocked {
			r.Blocked[key] = d.RetryAfter.String()
		}
	}
	return r
}

func parse(texts string) (rules []weir.Rule) {
	for text := range strings.SplitSeq(texts, ", ") {
		rule, err := weir.ParseRule(text)
		check(err)
		rules = append(rules, rule)
	}
	return rules
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
