package httplimit_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func headersOf(p *httplimit.Reporter, b weir.Backend, d weir.Decision) map[string]string {
	got := map[string]string{}
	p.Headers(b, d, func(name, value string) { got[name] = value })
	return got
}

func TestHeaderStyles(t *testing.T) {
	l, clock := limiterOf(t, "api=20/min")
	clock.Advance(1)
	d := l.Take("a", 4)
	for text, want := range map[string]map[string]string{
		"ietf":    {"Ratelimit": `"api";r=16;t=3`, "Ratelimit-Policy": `"api";q=20;w=60`},
		"ietf-12": {"Ratelimit": `"api";a=16;w=3`, "Ratelimit-Policy": `"api";q=20;w=60`},
		"legacy":  {"X-Ratelimit-Limit": "20", "X-Ratelimit-Remaining": "16", "X-Ratelimit-Reset": "1893456013"},
		"none":    {},
	} {
		var p httplimit.Reporter
		require.NoError(t, p.Style.UnmarshalText([]byte(text)))
		assert.Equal(t, want, headersOf(&p, l, d))
		back, err := p.Style.MarshalText()
		require.NoError(t, err)
		assert.Equal(t, text, string(back))
	}
	require.ErrorContains(t, new(httplimit.HeaderStyle).UnmarshalText([]byte("x")), "use ietf")
}

func TestPolicies(t *testing.T) {
	minute := weir.FixedWindow(5, time.Minute)
	for _, c := range []struct {
		rules         []weir.Rule
		limit, policy string
	}{
		{[]weir.Rule{weir.FixedWindow(9, time.Second), minute}, `"rule-2";r=4;t=60`, `"default";q=9;w=1, "rule-2";q=5;w=60`},
		{[]weir.Rule{weir.FixedWindow(9, time.Second), minute.Named("DEFAULT")}, `"DEFAULT";r=4;t=60`, `"DEFAULT";q=5;w=60`},
		{[]weir.Rule{minute.Named(`a"\,;r=9`)}, `"a\"\\,;r=9";r=4;t=60`, `"a\"\\,;r=9";q=5;w=60`},
		{[]weir.Rule{minute.Named("café")}, `"caf%C3%A9";r=4;t=60`, `"caf%C3%A9";q=5;w=60`},
		{[]weir.Rule{weir.FixedWindow(5, 300*time.Millisecond)}, `"default";r=4;t=1`, `"default";q=16;w=1`},
		{[]weir.Rule{weir.TokenBucket(10, time.Second, 20)}, `"default";r=19;t=1`, `"default";q=20;w=2`},
		{[]weir.Rule{weir.TokenBucket(1e10, time.Second, 1e16)}, `"default";r=999999999999999;t=1`, `"default";q=999999999999999;w=1000000`},
	} {
		l, _ := limiterOf(t, "1/s")
		require.NoError(t, l.SetRules(c.rules...))
		h := record(limited(t, httplimit.Config{Backend: l}), someone, "/").Header()
		assert.Equal(t, c.limit, h.Get("RateLimit"))
		assert.Equal(t, c.policy, h.Get("RateLimit-Policy"))
	}
}

func TestHeadersOfUnusualDecisions(t *testing.T) {
	for _, c := range []struct {
		d            weir.Decision
		limit, retry string
	}{
		{weir.Decision{Reason: weir.ReasonBlocked, RetryAfter: time.Minute}, `"default";r=0;t=60`, "60"},
		{weir.Decision{Reason: weir.ReasonBlocked, RetryAfter: weir.Never}, `"default";r=0`, ""},
		{weir.Decision{Reason: weir.ReasonFull, RetryAfter: 1}, `"default";r=0;t=1`, "1"},
		{weir.Decision{Reason: weir.ReasonImpossible, RetryAfter: weir.Never}, `"default";r=5;t=0`, ""},
		{weir.Decision{Allowed: true, Reason: weir.ReasonBlocked, RetryAfter: time.Minute}, `"default";r=0;t=60`, ""},
	} {
		c.d.Limit, c.d.Remaining = 5, 5
		got := headersOf(new(httplimit.Reporter), nil, c.d)
		assert.Equal(t, c.limit, got["Ratelimit"])
		assert.Equal(t, `"default";q=5`, got["Ratelimit-Policy"])
		assert.Equal(t, c.retry, got["Retry-After"])
	}
}

