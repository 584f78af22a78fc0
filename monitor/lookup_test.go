package monitor_test

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

type reply struct {
	status int
	header http.Header
	body   string
}

// send makes a request whose body is a form. header is a name and a value, or nothing.
func send(t *testing.T, method, target, form string, header ...string) reply {
	t.Helper()
	r, err := http.NewRequestWithContext(t.Context(), method, target, strings.NewReader(form))
	require.NoError(t, err)
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	if len(header) > 0 {
		r.Header.Set(header[0], header[1])
	}
	resp, err := http.DefaultClient.Do(r)
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return reply{resp.StatusCode, resp.Header, string(body)}
}

type ruleUsage struct {
	Rule, Reason           string
	Limit, Used, Remaining int64
}

type keyReport struct {
	Limiter, Key, Error string
	Denials             int64
	Usage               []ruleUsage
}

func reportsIn(t *testing.T, body string) []keyReport {
	t.Helper()
	var answer struct{ Lookup []keyReport }
	require.NoError(t, json.Unmarshal([]byte(body), &answer), body)
	return answer.Lookup
}

// lookUp asks a page of one monitor about a key, by the form and by the query.
func lookUp(t *testing.T, page, key string) keyReport {
	t.Helper()
	form := "key=" + url.QueryEscape(key)
	posted := reportsIn(t, send(t, "POST", page+"?format=json", form).body)
	require.Len(t, posted, 1)
	require.Equal(t, posted, reportsIn(t, send(t, "GET", page+"?format=json&"+form, "").body))
	return posted[0]
}

func TestLookupFindsADeniedKeyByItsTokenAlone(t *testing.T) {
	for _, c := range []struct{ header, scheme, token string }{
		{"X-Api-Key", "", token},
		{"X-Api-Key", "", "a+b/c=="},
		{"X-Api-Key", "", jwt("ann")},
		{"Authorization", "Bearer ", jwt("ann")},
	} {
		s, value := newSite(t, c.header, monitor.Config{}), c.scheme+c.token
		s.visit(t, value, 5)
		s.visit(t, c.scheme+jwt("bob"), 9)
		want := keyReport{
			Limiter: "default", Key: s.Snapshot().Top.Keys[1].Key, Denials: 3,
			Usage: []ruleUsage{{"api", "limited", 2, 2, 0}, {"#1", "none", 9, 2, 7}},
		}
		for _, typed := range []string{c.header + "=" + value, value, c.token} {
			require.Equal(t, want, lookUp(t, s.page, typed), typed)
		}
		require.Zero(t, lookUp(t, s.page, c.token[1:]).Denials, "a part of a token finds nothing")
		require.Zero(t, lookUp(t, s.page, c.token[:len(c.token)-1]).Denials)
	}
}

func TestLookupPageNamesTheKeyWithoutRepeatingIt(t *testing.T) {
	s := newSite(t, "X-Api-Key", monitor.Config{})
	s.visit(t, token, 3)
	page := send(t, "GET", s.page, "")
	require.Contains(t, page.body, `<form method="post"`)
	require.Contains(t, page.header.Get("Content-Security-Policy"), "form-action 'self'")

	for _, page := range []reply{send(t, "POST", s.page, "key=+"+token+"+"), send(t, "GET", s.page+"?key="+token, "")} {
		require.Contains(t, page.body, "<code>"+s.KeyName("X-Api-Key="+token)+"</code>. Recent denials: 1")
		require.Contains(t, page.body, "</html>")
		require.NotContains(t, page.body, token)
	}
	unknown := send(t, "POST", s.page, "key=unseen").body
	require.Contains(t, unknown, "taken as the whole key")
	require.NotContains(t, unknown, "unseen")
}

func TestLookupChangesNothing(t *testing.T) {
	for _, topKeys := range []int{0, -1} {
		s := newSite(t, "X-Api-Key", monitor.Config{TopKeys: topKeys})
		s.visit(t, token, 1)
		s.visit(t, "spent", 3)
		before, log := s.Snapshot(), s.log.String()
		for range 3 {
			require.EqualValues(t, 1, lookUp(t, s.page, "X-Api-Key="+token).Usage[0].Used)
			require.EqualValues(t, 2, lookUp(t, s.page, "X-Api-Key=spent").Usage[0].Used)
			require.Zero(t, lookUp(t, s.page, "X-Api-Key=new").Usage[0].Used)
		}
		require.Equal(t, before, s.Snapshot())
		require.Equal(t, log, s.log.String())
	}
}

// silent never answers a question about usage.
type silent struct{ weir.Backend }

func (silent) UsageContext(ctx context.Context, _ string) ([]weir.Decision, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestLookupOutlastsBackendsThatCannotAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, w, start := limiter(t, daily(1)), httptest.NewRecorder(), time.Now()
		monitor.Handler(watch(t, silent{l}, monitor.Config{}), watch(t, plain{l}, monitor.Config{}), watch(t, l, monitor.Config{})).
			ServeHTTP(w, httptest.NewRequest("GET", "/?format=json&key=k", nil))
		require.Equal(t, 2*time.Second, time.Since(start))
		reports := reportsIn(t, w.Body.String())
		require.Contains(t, reports[0].Error, "deadline exceeded")
		require.Contains(t, reports[1].Error, "UsageContext")
		require.Len(t, reports[2].Usage, 1)
	})
}

func TestLookupRefusesBadInput(t *testing.T) {
	s := newSite(t, "X-Api-Key", monitor.Config{})
	for _, c := range []struct {
		method, query, form string
		status              int
	}{
		{"POST", "", "other=" + token, 405},
		{"PUT", "", "key=" + token, 405},
		{"POST", "", "key=%zz" + token, 400},
		{"GET", "?key=a;" + token, "", 400},
		{"POST", "", "key=a&key=" + token, 400},
		{"GET", "?key=" + token + strings.Repeat("a", 16<<10), "", 400},
		{"POST", "", "key=" + token + "&other=" + strings.Repeat("a", 64<<10), 400},
		{"POST", "", "key=" + strings.Repeat("%2F", 16<<10), 200},
	} {
		got := send(t, c.method, s.page+c.query, c.form)
		require.Equal(t, c.status, got.status, "%.60v", c)
		require.NotContains(t, got.body, token)
	}
}
