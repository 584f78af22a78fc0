package monitor_test

import (
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

func TestShadowAndLookupUnderZeroAndUnlimited(t *testing.T) {
	l := limiter(t, weir.Calendar(weir.Unlimited, weir.Month, nil))
	m := watch(t, l, monitor.Config{Shadow: true})
	server := httptest.NewServer(monitor.Handler(m))
	defer server.Close()
	charged := take(t, m, "k", 7)
	require.Contains(t, send(t, "POST", server.URL, "key=k").body, "<td>unlimited</td><td>7</td><td>unlimited</td>")

	require.NoError(t, l.SetRules(weir.Calendar(0, weir.Month, nil)))
	shadowed := take(t, m, "k", 1)
	require.True(t, shadowed.Allowed)
	require.NoError(t, m.SettleContext(t.Context(), "k", shadowed, 100))
	require.NoError(t, m.SettleContext(t.Context(), "k", charged, -2))
	page := send(t, "POST", server.URL, "key=k").body
	require.Contains(t, page, "<td>0</td><td>5</td><td>0</td>")
	require.Contains(t, page, "the limit is 0")
}
