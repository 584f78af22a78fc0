package policy_test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/policy"
)

func TestARequestIsChargedToEveryLimitThatItMatchesOrToNone(t *testing.T) {
	r := open(t, `{"name": "all", "rules": "9/day"},
		{"name": "writes", "match": {"method": ["POST", "PUT"], "tenant": "*"}, "key": "tenant", "rules": "1/day"}`)
	write := attrs{"tenant": "acme", "method": "put"}
	r.pass(write)
	r.deny(write, "writes")
	r.pass(attrs{"tenant": "acme", "method": "GET"})
	r.pass(attrs{"method": "POST"})
	assert.Equal(t, []string{"all 9/day calendar: 3", "writes 1/day calendar: 1"}, r.usage(write))
}

func TestMatch(t *testing.T) {
	for _, c := range []struct {
		attribute, values string
		match, miss       []string
	}{
		{"tenant", `""`, []string{""}, []string{"acme", " "}},
		{"tenant", `"*"`, []string{"acme", "*"}, []string{""}},
		{"tenant", `"**"`, []string{"a"}, []string{""}},
		{"tenant", `["", "b", "a"]`, []string{"", "a", "b"}, []string{"A", "ab"}},
		{"tenant", `"ab*b*ba"`, []string{"abbba", "ab-b-ba"}, []string{"abba", "aba", "xabbba", "abbbax"}},
		{"tier", `[1, true, 1.50]`, []string{"1", "true", "1.50"}, []string{"1.5"}},
		{"path", `"/v1/*"`, []string{"/v1/a/b", "//v1//a", "/x/../v1/a", "v1/a", "/v1/", "/v1/.", "/v1/a/.."}, []string{"/v1", "/v1/../a", "/v10/a", ""}},
		{"path", `"/a/../login/"`, []string{"/login", "/login/", "/./login//"}, []string{"/login/x"}},
		{"path", `"*.php"`, []string{"/a/b.php", "/b.php/"}, []string{"/b.php/x"}},
		{"host", `["API.example.com", "*.test"]`, []string{"api.example.com", "Api.Example.Com.:8443", "a.test:80"}, []string{"example.com", "test"}},
		{"ip", `["10.0.0.0/8", "2001:db8::1"]`, []string{"10.1.2.3", "10.1.2.3:80", "::ffff:10.0.0.1", "[2001:db8::1]:443"}, []string{"11.0.0.1", "2001:db8::2", "unix", ""}},
		{"header:authorization", `"bearer x*"`, []string{"Bearer xy", "BEARER   xy"}, []string{"Bearer Xy"}},
	} {
		r := open(t, fmt.Sprintf(`{"name": "l", "match": {%q: %s}, "rules": "1/day"}`, c.attribute, c.values))
		for want, values := range [][]string{c.miss, c.match} {
			for _, value := range values {
				assert.Len(t, r.usage(attrs{c.attribute: value}), want, "%s %s against %q", c.attribute, c.values, value)
			}
		}
	}
	open(t, `{"name": "l", "match": {"ip": "10.0.0.0/8"}, "rules": "1/day"}`).refuse(attrs{"ip": "10.0.0.1, 10.0.0.2"}, "give one address")
}

func TestTheAddressStandsInForAMissingKeyAndIsApartFromAnyValue(t *testing.T) {
	for _, name := range []string{"tenant", "host", "header:X-Key"} {
		r := open(t, `{"name": "l", "key": "`+name+`", "rules": "1/day"}`)
		for _, ip := range []string{"192.0.2.1", "2001:db8::/64", "unix"} {
			r.pass(attrs{"ip": ip})
			r.deny(attrs{"ip": ip, name: ""}, "l")
			r.pass(attrs{"ip": ip, name: ip})
			r.pass(attrs{name: "=" + ip})
		}
		r.deny(attrs{"ip": "[2001:db8::5]:80"}, "l")
		r.deny(attrs{"ip": "::ffff:192.0.2.1"}, "l")
		r.refuse(nil, `limit "l": there is no key; give the attribute `+name)
		r.refuse(attrs{"ip": "nowhere"}, `the ip is "nowhere"`)
	}
}

func TestAKeyOfSeveralAttributesKeepsThemApart(t *testing.T) {
	r := open(t, `{"name": "l", "key": ["a", "b"], "rules": "1/day"}`)
	for _, a := range []attrs{{"a": "x", "b": "yz"}, {"a": "xy", "b": "z"}, {"a": "x", "ip": "192.0.2.1"}, {"b": "x", "ip": "192.0.2.1"}} {
		r.pass(a)
		r.deny(a, "l")
	}
}

