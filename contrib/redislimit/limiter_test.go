package redislimit_test

import (
	"crypto/x509"
	"encoding/pem"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/weirtest"
)

// certificate writes a self-signed certificate and its key to one file.
func certificate(t *testing.T) string {
	web := httptest.NewTLSServer(nil)
	web.Close()
	key, err := x509.MarshalPKCS8PrivateKey(web.TLS.Certificates[0].PrivateKey)
	require.NoError(t, err)
	text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: web.Certificate().Raw}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	path := t.TempDir() + "/tls.pem"
	require.NoError(t, os.WriteFile(path, text, 0o600))
	return path
}

func TestDial(t *testing.T) {
	t.Parallel()
	socket, tlsPort, pem := t.TempDir()+"/s", freePort(t), certificate(t)
	s := startRedis(t, "--requirepass", "hunter2", "--unixsocket", socket,
		"--tls-port", tlsPort, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no")
	c := threePerMinute()
	for i, url := range []string{
		"redis://:hunter2@" + s.addr + "/", "unix://default:hunter2@" + socket, "rediss://:hunter2@127.0.0.1:" + tlsPort + "?skip_verify",
	} {
		l, err := redislimit.Dial(url, c)
		require.NoError(t, err)
		require.EqualValues(t, 2-i, take(t, l, "a", 1).Remaining)
		require.NoError(t, l.Close())
		require.NoError(t, l.Close())
		_, err = l.TakeContext(t.Context(), "a", 1)
		require.ErrorIs(t, err, redislimit.ErrClosed)
	}
	for _, url := range []string{
		"", "redis://:hunter3@" + s.addr, "rediss://:hunter2@127.0.0.1:" + tlsPort, "unix://:hunter2@" + socket + "x",
		"redis://:hunter2%@" + s.addr, "redis://:1/hunter2@" + s.addr, "redis://:1?hunter2@" + s.addr, "hunter2:x@" + s.addr,
	} {
		_, err := redislimit.Dial(url, c)
		require.Error(t, err, url)
		require.NotContains(t, err.Error(), "hunter")
	}
}

func TestBadConfig(t *testing.T) {
	valid := threePerMinute().Rules
	for text, c := range map[string]redislimit.Config{
		"no rules":           {},
		"Prefix is empty":    {Rules: valid},
		"remove one":         {Rules: valid, Prefix: "api", MigrateFrom: "weir", DisableMigration: true},
		"at most 256":        {Rules: valid, Prefix: strings.Repeat("p", 257)},
		"whole microseconds": {Rules: []weir.Rule{weir.FixedWindow(1, 1500*time.Nanosecond)}},
		"at most 10^15":      {Rules: []weir.Rule{weir.TokenBucket(1e9, time.Second, 1e16)}},
		"too fine":           {Rules: []weir.Rule{weir.TokenBucket(7, 100*24*time.Hour+1, 1)}},
	} {
		require.ErrorContains(t, c.Validate(), text)
	}
	_, err := redislimit.NewValkey(nil, threePerMinute())
	require.ErrorContains(t, err, "client is nil")
	_, err = redislimit.NewGoRedis(nil, threePerMinute())
	require.ErrorContains(t, err, "client is nil")
}

func TestLargeRulesAreAccepted(t *testing.T) {
	for _, period := range []time.Duration{time.Second, 24 * time.Hour, 365 * 24 * time.Hour} {
		for _, n := range []int64{1, 7, 1_000_003, 1e9, 9_999_999_967} {
			rules := []weir.Rule{weir.TokenBucket(n, period, n), weir.SlidingWindow(n, period), weir.SlidingLog(n, period)}
			require.NoError(t, redislimit.Config{Prefix: "weir", Rules: rules}.Validate())
		}
	}
}

func TestClockOutOfRange(t *testing.T) {
	t.Parallel()
	clock := new(weirtest.Clock)
	clock.Set(time.Unix(-1, 0))
	_, err := startRedis(t).dial(t, clock, threePerMinute().Rules...).TakeContext(t.Context(), "a", 1)
	require.ErrorContains(t, err, "from 1970")
}
