package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/policy"
)

const (
	examplePolicy = "example/policy.yaml"
	exampleEnvoy  = "example/envoy"
	acme          = `{"tenant": "acme", "tokens": "900"}`
)

func TestTakeSettleAndUsage(t *testing.T) {
	r := newRig(t, "--policy", examplePolicy)
	taken := r.take(acme)
	require.Equal(t, http.StatusOK, taken.status)
	assert.JSONEq(t, `{"allowed": true, "renew_after": 30, "ticket": "`+taken.Ticket+`"}`, taken.text)
	assert.Equal(t, []string{`"requests";r=59;t=1`, `"tokens-min";r=99100;t=1`, `"requests-concurrent";r=4`}, taken.header.Values("RateLimit"))

	renewed := r.post("/v1/renew", `{"ticket": "`+taken.Ticket+`"}`)
	assert.JSONEq(t, `{"settled": true}`, r.settle(renewed.Ticket, `{"tokens": 130}`).text)
	assert.JSONEq(t, `{"settled": false}`, r.settle(taken.Ticket, `{"tokens": "7"}`).text)
	assert.Equal(t, http.StatusConflict, r.post("/v1/renew", `{"ticket": "`+taken.Ticket+`"}`).status)
	assert.JSONEq(t, `{"limits": [
		{"name": "requests", "rule": "60/min", "limit": 60, "used": 1, "remaining": 59, "reset_after": 1},
		{"name": "requests", "rule": "5/min concurrent", "limit": 5, "used": 0, "remaining": 5, "reset_after": 0},
		{"name": "tokens", "rule": "100000/min", "limit": 100000, "used": 130, "remaining": 99870, "reset_after": 0.078},
		{"name": "tokens", "rule": "5000000/month", "limit": 5000000, "used": 130, "remaining": 4999870, "reset_after": 1857600}]}`,
		r.post("/v1/usage", `{"attributes": {"tenant": "acme"}}`).text)

	denied := r.take(`{"tenant": "acme", "tokens": 99999}`)
	assert.Equal(t, http.StatusTooManyRequests, denied.status)
	assert.JSONEq(t, `{"allowed": false, "denied_by": "tokens", "retry_after": 0.078}`, denied.text)
	assert.Equal(t, "1", denied.header.Get("Retry-After"))
	assert.JSONEq(t, `{"allowed": false, "denied_by": "tokens"}`, r.take(`{"tenant": "acme", "tokens": 100001}`).text)
}

func TestUsageHasTheFieldsOfThePolicysOwnJSON(t *testing.T) {
	r := newRig(t, "--policy", examplePolicy, "--admin-token-file", file(t, "root"))
	r.take(`{"tenant": "<\"é\">", "plan": "pro", "tokens": "5000"}`)
	r.with("Authorization", "Bearer root").post("/v1/block", `{"attributes": {"tenant": "<\"\u00e9\">"}, "duration": 60}`)
	usage, err := r.server.policy.Usage(t.Context(), policy.Attributes{"tenant": `<"é">`, "plan": "pro"})
	require.NoError(t, err)
	want, err := json.Marshal(map[string][]policy.Usage{"limits": usage})
	require.NoError(t, err)
	require.Contains(t, string(want), `"limit":null,"used":5000`)
	require.Contains(t, string(want), `"blocked":true`)
	assert.JSONEq(t, string(want), r.post("/v1/usage", `{"attributes": {"tenant": "<\"é\">", "plan": "pro"}}`).text)
}

func TestAttributesComeOnlyFromTheBody(t *testing.T) {
	r := newRig(t, "--policy", examplePolicy).with("X-Forwarded-For", "192.0.2.1")
	assert.Contains(t, r.take(`{}`).Error, "give the attribute ip")
	assert.True(t, r.take(`{"ip": "192.0.2.2", "tenant": null}`).Allowed)
	assert.Equal(t, []int64{0}, r.used(`{"ip": "192.0.2.1"}`))
	assert.Equal(t, []int64{1}, r.used(`{"ip": "192.0.2.2"}`))
}

