package envoy_test

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	types "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir/cmd/weir-server/internal/envoy"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/internal/program"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/policy"
	"github.com/weir/weir/weirtest"
)

// start is a Tuesday, ten seconds after noon.
var start = time.Date(2027, 1, 12, 12, 0, 10, 0, time.UTC)

// algorithms has a rule of each that holds 10, and regains none of it while the clock stands still.
var algorithms = []string{"10/hour token", "10/hour leaky", "10/hour fixed", "10/hour sliding", "10/hour log", "10/month"}

// A rig is a store, a clock and the Service that was last opened on them.
type rig struct {
	*envoy.Service
	t       *testing.T
	clock   *weirtest.Clock
	store   policy.Store
	options policy.Options
}

func newRig(t *testing.T, store policy.Store) *rig {
	r := &rig{t: t, clock: weirtest.NewClock(start), store: store}
	r.options = policy.Options{Clock: r.clock, Redis: redislimit.Connect, OnError: func(err error) { t.Error(err) }}
	return r
}

// startRedis returns a server and its store. The timeout is long, so that no fallback answers on a busy machine.
func startRedis(t *testing.T) (*program.Server, policy.Store) {
	server := program.Redis(t)
	return server, policy.Store{Redis: "redis://" + server.Addr, Timeout: time.Minute}
}

// onBothStores runs test in memory and on Redis.
func onBothStores(t *testing.T, test func(t *testing.T, r *rig)) {
	t.Run("memory", func(t *testing.T) { test(t, newRig(t, policy.Store{})) })
	t.Run("redis", func(t *testing.T) {
		_, store := startRedis(t)
		test(t, newRig(t, store))
	})
}

// onEveryAlgorithm runs test on both stores, with each of the algorithms for the key k.
func onEveryAlgorithm(t *testing.T, test func(t *testing.T, r *rig, rule string)) {
	onBothStores(t, func(t *testing.T, outer *rig) {
		for i, rule := range algorithms {
			t.Run(strings.ReplaceAll(rule, "/", " per "), func(t *testing.T) {
				r := newRig(t, outer.store)
				if r.store.Redis != "" {
					r.store.Prefix = strconv.Itoa(i)
				}
				test(t, r.open("{key: k, rule: "+rule+"}"), rule)
			})
		}
	})
}

// writeFiles returns a new directory with files, which are given as a name and a text in turn.
func writeFiles(t *testing.T, files ...string) string {
	dir := t.TempDir()
	for i := 0; i < len(files); i += 2 {
		path := filepath.Join(dir, files[i])
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, []byte(files[i+1]), 0o600))
	}
	return dir
}

// fileOf returns the file of the domain shop. Each node is on a line of its own, from line 3.
func fileOf(nodes ...string) string {
	text := "domain: shop\ndescriptors:\n"
	for _, node := range nodes {
		text += "- " + node + "\n"
	}
	return text
}

func load(t *testing.T, nodes ...string) *envoy.Config {
	t.Helper()
	c, err := envoy.Load(writeFiles(t, "shop.yaml", fileOf(nodes...)))
	require.NoError(t, err)
	return c
}

// hourly returns the field of a limit of n an hour.
func hourly(n int) string { return fmt.Sprintf("rate_limit: {unit: hour, requests_per_unit: %d}", n) }

func (r *rig) open(nodes ...string) *rig {
	r.t.Helper()
	return r.openConfig(load(r.t, nodes...))
}

func (r *rig) openConfig(c *envoy.Config) *rig {
	r.t.Helper()
	s, err := envoy.Open(c, r.store, r.options)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, s.Close()) })
	r.Service = s
	return r
}

func (r *rig) reload(nodes ...string) {
	r.t.Helper()
	require.NoError(r.t, r.Reload(load(r.t, nodes...)))
}

