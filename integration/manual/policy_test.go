package manual

import (
	"log"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/policy"
)

type modelCall struct {
	tenant, plan string
	estimate     int
}

func callOf(r *http.Request) modelCall {
	return modelCall{tenant: "zenith", plan: r.URL.Query().Get("plan"), estimate: 900}
}

func streamAnswer(http.ResponseWriter, *http.Request) int64 { return 130 }

// runGateway is the program of docs/policy.md.
func runGateway(data []byte, serve func(http.Handler, *policy.Policy)) error {
	var config policy.Config
	if err := yaml.Unmarshal(data, &config); err != nil {
		return err
	}
	limits, err := policy.Open(config, policy.Options{})
	if err != nil {
		return err
	}
	defer limits.Close() // saves the counts

	attributes := func(r *http.Request) (policy.Attributes, error) {
		call := callOf(r) // from your authentication, and the request's body
		return policy.Attributes{"tenant": call.tenant, "plan": call.plan, "tokens": strconv.Itoa(call.estimate)}, nil
	}
	limit, err := limits.Middleware(httplimit.Config{}, attributes)
	if err != nil {
		return err
	}
	handler := limit(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		used := streamAnswer(w, r) // an int64
		if err := limits.Settle(r.Context(), "tokens", used); err != nil {
			log.Print(err)
		}
	}))
	serve(handler, limits)
	return nil
}

func TestGatewaySettlesTokensAndKeepsThemOverARestart(t *testing.T) {
	page, err := os.ReadFile("../../docs/policy.md")
	require.NoError(t, err)
	file := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindSubmatch(page)
	require.NotNil(t, file)
	t.Chdir(t.TempDir())

	for run := 1; run <= 2; run++ {
		require.NoError(t, runGateway(file[1], func(h http.Handler, limits *policy.Policy) {
			assert.Equal(t, http.StatusOK, call(h, http.MethodPost, "/").Code)
			assert.Equal(t, http.StatusTooManyRequests, call(h, http.MethodPost, "/?plan=suspended").Code)
			usage, err := limits.Usage(t.Context(), policy.Attributes{"tenant": "zenith"}, "tokens")
			require.NoError(t, err)
			assert.EqualValues(t, 130*run, usage[1].Used, "of the month")
		}))
	}
}