func TestBadInputGets400AndChargesNothing(t *testing.T) {
	r := newRig(t, "--policy", examplePolicy, "--admin-token-file", file(t, "root")).with("Authorization", "Bearer root")
	ticket := `"ticket": "` + r.take(acme).Ticket + `"`
	with := func(more string) string { return `{"attributes": {"tenant": "acme", "tokens": "1"` + more + `}}` }
	var many string
	for i := range maxFields {
		many += fmt.Sprintf(`, "a%d": "1"`, i)
	}
	cases := []struct{ route, body, want string }{
		{"take", ``, "not an object"},
		{"take", `[]`, "not an object"},
		{"take", `tenant=acme`, "not an object"},
		{"take", strings.TrimSuffix(with(""), "}"), "EOF"},
		{"take", with(`,`), "unexpected"},
		{"take", with("") + with(""), "more after the object"},
		{"take", with("") + "x", "more after the object"},
		{"take", with("") + `"`, "more after the object"},
		{"take", with("") + `[1,`, "more after the object"},
		{"take", acme, `"tenant": it is not a field here; use attributes`},
		{"take", with(`, "tenant": "other"`), `"tenant" is given twice`},
		{"take", with(`, "t\u0065nant": "other"`), `"tenant" is given twice`},
		{"take", with(`, "a": true`), `"a": it is not text`},
		{"take", with(`, "a": ` + strings.Repeat("[", 60_000)), `"a": it is not text`},
		{"take", with(`, "a": "` + "\xff" + `"`), "not UTF-8"},
		{"take", with(`, "a": "` + strings.Repeat("x", maxValueBytes+1) + `"`), "at most 4096 bytes"},
		{"take", with(many), "more than 64 fields"},
		{"take", with(strings.Repeat(" ", maxBodyBytes)), "at most 64 KiB"},
		{"take", with(`, "plan": "gold"`), `no limit names the plan "gold"`},
		{"take", `{"attributes": {"tenant": "acme"}}`, `the cost tokens is ""`},
		{"take", `{"attributes": {"tenant": "acme", "tokens": -1}}`, `the cost tokens is "-1"`},
		{"take", `{"attributes": {"tenant": "acme", "tokens": 1.5}}`, `the cost tokens is "1.5"`},
		{"take", `{"attributes": {"ip": "localhost"}}`, `the ip is "localhost"`},
		{"usage", with(`, "plan": "gold"`), `no limit names the plan`},
		{"settle", `{}`, "there is no ticket"},
		{"settle", `{"ticket": "AAAA"}`, "invalid ticket"},
		{"settle", `{` + ticket + `, "cost": 1}`, "use ticket and costs"},
		{"settle", `{` + ticket + `, "costs": {"tokens": -1}}`, "a whole number"},
		{"settle", `{` + ticket + `, "costs": {"tokens": 9223372036854775808}}`, "below 2^63"},
		{"settle", `{` + ticket + `, "costs": {"tokens": 1, "tokns": 1}}`, `nothing to settle as "tokns"`},
		{"renew", `{}`, "there is no ticket"},
		{"renew", `{"ticket": 7}`, "it is not text"},
		{"reset", `{"attributes": {"tenant": "acme"}, "limits": ["tokens", "tokns"]}`, `there is no limit "tokns"`},
		{"reset", `{"attributes": {"tenant": "acme"}, "limits": "tokens"}`, "not a list"},
		{"reset", `{}`, "match no limit"},
		{"block", with(""), "there is no duration"},
		{"block", `{"attributes": {"tenant": "acme"}, "duration": "1 day"}`, `text such as "90m"`},
		{"block", `{"attributes": {"tenant": "acme"}, "duration": -1}`, "from 0 to 100 years"},
	}
	for _, c := range cases {
		answer := r.post("/v1/"+c.route, c.body)
		assert.Equal(t, http.StatusBadRequest, answer.status, "%s %.80s", c.route, c.body)
		assert.Contains(t, answer.Error, c.want, "%s %.80s", c.route, c.body)
	}
	assert.Equal(t, []int64{1, 1, 900, 900}, r.used(acme))
	assert.Contains(t, r.get("/metrics").text, fmt.Sprintf("weir_server_bad_requests_total %d\n", len(cases)))
	assert.True(t, r.post("/v1/settle", "\ufeff{"+ticket+"}\r\n").Settled)
}

