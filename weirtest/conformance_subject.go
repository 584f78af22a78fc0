package weirtest

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir"
)

const (
	tick   = time.Microsecond // the clock's finest step
	minute = time.Minute
)

// A subject is a backend under test. Its methods act on one key, and end the
// subtest at the first wrong answer.
type subject struct {
	reserver reserver // set only by TestReservations
	t        *testing.T
	backend  weir.Backend
	clock    *Clock
	rules    []weir.Rule // in force
	key      string
}

// An outcome is the part of a Decision that a check spells out. The rest
// follows from the rules and the clock.
type outcome struct {
	reason       weir.Reason
	rule         uint8
	remaining    int64
	retry, reset time.Duration
}

func passes(remaining int64, reset time.Duration) outcome {
	return outcome{remaining: remaining, reset: reset}
}

func limited(remaining int64, retry, reset time.Duration) outcome {
	return outcome{reason: weir.ReasonLimited, remaining: remaining, retry: retry, reset: reset}
}

func blocked(remaining int64, retry, reset time.Duration) outcome {
	return outcome{reason: weir.ReasonBlocked, remaining: remaining, retry: retry, reset: reset}
}

func impossible(remaining int64, reset time.Duration) outcome {
	return outcome{reason: weir.ReasonImpossible, remaining: remaining, retry: weir.Never, reset: reset}
}

// by returns o with the given rule index in place of the default, 0.
func (o outcome) by(rule uint8) outcome {
	o.rule = rule
	return o
}

// on returns the subject for another key.
func (s *subject) on(key string) *subject {
	other := *s
	other.key = key
	return &other
}

// at sets the clock to d after its start, which begins every window.
func (s *subject) at(d time.Duration) { s.clock.Set(defaultStart.Add(d)) }

func (s *subject) fail(format string, args ...any) {
	s.t.Helper()
	s.t.Fatalf("rules %v, key %.40q, at %v: %s", s.rules, s.key, s.clock.Now().Sub(defaultStart), fmt.Sprintf(format, args...))
}

func (s *subject) must(call string, err error) {
	s.t.Helper()
	if err != nil {
		s.fail("%s: %v", call, err)
	}
}

func (s *subject) expect(call string, n int64, got weir.Decision, o outcome) {
	s.t.Helper()
	want := weir.Decision{
		Allowed:    o.reason == weir.ReasonNone,
		Reason:     o.reason,
		RuleIndex:  o.rule,
		Concurrent: s.rules[o.rule].Algorithm == weir.AlgorithmConcurrency,
		Rule:       s.rules[o.rule].Name,
		Limit:      s.rules[o.rule].Capacity(),
		Remaining:  o.remaining,
		RetryAfter: o.retry,
		ResetAfter: o.reset,
		UnixNano:   s.clock.Now().UnixNano(),
	}
	if call == "TakeContext" && want.Allowed && n > 0 && isBucket(s.rules[o.rule]) {
		want.Level = want.Limit - want.Remaining
	}
	if got != want {
		s.fail("%s of %d:\n got %+v\nwant %+v", call, n, got, want)
	}
}

// try takes n units and returns the Decision, allowed or not. If the backend is a
// Peeker, it checks that a peek predicts that Decision.
func (s *subject) try(n int64) weir.Decision {
	s.t.Helper()
	_, peeks := s.backend.(weir.Peeker)
	var seen weir.Decision
	if peeks {
		seen = s.peek(n)
	}
	d, err := s.backend.TakeContext(s.t.Context(), s.key, n)
	s.must("TakeContext", err)
	if d.Allowed && n > 0 {
		seen.Remaining, seen.ResetAfter, seen.Level = seen.Remaining-n, d.ResetAfter, d.Level
	}
	if peeks && seen != d {
		s.fail("TakeContext of %d disagrees with PeekContext just before:\n     got %+v\nforetold %+v", n, d, seen)
	}
	return d
}

func (s *subject) peek(n int64) weir.Decision {
	s.t.Helper()
	peeker, ok := s.backend.(weir.Peeker)
	if !ok {
		s.t.Skipf("%T is not a weir.Peeker", s.backend)
	}
	d, err := peeker.PeekContext(s.t.Context(), s.key, n)
	s.must("PeekContext", err)
	return d
}

func (s *subject) take(n int64, want outcome) weir.Decision {
	s.t.Helper()
	d := s.try(n)
	s.expect("TakeContext", n, d, want)
	return d
}

// takeFaster is take for a call that moves the key to a faster rate. A peek does not
// predict its waits, since a peek moves nothing.
func (s *subject) takeFaster(n int64, want outcome) {
	s.t.Helper()
	d, err := s.backend.TakeContext(s.t.Context(), s.key, n)
	s.must("TakeContext", err)
	s.expect("TakeContext", n, d, want)
}

func (s *subject) settle(taken weir.Decision, delta int64) {
	s.t.Helper()
	s.must("SettleContext", s.backend.SettleContext(s.t.Context(), s.key, taken, delta))
}

func (s *subject) block(d time.Duration) {
	s.t.Helper()
	s.must("BlockContext", s.backend.BlockContext(s.t.Context(), s.key, d))
}

func (s *subject) reset() {
	s.t.Helper()
	s.must("ResetContext", s.backend.ResetContext(s.t.Context(), s.key))
}

func (s *subject) trySetRules(rules ...weir.Rule) error {
	s.t.Helper()
	setter, ok := s.backend.(interface{ SetRules(...weir.Rule) error })
	if !ok {
		s.t.Skipf("%T has no SetRules method", s.backend)
	}
	return setter.SetRules(slices.Clone(rules)...)
}

func (s *subject) setRules(rules ...weir.Rule) {
	s.t.Helper()
	s.must("SetRules", s.trySetRules(rules...))
	s.rules = rules
	s.expectRules()
}

func (s *subject) expectRules() {
	s.t.Helper()
	if got := s.backend.Rules(); !slices.Equal(got, s.rules) {
		s.fail("Rules returned %v", got)
	}
}