// callOf returns a call in the domain shop. A descriptor is written as its entries and then any
// of its other fields, as in "org=acme,user=7 cost=5 refund limit=10/SECOND*30".
func callOf(descriptors ...string) *rls.RateLimitRequest {
	number := func(text string) uint64 {
		n, err := strconv.ParseUint(text, 10, 64)
		if err != nil {
			panic(err)
		}
		return n
	}
	call := &rls.RateLimitRequest{Domain: "shop"}
	for _, text := range descriptors {
		d, fields := new(common.RateLimitDescriptor), strings.Split(text, " ")
		for entry := range strings.FieldsFuncSeq(fields[0], func(c rune) bool { return c == ',' }) {
			key, value, _ := strings.Cut(entry, "=")
			d.Entries = append(d.Entries, &common.RateLimitDescriptor_Entry{Key: key, Value: value})
		}
		for _, field := range fields[1:] {
			switch name, value, _ := strings.Cut(field, "="); name {
			case "cost":
				d.HitsAddend = wrapperspb.UInt64(number(value))
			case "refund":
				d.IsNegativeHits = true
			case "limit":
				count, period, _ := strings.Cut(value, "/")
				unit, multiplier, isMultiplied := strings.Cut(period, "*")
				d.Limit = &common.RateLimitDescriptor_RateLimitOverride{
					RequestsPerUnit: uint32(number(count)), Unit: types.RateLimitUnit(types.RateLimitUnit_value[unit]),
				}
				if isMultiplied {
					d.Limit.UnitMultiplier = wrapperspb.UInt32(uint32(number(multiplier)))
				}
			default:
				panic(field)
			}
		}
		call.Descriptors = append(call.Descriptors, d)
	}
	return call
}

// send returns a word for each status: what remains, or over, none or unlimited. Any goroutine may call it.
func (r *rig) send(call *rls.RateLimitRequest) string {
	r.t.Helper()
	answer, err := r.ShouldRateLimit(r.t.Context(), call)
	if !assert.NoError(r.t, err) {
		return "error"
	}
	words, overall := []string{}, rls.RateLimitResponse_OK
	for _, s := range answer.GetStatuses() {
		word := fmt.Sprint(s.GetLimitRemaining())
		switch hasLimit := s.GetCurrentLimit() != nil; {
		case hasLimit != (s.GetDurationUntilReset() != nil):
			word = s.String()
		case s.GetCode() == rls.RateLimitResponse_OVER_LIMIT && hasLimit && word == "0":
			word, overall = "over", s.GetCode()
		case s.GetCode() != rls.RateLimitResponse_OK:
			word = s.String()
		case !hasLimit && word == "0":
			word = "none"
		case !hasLimit && s.GetLimitRemaining() == math.MaxUint32:
			word = "unlimited"
		}
		words = append(words, word)
	}
	assert.Equal(r.t, overall, answer.GetOverallCode(), "the overall code of %v", words)
	return strings.Join(words, " ")
}

func (r *rig) ask(descriptors ...string) string {
	r.t.Helper()
	return r.send(callOf(descriptors...))
}

// expect makes one call, and checks its statuses as send gives them.
func (r *rig) expect(want string, descriptors ...string) {
	r.t.Helper()
	require.Equal(r.t, want, r.ask(descriptors...), "%.200q", descriptors)
}

// expectLimit makes a call of one descriptor, and checks its current_limit and duration_until_reset.
func (r *rig) expectLimit(want string, reset time.Duration, descriptor string) {
	r.t.Helper()
	answer, err := r.ShouldRateLimit(r.t.Context(), callOf(descriptor))
	require.NoError(r.t, err)
	limit := answer.GetStatuses()[0].GetCurrentLimit()
	got := strings.TrimSpace(fmt.Sprintf("%s %d/%v", limit.GetName(), limit.GetRequestsPerUnit(), limit.GetUnit()))
	if multiplier := limit.GetUnitMultiplier(); multiplier != nil {
		got += fmt.Sprint("*", multiplier.GetValue())
	}
	assert.Equal(r.t, want, got, descriptor)
	assert.Equal(r.t, reset, answer.GetStatuses()[0].GetDurationUntilReset().AsDuration(), descriptor)
}

// refuse checks that a call is invalid.
func (r *rig) refuse(want string, call *rls.RateLimitRequest) {
	r.t.Helper()
	_, err := r.ShouldRateLimit(r.t.Context(), call)
	require.ErrorContains(r.t, err, want)
	require.Equal(r.t, codes.InvalidArgument, status.Code(err))
}

// snapshots returns those of the monitors, by name.
func (r *rig) snapshots() map[string]monitor.Snapshot {
	all := map[string]monitor.Snapshot{}
	for _, m := range r.Monitors() {
		require.NotContains(r.t, all, m.Name())
		all[m.Name()] = m.Snapshot()
	}
	return all
}
