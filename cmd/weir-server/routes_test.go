package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	grpccredentials "google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

func TestWhoMayUseEachRoute(t *testing.T) {
	r := newRig(t, "--policy", examplePolicy, "--envoy-config", exampleEnvoy,
		"--token-file", file(t, "\ufeffcaller\r\n"), "--admin-token-file", file(t, "root"))
	clients := []client{
		r.client, r.with("Authorization", "Bearer calle"), r.with("Authorization", "Basic caller"), r.with(tokenHeader, ""),
		r.with("Authorization", "Bearer caller"), r.with(tokenHeader, "caller"),
		r.with("Authorization", "Bearer root"),
	}
	const anyone, callers, admin = 0, 4, 6 // the first client that may
	for path, c := range map[string]struct {
		body  string
		first int
	}{
		"/healthcheck": {"", anyone}, "/metrics": {"", anyone}, "/openapi.yaml": {"", anyone},
		"/auth": {"", callers}, "/auth/../v1/reset": {"", callers}, "/json": {edgeCall, callers},
		"/v1/take": {`{"attributes":` + acme + `}`, callers}, "/v1/usage": {`{}`, callers},
		"/v1/reset": {`{"attributes": {"tenant": "b"}}`, admin}, "/v1/block": {`{"attributes": {"tenant": "b"}, "duration": 1}`, admin},
	} {
		for i, from := range clients {
			want := map[bool]int{true: http.StatusOK, false: http.StatusUnauthorized}[i >= c.first]
			assert.Equal(t, want, from.post(path, c.body).status, "client %d at %s", i, path)
		}
	}
	assert.Equal(t, http.StatusUnauthorized, r.settle("x", "{}").status)
	assert.EqualValues(t, len(clients)-callers, clients[admin].used(acme)[0])

	service := rls.NewRateLimitServiceClient(dial(t, r.grpcAddr))
	for pair, want := range map[[2]string]codes.Code{
		{"other", "caller"}: codes.Unauthenticated, {"authorization", "Bearer x"}: codes.Unauthenticated,
		{"authorization", "Bearer caller"}: codes.OK, {"weir-token", "caller"}: codes.OK,
	} {
		_, err := service.ShouldRateLimit(metadata.AppendToOutgoingContext(t.Context(), pair[:]...), parseCall(t, edgeCall))
		assert.Equal(t, want, status.Code(err), pair)
	}
}

func TestAGatewayWithTheWrongTokenIsLogged(t *testing.T) {
	var log strings.Builder
	s := newRig(t, "--policy", examplePolicy, "--token-file", file(t, "right")).server
	s.logger = slog.New(slog.NewTextHandler(&log, nil))
	question := httptest.NewRequest(http.MethodGet, "/auth", nil)
	question.Header.Set(tokenHeader, "mistyped")
	for range 100 {
		s.ServeHTTP(httptest.NewRecorder(), question)
	}
	assert.Contains(t, log.String(), "--token-file")
	assert.NotContains(t, log.String(), "mistyped")
	assert.Less(t, strings.Count(log.String(), "\n"), 50, "a flood must not fill the log")
}

func TestRoutesThatAreOff(t *testing.T) {
	withPolicy, withEnvoy := newRig(t, "--policy", examplePolicy), newRig(t, "--envoy-config", exampleEnvoy)
	for want, answer := range map[string]reply{
		"--admin-token-file":  withPolicy.with("Authorization", "Bearer ").post("/v1/reset", `{"attributes":`+acme+`}`),
		"--envoy-config":      withPolicy.post("/json", edgeCall),
		"--policy":            withEnvoy.take(acme),
		"no policy's limits":  withEnvoy.get("/auth"),
		"/openapi.yaml lists": withPolicy.get("/authx"),
	} {
		assert.Equal(t, http.StatusNotFound, answer.status, want)
		assert.Contains(t, answer.Error, want)
	}
	assert.Equal(t, http.StatusMethodNotAllowed, withPolicy.do(http.MethodGet, "/v1/take", `{"attributes":`+acme+`}`).status)
	assert.Equal(t, http.StatusForbidden, withPolicy.with("Sec-Fetch-Site", "cross-site").take(acme).status)
	assert.Equal(t, []int64{0, 0, 0, 0}, withPolicy.used(acme))
}

func TestEnvoyAsksWithTheClientsOwnRequest(t *testing.T) {
	r := newRig(t, "--policy", file(t, `
trusted_proxies: 127.0.0.1
limits: [{name: login, match: {method: PUT, host: 127.0.0.1, path: /login}, key: ip, rules: 1/day}]`), "--headers", "legacy")
	envoy := r.with("X-Forwarded-For", "192.0.2.1").with("X-Forwarded-Uri", "/").with("X-Forwarded-Method", "GET").with("X-Forwarded-Host", "other")
	first := envoy.do(http.MethodPut, "/auth/login?a=b", "")
	assert.Equal(t, http.StatusOK, first.status)
	assert.Equal(t, "0", first.header.Get("X-RateLimit-Remaining"))
	for _, path := range []string{"/auth/login", "/auth//login", "/auth/../../login"} {
		assert.Equal(t, http.StatusTooManyRequests, envoy.do(http.MethodPut, path, "").status, path)
	}
	assert.Equal(t, http.StatusOK, envoy.get("/auth/login").status)
	assert.Equal(t, []int64{1}, r.used(`{"ip": "192.0.2.1", "method": "PUT", "host": "127.0.0.1", "path": "/login"}`))
}

// loopbackCertificate writes a certificate for 127.0.0.1 and its key, and returns their paths.
func loopbackCertificate(t *testing.T) (cert, key string, trusting *tls.Config) {
	source := httptest.NewTLSServer(nil)
	defer source.Close()
	private, err := x509.MarshalPKCS8PrivateKey(source.TLS.Certificates[0].PrivateKey)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(source.Certificate())
	encode := func(kind string, der []byte) string {
		return file(t, string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})))
	}
	return encode("CERTIFICATE", source.Certificate().Raw), encode("PRIVATE KEY", private), &tls.Config{RootCAs: roots}
}

func TestTLSCoversBothAddresses(t *testing.T) {
	cert, key, trusting := loopbackCertificate(t)
	r := newRig(t, "--envoy-config", exampleEnvoy, "--tls-cert", cert, "--tls-key", key)
	assert.Equal(t, http.StatusBadRequest, r.post("/json", edgeCall).status)
	_, err := rls.NewRateLimitServiceClient(dial(t, r.grpcAddr)).ShouldRateLimit(t.Context(), parseCall(t, edgeCall))
	assert.Equal(t, codes.Unavailable, status.Code(err))

	r.url, r.http.Transport.(*http.Transport).TLSClientConfig = "https"+r.url[len("http"):], trusting
	assert.Contains(t, r.post("/json", edgeCall).text, `"limitRemaining":99`)
	conn := dial(t, r.grpcAddr, grpc.WithTransportCredentials(grpccredentials.NewTLS(trusting)))
	answer, err := rls.NewRateLimitServiceClient(conn).ShouldRateLimit(t.Context(), parseCall(t, edgeCall))
	require.NoError(t, err)
	assert.EqualValues(t, 98, answer.GetStatuses()[0].GetLimitRemaining())
}
