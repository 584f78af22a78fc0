package policy_test

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/policy"
	"github.com/weir/weir/weirtest"
)

type attrs = policy.Attributes

// A rig is a policy on a fake clock.
type rig struct {
	*policy.Policy
	t     *testing.T
	clock *weirtest.Clock
}

var start = time.Date(2027, 1, 10, 12, 0, 0, 0, time.UTC)

func quote(s string) string {
	text, _ := json.Marshal(s)
	return string(text)
}

func decode(t testing.TB, document string) (c policy.Config) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(document), &c))
	return c
}

func withLimits(limits string) string { return `{"limits": [` + limits + `]}` }

// open returns a rig with these limits, which are JSON objects between commas.
func open(t *testing.T, limits string) *rig { return openDocument(t, withLimits(limits)) }

func openDocument(t *testing.T, document string) *rig {
	t.Helper()
	r := &rig{t: t, clock: weirtest.NewClock(start)}
	var err error
	r.Policy, err = policy.Open(decode(t, document), policy.Options{Clock: r.clock})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, r.Close()) })
	return r
}

func (r *rig) reload(limits string) {
	r.t.Helper()
	require.NoError(r.t, r.Reload(decode(r.t, withLimits(limits))))
}

func (r *rig) acquire(a attrs) *policy.Ticket {
	r.t.Helper()
	ticket, err := r.Acquire(r.t.Context(), a)
	require.NoError(r.t, err)
	return ticket
}

func (r *rig) pass(a attrs) *policy.Ticket {
	r.t.Helper()
	ticket := r.acquire(a)
	require.True(r.t, ticket.Allowed, "%v was denied by %q", a, ticket.DeniedBy)
	return ticket
}

func (r *rig) deny(a attrs, by string) *policy.Ticket {
	r.t.Helper()
	ticket := r.acquire(a)
	require.False(r.t, ticket.Allowed, "%v passed", a)
	require.Equal(r.t, by, ticket.DeniedBy)
	return ticket
}

// refuse checks that a request is an error, and charges nothing that could be settled.
func (r *rig) refuse(a attrs, want string) {
	r.t.Helper()
	ticket, err := r.Acquire(r.t.Context(), a)
	require.ErrorIs(r.t, err, policy.ErrAttributes)
	require.ErrorContains(r.t, err, want)
	require.False(r.t, ticket.Allowed)
	require.NoError(r.t, ticket.Settle("any", 1))
	require.NoError(r.t, ticket.Release())
}

// drain makes a request until it is denied, and returns how often it passed.
func (r *rig) drain(a attrs) (passed int) {
	r.t.Helper()
	for ; r.acquire(a).Allowed; passed++ {
		require.Less(r.t, passed, 100_000)
	}
	return passed
}

// usage returns "limit rule: used" for each rule.
func (r *rig) usage(a attrs, limits ...string) (lines []string) {
	r.t.Helper()
	usage, err := r.Usage(r.t.Context(), a, limits...)
	require.NoError(r.t, err)
	for _, u := range usage {
		lines = append(lines, fmt.Sprintf("%s %v: %d", u.Name, u.Rule.Named(""), u.Used))
	}
	return lines
}