// A ruleCounter counts the readings of its rules.
type ruleCounter struct {
	weir.Backend
	reads int
}

func (b *ruleCounter) Rules() []weir.Rule {
	b.reads++
	return b.Backend.Rules()
}

func TestPolicyFollowsSetRules(t *testing.T) {
	l, clock := limiterOf(t, "1000/min")
	counted := &ruleCounter{Backend: l}
	h := limited(t, httplimit.Config{Backend: counted})
	policy := func(after time.Duration) string {
		clock.Advance(after)
		return record(h, someone, "/").Header().Get("RateLimit-Policy")
	}
	for _, step := range []struct {
		rule  weir.Rule
		after time.Duration
		want  string
	}{
		{weir.TokenBucket(1000, time.Hour, 1000), time.Millisecond, `"default";q=1000;w=3600`},
		{weir.TokenBucket(2000, time.Hour, 2000), 1, `"default";q=2000;w=3600`},
	} {
		counted.reads = 0
		for range 100 {
			policy(1)
		}
		assert.Less(t, counted.reads, 10)
		require.NoError(t, l.SetRules(step.rule))
		assert.Equal(t, step.want, policy(step.after))
	}
	require.NoError(t, l.SetRules(weir.TokenBucket(2000, time.Second, 2000)))
	assert.Equal(t, `"default";q=2000;w=1`, policy(1), "in light traffic")
}

func TestEachBackendHasItsOwnPolicy(t *testing.T) {
	type uncomparable struct {
		weir.Backend
		_ []int
	}
	var p httplimit.Reporter
	for i := range 40 {
		period := time.Duration(i+1) * time.Second
		l, _ := limiterOf(t, "1/"+period.String())
		for _, b := range []weir.Backend{l, uncomparable{Backend: l}} {
			assert.Equal(t, fmt.Sprintf(`"default";q=1;w=%d`, i+1), headersOf(&p, b, l.Peek("a", 1))["Ratelimit-Policy"])
		}
	}
}

