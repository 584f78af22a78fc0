package proxy

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

const (
	trusted   = "127.0.0.1"
	forger    = "127.0.0.2"
	bystander = "127.0.0.3"
)

// forgeries each claim another address in every header that might be believed.
func forgeries() (headers []http.Header) {
	for _, lines := range [][]string{
		{bystander},
		{trusted},
		{"192.0.2.1, 192.0.2.2"},
		{"192.0.2.3", "192.0.2.4"},
		{"192.0.2.5, " + trusted},
		{"192.0.2.6,"},
		{"[2001:db8::1]:80"},
		{"unknown"},
		{`"192.0.2.7`},
		{""},
		{strings.Repeat("192.0.2.8, ", 100) + "192.0.2.9"},
	} {
		h := http.Header{"X-Forwarded-For": lines, "X-Real-Ip": lines[:1]}
		for _, line := range lines {
			h.Add("Forwarded", "for="+strings.ReplaceAll(line, ", ", ", for="))
		}
		headers = append(headers, h)
	}
	return headers
}

func TestBehindProxies(t *testing.T) {
	listener, err := net.Listen("tcp", forger+":0")
	if err != nil {
		program.Missing(t, "this test needs "+forger+" and "+bystander+" as loopback addresses: "+err.Error())
	}
	require.NoError(t, listener.Close())
	weir := buildWeir(t)
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, strings.Join(r.Header.Values("X-Forwarded-For"), ","))
	}))
	defer upstream.Close()

	for name, c := range map[string]struct {
		fronts       []front // nearest to weir first
		header, path string
	}{
		"no proxy":          {nil, "X-Forwarded-For", "/"},
		"nginx":             {[]front{nginx}, "X-Forwarded-For", "/"},
		"nginx X-Real-IP":   {[]front{nginx}, "X-Real-IP", "/real-ip"},
		"HAProxy":           {[]front{haproxy}, "X-Forwarded-For", "/"},
		"HAProxy Forwarded": {[]front{haproxy}, "Forwarded", "/forwarded"},
		"nginx to HAProxy":  {[]front{haproxy, nginx}, "X-Forwarded-For", "/"},
	} {
		t.Run(name, func(t *testing.T) {
			edge := weir.proxy(t, "--rule", "2/day log", "--trusted-proxy", trusted, "--client-ip-header", c.header, "--upstream", upstream.URL)
			for _, start := range c.fronts {
				edge = start(t, edge)
			}
			url := edge.URL() + c.path
			spend := func(client string, header http.Header) {
				for range 2 {
					r := get(t, client, url, header)
					require.Equal(t, http.StatusOK, r.status, client)
					assert.Equal(t, client, r.body, "the address that the upstream is told")
				}
				r := get(t, client, url, nil)
				require.Equal(t, http.StatusTooManyRequests, r.status, client)
				assert.NotEmpty(t, r.header.Get("Retry-After"))
			}

			spend(forger, forgeries()[0])
			for _, header := range forgeries() {
				assert.Equal(t, http.StatusTooManyRequests, get(t, forger, url, header).status, header)
			}
			spend(bystander, nil) // whose budget the forger has not touched
		})
	}

	t.Run("an untrusted proxy is one client", func(t *testing.T) {
		url := nginx(t, weir.proxy(t, "--rule", "1/day log")).URL()
		assert.Equal(t, http.StatusOK, get(t, forger, url, nil).status)
		assert.Equal(t, http.StatusTooManyRequests, get(t, bystander, url, nil).status)
	})
}
