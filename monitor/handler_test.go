package monitor_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/monitor"
)

func TestHandler(t *testing.T) {
	api := watch(t, limiter(t, daily(1).Named("<i>rule")), monitor.Config{Name: "<i>name", ShowKeys: true})
	for range 3 {
		take(t, api, "<i>\"\\\x00\n\xff\u202eé", 1)
	}
	down := watch(t, broken{plain{limiter(t, daily(1))}}, monitor.Config{Shadow: true, TopKeys: -1})
	serve := func(method, target, accept string) *httptest.ResponseRecorder {
		w, r := httptest.NewRecorder(), httptest.NewRequest(method, target, nil)
		r.Header.Set("Accept", accept)
		monitor.Handler(api, nil, down).ServeHTTP(w, r)
		return w
	}

	page := serve("GET", "/", "text/html").Body.String()
	require.True(t, utf8.ValidString(page))
	require.NotContains(t, page, "<i>")
	for _, want := range []string{
		"&lt;i&gt;name", "&lt;i&gt;rule", `&lt;i&gt;&#34;\\\x00\n\xff\u202eé`,
		"2 limited", "Keys: 1", "shadow mode", "backend down", "Outages: 2",
		"backend: 4, in 5 bytes", "Entries dropped: 6", "</html>",
	} {
		require.Contains(t, page, want)
	}

	for _, w := range []*httptest.ResponseRecorder{serve("GET", "/?format=json", ""), serve("GET", "/", "application/json")} {
		require.Equal(t, "application/json", w.Header().Get("Content-Type"))
		var got struct{ Limiters []monitor.Snapshot }
		require.NoError(t, json.Unmarshal(w.Body.Bytes(), &got))
		require.Len(t, got.Limiters, 2)
		require.Equal(t, api.Snapshot().Rules, got.Limiters[0].Rules)
		require.Equal(t, []monitor.KeyCount{{Key: `<i>"\\\x00\n\xff\u202eé`, Denials: 2}}, got.Limiters[0].Top.Keys)
		require.Equal(t, down.Snapshot(), got.Limiters[1])
		require.Nil(t, got.Limiters[1].Top)
		require.Contains(t, w.Body.String(), `"journal":{"keys":4,"bytes":5,"dropped":6}`)
	}

	require.Equal(t, http.StatusMethodNotAllowed, serve("POST", "/", "").Code)
	require.Equal(t, http.StatusBadRequest, serve("GET", "/?format=xml", "").Code)
}