func TestACostThatWillNotDoIsAnErrorUnlessThereIsADefault(t *testing.T) {
	strict := open(t, `{"name": "fixed", "cost": 2, "rules": "99/day"}, {"name": "l", "cost": "n", "rules": "99/day"}`)
	lenient := open(t, `{"name": "l", "cost": "n", "default_cost": 3, "rules": "99/day"}`)
	bad := []string{"", "-1", "1.5", "many", "1e3", " 1", "9223372036854775808"}
	for _, cost := range bad {
		strict.refuse(attrs{"n": cost}, fmt.Sprintf(`limit "l": the cost n is %q; give a whole number`, cost))
		lenient.pass(attrs{"n": cost})
	}
	strict.pass(attrs{"n": "0"})
	strict.pass(attrs{"n": "7"})
	assert.Equal(t, []string{"fixed 99/day calendar: 4", "l 99/day calendar: 7"}, strict.usage(nil))
	assert.Equal(t, []string{fmt.Sprint("l 99/day calendar: ", 3*len(bad))}, lenient.usage(nil))
}

func TestAShadowLimitNeitherDeniesNorRefuses(t *testing.T) {
	r := open(t, `{"name": "trial", "key": "tenant", "cost": "n", "rules": "1/day", "shadow": true, "ban": "1h", "wait": "1h"}`)
	for _, a := range []attrs{{"tenant": "a", "n": "1"}, {"tenant": "a", "n": "1"}, {"tenant": "a"}, {"n": "1"}} {
		assert.Zero(t, r.pass(a).Limit)
	}
	assert.EqualValues(t, 1, r.Monitors()[0].Snapshot().Rules[0].Shadowed.Limited)
}

func TestPlansAndOverridesShareAKeysUsage(t *testing.T) {
	r := open(t, `{"name": "l", "key": "tenant", "rules": ["100/min", "2/month"],
		"plans": {"pro": "5/month", "free": [], "open": "unlimited/month", "suspended": "0/month", "slow": "1/min"},
		"overrides": [{"key": "acme", "rules": "8/month", "until": "2027-01-11"}, {"key": "twin", "rules": "8/month"}]},
		{"name": "other", "match": {"plan": "trial"}, "rules": "1/s"}`)
	as := func(tenant, plan string) attrs { return attrs{"tenant": tenant, "plan": plan} }
	assert.Equal(t, 2, r.drain(as("ann", "")))
	assert.Equal(t, 0, r.drain(as("ann", "free")))
	assert.Equal(t, 0, r.drain(as("ann", "trial")), "a plan that only another limit names")
	assert.Equal(t, 3, r.drain(as("ann", "pro")))
	assert.Equal(t, 95, r.drain(as("ann", "open")))
	assert.Equal(t, "l 5/month: 100", r.usage(as("ann", "pro"))[1])
	r.refuse(as("ann", "gold"), `no limit names the plan "gold"`)

	assert.Equal(t, 0, r.drain(as("acme", "suspended")), "a limit of 0 denies even beside an override")
	assert.Equal(t, []string{"l 1/min: 0", "l 8/month: 0"}, r.usage(as("acme", "slow")))
	assert.Equal(t, 8, r.drain(as("acme", "pro")))
	r.clock.Advance(12 * time.Hour)
	assert.Equal(t, "l 5/month: 8", r.usage(as("acme", "pro"))[1])
	assert.Equal(t, 8, r.drain(as("twin", "")))
}

func TestAShareIsOneCeilingThatIsSplitByWeight(t *testing.T) {
	r := open(t, `{"name": "up", "share": "tenant", "rules": ["1000000/month", "100/s"], "weights": {"pro": 3}, "hidden": true}`)
	callers := []attrs{{"tenant": "a", "plan": "pro"}, {"tenant": "b"}, {"ip": "192.0.2.1"}, {"ip": "192.0.2.2"}}
	passed := make([]float64, len(callers))
	for tick := range 12_000 {
		r.clock.Advance(5 * time.Millisecond)
		for i := range callers {
			if i = (i + tick) % len(callers); r.acquire(callers[i]).Allowed {
				passed[i]++
			}
		}
	}
	assert.InDelta(t, 3600, passed[0], 200)
	assert.InDelta(t, 1200, passed[1], 150)
	assert.InDelta(t, 1200, passed[2]+passed[3], 150, "those with no tenant have one share between them")
	assert.LessOrEqual(t, passed[0]+passed[1]+passed[2]+passed[3], 6100.0)

	r.drain(callers[0])
	denied := r.deny(callers[0], "up")
	assert.Positive(t, denied.RetryAfter)
	assert.Equal(t, weir.Decision{Reason: weir.ReasonLimited, RetryAfter: denied.RetryAfter, UnixNano: denied.UnixNano}, denied.Decision)
	counts := r.Monitors()[0].Snapshot().Rules
	assert.GreaterOrEqual(t, float64(counts[0].Allowed+counts[1].Allowed), passed[0]+passed[1]+passed[2]+passed[3], "one monitor sees every weight")
}

