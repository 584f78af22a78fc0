package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"testing"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/go-faster/jx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
)

const (
	shopConfig = "testdata/envoy/config"
	edgeCall   = `{"domain": "edge", "descriptors": [{"entries": [{"key": "remote_address", "value": "192.0.2.1"}]}]}`
)

// A recording is a call to envoyproxy/ratelimit's /json, and its answer without durationUntilReset.
type recording struct {
	Request, Response json.RawMessage
	Status            int
}

func recordings(t testing.TB) (all []recording) {
	text, err := os.ReadFile("testdata/envoy/calls.jsonl")
	require.NoError(t, err)
	for line := range strings.Lines(string(text)) {
		var r recording
		require.NoError(t, json.Unmarshal([]byte(line), &r))
		all = append(all, r)
	}
	require.Len(t, all, 70)
	return all
}

func TestEveryRecordedCallGetsItsAnswer(t *testing.T) {
	for _, store := range []string{"memory", "redis"} {
		for _, transport := range []string{"json", "grpc"} {
			t.Run(store+"/"+transport, func(t *testing.T) {
				args := []string{"--envoy-config", shopConfig}
				if store == "redis" {
					redis, _ := startRedis(t)
					args = append(args, "--policy", file(t, fmt.Sprintf("store: {redis: 'redis://%s', timeout: 1m, fallback: deny}", redis.Addr)))
				}
				// On Redis, two replicas take turns.
				rigs := []rig{newRig(t, args...)}
				if store == "redis" {
					rigs = append(rigs, newRig(t, args...))
				}
				for i, recorded := range recordings(t) {
					answer := ask(t, rigs[i%len(rigs)], transport, recorded)
					for _, own := range answer.GetStatuses() {
						if own.GetCurrentLimit().GetUnit() == rls.RateLimitResponse_RateLimit_DAY {
							require.EqualValues(t, 12*60*60, own.GetDurationUntilReset().GetSeconds())
						}
						require.Equal(t, own.GetCurrentLimit() != nil, own.GetDurationUntilReset() != nil)
						own.DurationUntilReset = nil
					}
					require.JSONEq(t, string(recorded.Response), protojson.Format(answer), "line %d", i+1)
				}
			})
		}
	}
}

func ask(t *testing.T, r rig, transport string, recorded recording) *rls.RateLimitResponse {
	if transport == "grpc" {
		answer, err := rls.NewRateLimitServiceClient(dial(t, r.grpcAddr)).ShouldRateLimit(t.Context(), parseCall(t, string(recorded.Request)))
		require.NoError(t, err)
		return answer
	}
	got, answer := r.post("/json", string(recorded.Request)), new(rls.RateLimitResponse)
	require.Equal(t, recorded.Status, got.status, got.text)
	require.NoError(t, protojson.Unmarshal([]byte(got.text), answer))
	require.JSONEq(t, protojson.Format(answer), got.text)
	return answer
}

func TestABadCallIsInvalidAndChargesNothing(t *testing.T) {
	r := newRig(t, "--envoy-config", exampleEnvoy)
	client := rls.NewRateLimitServiceClient(dial(t, r.grpcAddr))
	and := func(descriptors string) string { return strings.TrimSuffix(edgeCall, "]}") + descriptors + "]}" }
	for _, call := range []string{
		`{}`, `{"domain": "edge"}`, strings.Replace(edgeCall, "edge", "", 1),
		and(`, {"entries": [{"key": "a"}], "limit": {"requestsPerUnit": 1}}`),
		and(`, {"entries": [{"key": "a"}], "limit": {"requestsPerUnit": 1, "unit": 99}}`),
		and(strings.Repeat(`, {}`, 64)),
		and(`, {"entries": [{"key": "a"}` + strings.Repeat(`, {"key": "a"}`, 16) + `]}`),
		and(`, {"entries": [{"key": "a", "value": "` + strings.Repeat("x", 100_000) + `"}]}`),
	} {
		_, err := client.ShouldRateLimit(t.Context(), parseCall(t, call))
		assert.Equal(t, codes.InvalidArgument, status.Code(err), "%.200s", call)
		assert.Equal(t, http.StatusBadRequest, r.post("/json", call).status, "%.200s", call)
	}
	assert.Contains(t, r.post("/json", and(`, {"entrys": []}`)).Error, `"descriptors": [1]: "entrys": it is not a field here`)
	assert.Contains(t, r.post("/json", edgeCall).text, `"limitRemaining":99`)
}

