package monitor_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/monitor"
)

const (
	token  = "sk_live_4eC39HqLyjWDarjt"
	digest = `^key:[0-9a-f]{12}$`
)

// jwt returns one of many tokens that differ only after their first 200 bytes.
func jwt(subject string) string { return strings.Repeat("eyJhbGci", 25) + subject }

// logText is a log that a server writes while a test reads it.
type logText struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logText) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logText) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (l *logText) logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

// A site is a server that allows each value of a header two requests, and its monitor's page.
type site struct {
	*monitor.Monitor
	header, api, page string
	log               logText
}

func newSite(t *testing.T, header string, c monitor.Config) *site {
	s := &site{header: header}
	c.Logger = s.log.logger()
	s.Monitor = watch(t, limiter(t, daily(2).Named("api"), daily(9)), c)
	limit, err := httplimit.Middleware(httplimit.Config{Backend: s.Monitor, Key: httplimit.Header(header, nil)})
	require.NoError(t, err)
	api, page := httptest.NewServer(limit(http.NotFoundHandler())), httptest.NewServer(monitor.Handler(s.Monitor))
	t.Cleanup(api.Close)
	t.Cleanup(page.Close)
	s.api, s.page = api.URL, page.URL
	return s
}

func (s *site) visit(t *testing.T, value string, times int) {
	for range times {
		send(t, "GET", s.api, "", s.header, value)
	}
}

func TestOnlyAddressesAreShownByDefault(t *testing.T) {
	s := newSite(t, "X-Api-Key", monitor.Config{})
	s.visit(t, token, 4)
	s.visit(t, "", 3)

	name := s.KeyName("X-Api-Key=" + token)
	require.Regexp(t, digest, name)
	require.Equal(t, []monitor.KeyCount{{Key: name, Denials: 2}, {Key: "127.0.0.1", Denials: 1}}, s.Snapshot().Top.Keys)
	for _, text := range []string{s.log.String(), send(t, "GET", s.page, "").body, send(t, "GET", s.page+"?format=json", "").body} {
		require.NotContains(t, text, token)
		require.Contains(t, text, name)
		require.Contains(t, text, "127.0.0.1")
	}
}

func TestShowKeysAndRedactReplaceTheDigest(t *testing.T) {
	start := func(key string) string { return key[:12] }
	for _, c := range []struct {
		config monitor.Config
		want   string
	}{
		{monitor.Config{ShowKeys: true}, "X-Api-Key=" + token},
		{monitor.Config{Redact: start}, "X-Api-Key=sk"},
		{monitor.Config{Redact: start, ShowKeys: true}, "X-Api-Key=sk"},
	} {
		s := newSite(t, "X-Api-Key", c.config)
		s.visit(t, token, 3)
		require.Equal(t, []monitor.KeyCount{{Key: c.want, Denials: 1}}, s.Snapshot().Top.Keys)
		require.Contains(t, s.log.String(), fmt.Sprintf("key=%q", c.want))
		require.Equal(t, c.want, s.KeyName("X-Api-Key="+token))
	}
}

func TestLongKeysThatBeginAlikeHaveTheirOwnDigests(t *testing.T) {
	s := newSite(t, "Authorization", monitor.Config{})
	s.visit(t, "Bearer "+jwt("ann"), 4)
	s.visit(t, "Bearer "+jwt("bob"), 3)

	ann, bob := s.KeyName("Authorization=Bearer "+jwt("ann")), s.KeyName("Authorization=Bearer "+jwt("bob"))
	require.NotEqual(t, ann, bob)
	require.Equal(t, []monitor.KeyCount{{Key: ann, Denials: 2}, {Key: bob, Denials: 1}}, s.Snapshot().Top.Keys)
	require.Equal(t, 2, strings.Count(s.log.String(), ann))
	require.Equal(t, 1, strings.Count(s.log.String(), bob))
}

func TestADigestBelongsToAMonitorAndItsPlans(t *testing.T) {
	l := limiter(t, daily(1))
	m, other := watch(t, l, monitor.Config{TopKeys: -1}), watch(t, l, monitor.Config{})
	for _, key := range []string{token, jwt("ann"), "fe80::1%" + token, weir.IDKey(7)} {
		require.Regexp(t, digest, m.KeyName(key))
		require.Equal(t, m.KeyName(key), planOf(t, m, daily(2)).KeyName(key))
		require.NotEqual(t, m.KeyName(key), other.KeyName(key))
	}
	require.Equal(t, "2001:db8::/64", m.KeyName("2001:db8::/64"))
}

// tattler fails with an error that it makes from the key.
type tattler struct {
	weir.Backend
	format string
}

func (b tattler) TakeContext(_ context.Context, key string, _ int64) (weir.Decision, error) {
	return weir.Decision{}, fmt.Errorf(b.format, key)
}

func (b tattler) ResetContext(_ context.Context, key string) error { return fmt.Errorf(b.format, key) }

func (b tattler) UsageContext(_ context.Context, key string) ([]weir.Decision, error) {
	return nil, fmt.Errorf(b.format, key)
}

func TestABackendsErrorDoesNotShowTheKey(t *testing.T) {
	const key = `Authorization=Token token="` + token + `"`
	for format, want := range map[string]string{
		"no access to %s":  "no access to key:",
		"no access to %q;": "no access to ",
	} {
		var log logText
		m := watch(t, tattler{limiter(t, daily(1)), format}, monitor.Config{Logger: log.logger()})
		_, err := m.TakeContext(t.Context(), key, 1)
		require.ErrorContains(t, err, token[:8], "the caller gets the error as it is")
		_, err = m.WaitContext(t.Context(), key, 1)
		require.Error(t, err)
		require.Error(t, m.ResetContext(t.Context(), key))
		require.Equal(t, 3, strings.Count(log.String(), want))
		require.NotContains(t, log.String(), token[:8])

		page := httptest.NewServer(monitor.Handler(m))
		found := lookUp(t, page.URL, key)
		page.Close()
		require.Contains(t, found.Error, want)
		text, err := json.Marshal(found)
		require.NoError(t, err)
		require.NotContains(t, string(text), token[:8])
		require.EqualValues(t, 3, m.Snapshot().Errors, "the lookup's failure is not counted")
	}
}