func TestATicketIsSettledByALimitsNameOrItsCosts(t *testing.T) {
	r := open(t, `{"name": "calls", "rules": ["50/day", "1/1m concurrent"]},
		{"name": "own", "cost": "tokens", "rules": "100/day"}, {"name": "ceiling", "cost": "tokens", "rules": "41/day", "hidden": true},
		{"name": "elsewhere", "match": {"x": "*"}, "rules": "1/s"}`)
	ticket := r.pass(attrs{"tokens": "40"})
	assert.Equal(t, "calls-concurrent", ticket.Rule, "the tightest that is not hidden")
	r.deny(attrs{"tokens": "1"}, "calls")
	require.NoError(t, ticket.Settle("tokens", 7))
	require.NoError(t, ticket.Settle("own", 99), "which is settled already")
	require.NoError(t, ticket.Settle("calls", 3))
	require.NoError(t, ticket.Settle("elsewhere", 3))
	assert.ErrorContains(t, ticket.Settle("tokns", 1), `nothing to settle as "tokns"`)
	assert.Error(t, ticket.Settle("", 1))
	require.NoError(t, ticket.Release())
	assert.Equal(t, []string{"calls 50/day calendar: 3", "calls 1/min concurrent: 0", "own 100/day calendar: 7"}, r.usage(nil))
	assert.Equal(t, []string{"ceiling 41/day calendar: 7"}, r.usage(nil, "ceiling"))
	assert.Equal(t, "own", r.pass(attrs{"tokens": "34"}).Decisions()[2].Rule)
}

func TestABanIsForTheLimitThatWasExceeded(t *testing.T) {
	r := open(t, `{"name": "login", "match": {"path": "/login"}, "key": "ip", "rules": "1/s", "ban": "1h"}, {"name": "all", "key": "ip", "rules": "2/s"}`)
	login, other := attrs{"ip": "192.0.2.1", "path": "/login"}, attrs{"ip": "192.0.2.1", "path": "/"}
	r.pass(login)
	assert.Equal(t, time.Hour, r.deny(login, "login").RetryAfter)
	r.pass(other)
	r.deny(other, "all")
	r.clock.Advance(time.Minute)
	r.pass(other)
	assert.Equal(t, weir.ReasonBlocked, r.deny(login, "login").Reason)
	require.NoError(t, r.Block(t.Context(), login, 0))
	r.pass(login)
}

func TestEachLimitKeepsToItsOwnWait(t *testing.T) {
	for name, c := range map[string]struct {
		short    string
		took     time.Duration
		deniedBy string
	}{
		"a limit that does not wait denies at once": {`"rules": "1/s"`, 0, "patient"},
		"one that waits too little denies at once":  {`"rules": "1/2s", "wait": "1s"`, 0, "patient"},
		"one that waits enough holds the request":   {`"rules": "1/2s", "wait": "3s"`, 10 * time.Second, ""},
		"a place is given up on in its own time":    {`"rules": "1/1h concurrent", "wait": "3s"`, 10 * time.Second, "short"},
		"a leaky bucket that does not wait passes":  {`"rules": "1/1h leaky burst 2"`, 10 * time.Second, ""},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limits := `{"name": "patient", "key": "ip", "rules": "1/10s", "wait": "1m", "ban": "1h"}, {"name": "short", "key": "ip", ` + c.short + `}`
				p, err := policy.Open(decode(t, withLimits(limits)), policy.Options{})
				require.NoError(t, err)
				defer p.Close()
				client := attrs{"ip": "192.0.2.1"}
				first, err := p.Acquire(context.Background(), client)
				require.NoError(t, err)
				defer first.Release() //nolint:errcheck // it cannot fail in memory
				began := time.Now()
				second, err := p.Acquire(context.Background(), client)
				require.NoError(t, err)
				assert.Equal(t, c.took, time.Since(began))
				assert.Equal(t, c.deniedBy, second.DeniedBy)
				usage, err := p.Usage(context.Background(), client, "patient")
				require.NoError(t, err)
				assert.False(t, usage[0].Blocked, "the patient limit would only have waited")
				assert.Equal(t, c.deniedBy != "", p.Monitors()[1].Snapshot().Rules[0].Denied.Total() == 1, "the denial is counted")
			})
		})
	}
}

