package proxy

import (
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTwentyOfFortyFiveStreamsAreServed(t *testing.T) {
	binary := buildWeir(t)
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}))
	t.Cleanup(upstream.Close)
	for name, rates := range map[string][]string{"alone": nil, "beside a rate": {"--rule", "21/day token"}} {
		t.Run(name, func(t *testing.T) {
			server := binary.proxy(t, append(rates, "--rule", "20/10m concurrent", "--upstream", upstream.URL)...)
			client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
			streams := make(chan io.Closer, 100)
			open := func() bool {
				req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, server.URL(), nil)
				if !assert.NoError(t, err) {
					return false
				}
				res, err := client.Do(req)
				if !assert.NoError(t, err) {
					return false
				}
				if res.StatusCode == http.StatusOK {
					streams <- res.Body
					return true
				}
				assert.Equal(t, http.StatusTooManyRequests, res.StatusCode)
				assert.NoError(t, res.Body.Close())
				return false
			}
			var wg sync.WaitGroup
			for range 45 {
				wg.Go(func() { open() })
			}
			wg.Wait()
			require.Len(t, streams, 20)

			require.NoError(t, (<-streams).Close())
			require.Eventually(t, open, 10*time.Second, time.Millisecond, "the client that left frees its place")
			require.False(t, open())
		})
	}
}
