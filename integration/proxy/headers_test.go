package proxy

import (
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/dunglas/httpsfv"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const day = 24 * 60 * 60

// An item is a member of a structured list: a string with integer parameters.
type item struct {
	name   string
	params map[string]int64
}

func parseList(t *testing.T, h http.Header, field string) (items []item) {
	t.Helper()
	list, err := httpsfv.UnmarshalList(h.Values(field))
	require.NoError(t, err, h.Values(field))
	for _, member := range list {
		require.IsType(t, httpsfv.Item{}, member)
		parsed := member.(httpsfv.Item)
		require.IsType(t, "", parsed.Value)
		it := item{parsed.Value.(string), map[string]int64{}}
		for _, name := range parsed.Params.Names() {
			value, _ := parsed.Params.Get(name)
			require.IsType(t, int64(0), value, name)
			it.params[name] = value.(int64)
		}
		items = append(items, it)
	}
	return items
}

func parseInteger(t *testing.T, h http.Header, field string) int64 {
	t.Helper()
	parsed, err := httpsfv.UnmarshalItem(h.Values(field))
	require.NoError(t, err, field)
	require.IsType(t, int64(0), parsed.Value, field)
	return parsed.Value.(int64)
}

func quotaFields(h http.Header) (names []string) {
	for name := range h {
		if name = strings.ToLower(name); strings.Contains(name, "ratelimit") {
			names = append(names, name)
		}
	}
	return names
}

func TestHeaderStyles(t *testing.T) {
	weir := buildWeir(t)
	// exchanges returns the headers of a pass and then a denial. A log's waits
	// are a day, less the time that the test has taken.
	exchanges := func(t *testing.T, style, name string, fields ...string) [2]http.Header {
		server := weir.proxy(t, "--header-style", style, "--rule", "other=100/min fixed", "--rule", strconv.Quote(name)+"=1/day log")
		pass, denial := get(t, trusted, server.URL(), nil), get(t, trusted, server.URL(), nil)
		require.Equal(t, []int{http.StatusOK, http.StatusTooManyRequests}, []int{pass.status, denial.status})
		assert.ElementsMatch(t, fields, quotaFields(pass.header))
		assert.ElementsMatch(t, fields, quotaFields(denial.header))
		assert.Empty(t, pass.header.Get("Retry-After"))
		assert.InDelta(t, day, parseInteger(t, denial.header, "Retry-After"), 600)
		return [2]http.Header{pass.header, denial.header}
	}

	for style, param := range map[string]struct{ units, wait string }{"ietf": {"r", "t"}, "ietf-12": {"a", "w"}} {
		for i, name := range []string{
			"api", `say "hi"`, `back\slash\`, `x";r=999;a=999, "y`, " spaced ", "<script>", "100%", "?1", ":YQ==:", "42",
			strings.Repeat(`"`, 128), "débit 限流 🚦",
		} {
			t.Run(style+"/"+strconv.Itoa(i), func(t *testing.T) {
				want := name
				if strings.Contains(name, "é") { // a structured string holds only ASCII
					want = url.PathEscape(name)
				}
				for _, h := range exchanges(t, style, name, "ratelimit", "ratelimit-policy") {
					assert.Equal(t, []item{
						{"other", map[string]int64{"q": 100, "w": 60}},
						{want, map[string]int64{"q": 1, "w": day}},
					}, parseList(t, h, "RateLimit-Policy"))
					state := parseList(t, h, "RateLimit")
					require.Len(t, state, 1)
					wait := state[0].params[param.wait]
					assert.Equal(t, item{want, map[string]int64{param.units: 0, param.wait: wait}}, state[0])
					assert.InDelta(t, day, wait, 600)
				}
			})
		}
	}
	t.Run("legacy", func(t *testing.T) {
		for _, h := range exchanges(t, "legacy", `"é, 7`, "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset") {
			assert.EqualValues(t, 1, parseInteger(t, h, "X-RateLimit-Limit"))
			assert.Zero(t, parseInteger(t, h, "X-RateLimit-Remaining"))
			assert.InDelta(t, time.Now().Unix()+day, parseInteger(t, h, "X-RateLimit-Reset"), 600)
		}
	})
	t.Run("none", func(t *testing.T) { exchanges(t, "none", "api") })
	t.Run("more than 15 digits", func(t *testing.T) {
		h := get(t, trusted, weir.proxy(t, "--rule", "10000000000/s burst 9000000000000000").URL(), nil).header
		assert.EqualValues(t, int64(999_999_999_999_999), parseList(t, h, "RateLimit")[0].params["r"])
		assert.EqualValues(t, int64(999_999_999_999_999), parseList(t, h, "RateLimit-Policy")[0].params["q"])
	})
}