func TestResetAndBlockLeaveSharedBudgetsAlone(t *testing.T) {
	r := open(t, `{"name": "own", "key": "tenant", "rules": "9/day"}, {"name": "v1", "match": {"path": "/v1/*"}, "key": "tenant", "rules": "9/day"},
		{"name": "route", "key": "path", "rules": "9/day"}, {"name": "all", "rules": "9/day"}, {"name": "addresses", "key": "ip", "rules": "9/day"},
		{"name": "fair", "share": "x", "rules": "900/s", "hidden": true}`)
	ann, bob := attrs{"tenant": "ann", "path": "/v1/a", "ip": "192.0.2.1"}, attrs{"tenant": "bob", "path": "/v1/a", "ip": "192.0.2.2"}
	used := func() string {
		return strings.NewReplacer(" 9/day calendar", "").Replace(strings.Join(r.usage(ann), ", "))
	}
	r.pass(ann)
	require.NoError(t, r.Reset(t.Context(), attrs{"tenant": "ann"}))
	assert.Equal(t, "own: 0, v1: 1, route: 1, all: 1, addresses: 1", used())
	require.NoError(t, r.Reset(t.Context(), attrs{"tenant": "ann"}, "v1", "all"))
	assert.Equal(t, "own: 0, v1: 0, route: 1, all: 0, addresses: 1", used())
	require.NoError(t, r.Block(t.Context(), ann, time.Hour))
	assert.Equal(t, weir.ReasonBlocked, r.deny(ann, "own").Reason)
	r.pass(bob)
	require.NoError(t, r.Reset(t.Context(), ann))
	r.pass(ann)

	assert.ErrorContains(t, r.Block(t.Context(), attrs{"path": "/v1/a", "x": "y"}, time.Hour), "match no limit in which a client has its own budget")
	assert.ErrorContains(t, r.Reset(t.Context(), ann, "own", "missing"), `there is no limit "missing"`)
	assert.ErrorIs(t, r.Reset(t.Context(), nil, "own"), policy.ErrAttributes)
	assert.Equal(t, "own: 1, v1: 1, route: 3, all: 2, addresses: 1", used())
}

func TestUsageAsJSON(t *testing.T) {
	r := open(t, `{"name": "l", "cost": "n", "rules": ["10/10s", "unlimited/day"]}`)
	require.NoError(t, r.pass(attrs{"n": "1"}).Settle("n", 15))
	usage, err := r.Usage(t.Context(), nil)
	require.NoError(t, err)
	text, err := json.Marshal(usage)
	require.NoError(t, err)
	assert.JSONEq(t, `[{"name": "l", "rule": "10/10s", "limit": 10, "used": 15, "remaining": 0, "reset_after": 15},
		{"name": "l", "rule": "unlimited/day calendar", "limit": null, "used": 15, "remaining": null, "reset_after": 43200}]`, string(text))
}

func TestARequestHasAtMost64Claims(t *testing.T) {
	limits := func(n int, match string) string {
		var list []string
		for i := range n {
			list = append(list, fmt.Sprintf(`{"name": "l%d", %s "rules": ["9/day", "9/1m concurrent"], "max_keys": 1}`, i, match))
		}
		return strings.Join(list, ",")
	}
	r := open(t, limits(32, ""))
	ticket := r.pass(nil)
	require.NoError(t, ticket.Settle("l31", 5))
	assert.Equal(t, "l31 9/day calendar: 5", r.usage(nil, "l31")[0])
	assert.ErrorContains(t, decode(t, withLimits(limits(33, ""))).Validate(), "a request matches at most 64 limits")
	_, err := open(t, limits(33, `"match": {"x": ""},`)).Acquire(t.Context(), nil)
	assert.ErrorIs(t, err, weir.ErrInvalidClaims)
}

func TestAppendClaimsTakesAKeyAsItIs(t *testing.T) {
	r := open(t, `{"name": "l", "key": "k", "rules": ["5/day", "1/1m concurrent"], "plans": {"pro": "50/day"}}`)
	claims, err := r.AppendClaims(make([]weir.Claim, 1), "l", "192.0.2.1", "pro", 30)
	require.NoError(t, err)
	d, err := weir.TakeAll(t.Context(), claims[1:]...)
	require.NoError(t, err)
	assert.True(t, d.Allowed)
	assert.Equal(t, []string{"l 5/day calendar: 30", "l 1/min concurrent: 1"}, r.usage(attrs{"ip": "192.0.2.1"}))
	_, err = r.AppendClaims(nil, "m", "", "", 1)
	assert.ErrorContains(t, err, `there is no limit "m"; give one of ["l"]`)
}