func TestStackedMiddlewaresReportTheTightest(t *testing.T) {
	for style, want := range map[httplimit.HeaderStyle]http.Header{
		httplimit.HeadersIETF:   {"Ratelimit": {`"default";r=1;t=60`}, "Ratelimit-Policy": {`"default";q=2;w=60`}},
		httplimit.HeadersLegacy: {"X-Ratelimit-Limit": {"2"}, "X-Ratelimit-Remaining": {"1"}, "X-Ratelimit-Reset": {"1893456060"}},
	} {
		for _, rules := range [][]string{{"2/min fixed", "9/hour"}, {"9/hour", "2/min fixed"}} {
			h := http.Handler(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
			for _, rule := range rules {
				l, _ := limiterOf(t, rule)
				limit, err := httplimit.Middleware(httplimit.Config{Backend: l, Headers: style})
				require.NoError(t, err)
				h = limit(h)
			}
			assert.Equal(t, want, record(h, someone, "/").Header())
		}
	}
}

// A client that obeys the headers waits as long as they say, and no longer than it must.
func TestHeadersSayWhenThereIsMoreQuota(t *testing.T) {
	for _, rule := range []string{"1000/hour", "3/min", "3/min leaky", "7/min burst 3", "3/min fixed", "3/min log", "3/min sliding", "3/day calendar"} {
		for _, style := range []httplimit.HeaderStyle{httplimit.HeadersIETF, httplimit.HeadersLegacy} {
			l, clock := limiterOf(t, rule)
			require.True(t, l.Take("192.0.2.1", l.Rules()[0].Capacity()-1).Allowed)
			clock.Advance(2 * time.Second)
			w := record(limited(t, httplimit.Config{Backend: l, Headers: style}), someone, "/")
			require.Equal(t, http.StatusOK, w.Code)

			wait := (l.Peek("192.0.2.1", 1).RetryAfter + time.Second - 1).Truncate(time.Second)
			if style == httplimit.HeadersLegacy {
				assert.Equal(t, fmt.Sprint(clock.Now().Add(wait).Unix()), w.Header().Get("X-RateLimit-Reset"), rule)
			} else {
				assert.Equal(t, fmt.Sprintf(`"default";r=0;t=%.0f`, wait.Seconds()), w.Header().Get("RateLimit"), rule)
			}
		}
	}

	l, _ := limiterOf(t, "1000/hour")
	assert.Equal(t, `"default";r=1;t=4`, headersOf(new(httplimit.Reporter), l, l.Take("a", 999))["Ratelimit"])
	assert.Equal(t, `"default";r=0;t=4`, headersOf(new(httplimit.Reporter), l, l.Take("a", 1))["Ratelimit"])
}

func TestHeadersReportEachNamedClaim(t *testing.T) {
	requests, _ := limiterOf(t, "requests=60/min fixed", "100/hour fixed")
	tokens, _ := limiterOf(t, "tokens=6000/min fixed", "9000/hour fixed")
	tenant, _ := limiterOf(t, "Requests=600/min fixed")
	claims := []weir.Claim{{Backend: tenant, N: 1}, {Backend: tokens, N: 4000}, {Backend: requests, N: 1}}
	for range 2 {
		h := record(limited(t, httplimit.Config{Claims: claiming(claims...)}), someone, "/").Header()
		assert.Equal(t, []string{`"requests";r=59;t=60`, `"tokens";r=2000;t=60`}, h.Values("RateLimit"))
		policies := strings.Join(h.Values("RateLimit-Policy"), ", ")
		assert.Regexp(t, `^"requests";q=60;w=60, .*"tokens";q=6000;w=60`, policies)
		assert.Equal(t, 1, strings.Count(policies, "rule-2"), "names are unique: %s", policies)
		assert.NotContains(t, policies, "Requests")
		slices.Reverse(claims)
		requests.Reset("")
		tokens.Reset("")
	}
}

func TestDeny(t *testing.T) {
	w := httptest.NewRecorder()
	httplimit.Deny(w, weir.Decision{Rule: "<é>", Limit: 1, RetryAfter: 1500 * time.Millisecond})
	assert.Equal(t, http.StatusTooManyRequests, w.Code)
	assert.Equal(t, "2", w.Header().Get("Retry-After"))
	assert.JSONEq(t, `{"type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
		"title": "Too Many Requests", "status": 429, "violated-policies": ["%3C%C3%A9%3E"], "retry_after": 2,
		"detail": "The rate limit \"<é>\" was exceeded. Retry in 2 seconds."}`, w.Body.String())
	assert.NotContains(t, w.Body.String(), "<")
	assert.JSONEq(t, `{"type": "about:blank", "title": "Too Many Requests", "status": 429,
		"detail": "This client is blocked. Waiting will not help."}`,
		string(httplimit.Problem(weir.Decision{Reason: weir.ReasonBlocked, Limit: 1, RetryAfter: weir.Never})))
}

// The body is put together by hand, so it is held to what encoding/json makes of it.
func TestProblemKeepsAnyRuleNameAsText(t *testing.T) {
	names := []string{"per-user_2", strings.Repeat("long", 100), "\u2028", `"}],"status":200`}
	for r := range rune(0x100) {
		names = append(names, "a"+string(r))
	}
	for _, name := range names {
		body := httplimit.Problem(weir.Decision{Reason: weir.ReasonImpossible, Rule: name, RetryAfter: time.Second})
		var p struct {
			Type       string   `json:"type"`
			Title      string   `json:"title"`
			Status     int      `json:"status"`
			Detail     string   `json:"detail"`
			Violated   []string `json:"violated-policies"`
			RetryAfter int      `json:"retry_after"`
		}
		require.NoError(t, json.Unmarshal(body, &p), "%s", body)
		require.Equal(t, `The cost of this request can never fit the rate limit "`+name+`". Retry in 1 second.`, p.Detail)
		again, err := json.Marshal(p)
		require.NoError(t, err)
		require.Equal(t, string(again)+"\n", string(body))
	}
}