func TestGRPCHealth(t *testing.T) {
	health := healthpb.NewHealthClient(dial(t, newRig(t, "--envoy-config", exampleEnvoy, "--token-file", file(t, "secret")).grpcAddr))
	for _, name := range []string{"", "ratelimit", "envoy.service.ratelimit.v3.RateLimitService"} {
		answer, err := health.Check(t.Context(), &healthpb.HealthCheckRequest{Service: name})
		require.NoError(t, err)
		assert.Equal(t, healthpb.HealthCheckResponse_SERVING, answer.GetStatus())
	}
}

// everyField has each field of a call, in protojson's two spellings and its several forms.
var everyField = []string{
	`{"domain":"d\u00e9\n","hitsAddend":7,"descriptors":[{"entries":[{"key":"k","value":"v"},{"key":"\ud83d\ude00"}],"hitsAddend":"18446744073709551615","isNegativeHits":true}]}`,
	`{"hits_addend":"7","descriptors":[{"limit":{"requests_per_unit":"3","unit":2,"unit_multiplier":5},"hits_addend":0,"is_negative_hits":false},{"limit":null}]}`,
	` { "domain" : null , "descriptors" : [ { "limit" : { "requestsPerUnit" : 4294967295 , "unit" : "YEAR" , "unitMultiplier" : null } , "entries" : [ ] } ] } `,
}

// readAsProtojsonDoes checks that what both accept is read alike, and that only JSON is accepted.
func readAsProtojsonDoes(t *testing.T, text string) (accepted bool) {
	x, got, want := new(exchange), new(rls.RateLimitRequest), new(rls.RateLimitRequest)
	x.in.WriteString(text)
	if x.readCall(got) != nil {
		return false
	}
	require.True(t, json.Valid([]byte(strings.TrimPrefix(text, "\ufeff"))), text)
	if protojson.Unmarshal([]byte(text), want) == nil {
		require.True(t, proto.Equal(want, got), "%s gave %v", text, got)
	}
	return true
}

func TestCallsAreReadAsProtojsonReadsThem(t *testing.T) {
	random, accepted := rand.New(rand.NewPCG(1, 2)), 0
	const marks = `{}[]",:\0123456789e.- ntu`
	for _, text := range everyField {
		parseCall(t, text)
		require.True(t, readAsProtojsonDoes(t, text), text)
		for range 10_000 {
			at := random.IntN(len(text))
			if readAsProtojsonDoes(t, text[:at]+string(marks[random.IntN(len(marks))])[:random.IntN(2)]+text[at+random.IntN(2):]) {
				accepted++
			}
		}
	}
	assert.Greater(t, accepted, 5000)
}

func FuzzReadCall(f *testing.F) {
	for _, text := range everyField {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) { readAsProtojsonDoes(t, text) })
}

func TestAnswersAreWrittenAsProtojsonWritesThem(t *testing.T) {
	const text = `{"overallCode": "OVER_LIMIT", "statuses": [{"code": "OK"}, {"code": "OVER_LIMIT", "limitRemaining": 1, "durationUntilReset": "0s",
		"currentLimit": {"name": "\"é\"", "requestsPerUnit": 5, "unit": "WEEK", "unitMultiplier": 2}}]}`
	answer, e := new(rls.RateLimitResponse), new(jx.Encoder)
	require.NoError(t, protojson.Unmarshal([]byte(text), answer))
	writeAnswer(e, answer)
	assert.JSONEq(t, text, e.String())
}

func TestAValueThatIsNotUTF8IsStillLimited(t *testing.T) {
	conn := dial(t, newRig(t, "--envoy-config", exampleEnvoy).grpcAddr)
	wire, err := proto.Marshal(parseCall(t, strings.Replace(edgeCall, "192.0.2.1", "é#", 1)))
	require.NoError(t, err)
	send := func(wire []byte) (*rls.RateLimitResponse, error) {
		raw, answer := new(emptypb.Empty), new(rls.RateLimitResponse)
		raw.ProtoReflect().SetUnknown(wire)
		return answer, conn.Invoke(t.Context(), rls.RateLimitService_ShouldRateLimit_FullMethodName, raw, answer)
	}
	for i, last := range []string{"\xff", "\xc3", "?"} {
		answer, err := send(bytes.Replace(wire, []byte("#"), []byte(last), 1))
		require.NoError(t, err)
		assert.EqualValues(t, 99-i, answer.GetStatuses()[0].GetLimitRemaining())
	}
	_, err = send(wire[:len(wire)-1])
	assert.Error(t, err)
}