func TestABodyOfUnknownLengthIsBoundedToo(t *testing.T) {
	r := newRig(t, "--policy", examplePolicy)
	response, err := r.http.Post(r.url+"/v1/take", "application/json", io.MultiReader(strings.NewReader(`{"attributes":`+acme+strings.Repeat(" ", maxBodyBytes)+"}")))
	require.NoError(t, err)
	defer response.Body.Close()
	assert.Equal(t, http.StatusBadRequest, response.StatusCode)
	assert.Equal(t, []int64{0, 0, 0, 0}, r.used(acme))
}

func TestResetAndBlock(t *testing.T) {
	r := newRig(t, "--policy", examplePolicy, "--admin-token-file", file(t, "root\n"))
	admin, who := r.with("Authorization", "bearer root"), `{"attributes": {"tenant": "acme"}`
	r.take(acme)
	assert.JSONEq(t, `{}`, admin.post("/v1/reset", who+`, "limits": ["tokens"]}`).text)
	assert.Equal(t, []int64{1, 1, 0, 0}, r.used(acme))
	for _, c := range []struct{ duration, retryAfter string }{{`1.5`, "2"}, {`"90m"`, "5400"}, {`60`, "5400"}, {`0`, ""}} {
		assert.Equal(t, http.StatusOK, admin.post("/v1/block", who+`, "duration": `+c.duration+`}`).status)
		assert.Equal(t, c.retryAfter, r.take(acme).header.Get("Retry-After"))
	}
	admin.post("/v1/reset", who+`}`)
	assert.Equal(t, []int64{0, 0, 0, 0}, r.used(acme))
}

func TestTheOpenAPIDescriptionFitsTheServer(t *testing.T) {
	r := newRig(t, "--policy", examplePolicy, "--envoy-config", exampleEnvoy, "--admin-token-file", file(t, "root")).with("Authorization", "Bearer root")
	spec, err := openapi3.NewLoader().LoadFromData([]byte(r.get("/openapi.yaml").text))
	require.NoError(t, err)
	require.NoError(t, spec.Validate(t.Context()))
	called := map[string]bool{}
	call := func(method, path, body string, status int) reply {
		answer, item := r.do(method, path, body), spec.Paths.Value(path)
		require.Equal(t, status, answer.status, answer.text)
		require.NotNil(t, item, path)
		in := &openapi3filter.RequestValidationInput{
			Request: httptest.NewRequest(method, path, strings.NewReader(body)),
			Route:   &routers.Route{Spec: spec, PathItem: item, Operation: item.GetOperation(method)},
			Options: &openapi3filter.Options{AuthenticationFunc: openapi3filter.NoopAuthenticationFunc, IncludeResponseStatus: true},
		}
		in.Request.Header.Set("Content-Type", "application/json")
		require.NoError(t, openapi3filter.ValidateRequest(t.Context(), in), path)
		out := &openapi3filter.ResponseValidationInput{RequestValidationInput: in, Status: status, Header: answer.header, Options: in.Options}
		require.NoError(t, openapi3filter.ValidateResponse(t.Context(), out.SetBodyBytes([]byte(answer.text))), path)
		called[path] = true
		return answer
	}
	const get, post, pro = http.MethodGet, http.MethodPost, `{"attributes": {"tenant": "acme", "plan": "pro", "tokens": "900"}`
	ticket := `{"ticket": "` + call(post, "/v1/take", pro+`}`, 200).Ticket + `"`
	call(post, "/v1/renew", ticket+`}`, 200)
	call(post, "/v1/settle", ticket+`, "costs": {"tokens": 1}}`, 200)
	call(post, "/v1/renew", ticket+`}`, 409)
	call(post, "/v1/block", pro+`, "duration": "1h"}`, 200)
	call(post, "/v1/take", pro+`}`, 429)
	call(post, "/v1/take", `{}`, 400)
	call(post, "/v1/usage", pro+`}`, 200)
	call(post, "/v1/reset", pro+`, "limits": ["tokens"]}`, 200)
	call(get, "/auth", "", 200)
	call(post, "/v1/block", `{"attributes": {"ip": "127.0.0.1"}, "duration": 5}`, 200)
	call(get, "/auth", "", 429)
	call(post, "/json", edgeCall, 200)
	call(get, "/healthcheck", "", 200)
	call(get, "/metrics", "", 200)
	assert.Len(t, called, spec.Paths.Len())
	for path := range apiRoutes {
		assert.True(t, called[path], path)
	}
}
