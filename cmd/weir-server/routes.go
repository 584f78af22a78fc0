package main

import (
	"crypto/subtle"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// This file finds a request's route, and checks that its caller may use it.

//go:embed openapi.yaml
var openAPI string

// A route is one of the JSON API's. It writes the body of its answer and returns the status, or fails.
type route struct {
	answer  func(*server, *exchange) (status int, _ error)
	isAdmin bool
}

var apiRoutes = map[string]route{
	"/v1/take":   {answer: (*server).take},
	"/v1/settle": {answer: (*server).settle},
	"/v1/renew":  {answer: (*server).renew},
	"/v1/usage":  {answer: (*server).usage},
	"/v1/reset":  {answer: (*server).reset, isAdmin: true},
	"/v1/block":  {answer: (*server).block, isAdmin: true},
}

var errNoPolicy = errors.New("this server has no policy's limits; start it with --policy")

// ServeHTTP does without a ServeMux, which would redirect the paths that Envoy's clients put after /auth.
func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	path := r.URL.Path
	switch api, isAPI := apiRoutes[path]; {
	case isAPI:
		s.serveAPI(w, r, api)
	case path == "/auth" || strings.HasPrefix(path, "/auth/"):
		s.serveAuth(w, r)
	case path == "/json":
		s.serveEnvoy(w, r)
	case path == "/healthcheck": // there is always an answer, if only a fallback's
		_, _ = io.WriteString(w, "OK")
	case path == "/metrics":
		s.metrics.ServeHTTP(w, r)
	case path == "/openapi.yaml":
		w.Header().Set("Content-Type", "application/yaml")
		_, _ = io.WriteString(w, openAPI)
	default:
		s.fail(w, http.StatusNotFound, fmt.Errorf("there is no route %.100q; /openapi.yaml lists them", path))
	}
}

func (s *server) serveAPI(w http.ResponseWriter, r *http.Request, api route) {
	switch c := s.credentials.Load(); {
	case s.policy == nil:
		s.fail(w, http.StatusNotFound, errNoPolicy)
	case api.isAdmin && c.adminToken == nil:
		s.fail(w, http.StatusNotFound, errors.New("this route is off; start the server with --admin-token-file"))
	case api.isAdmin && !hasToken(r.Header, c.adminToken):
		s.fail(w, http.StatusUnauthorized, errors.New(`this route needs the admin token; send "Authorization: Bearer TOKEN"`))
	case r.Method != http.MethodPost:
		w.Header().Set("Allow", http.MethodPost)
		s.fail(w, http.StatusMethodNotAllowed, fmt.Errorf("the method is %.20q; use POST", r.Method))
	default:
		s.serveJSON(w, r, api.answer)
	}
}

func (s *server) serveEnvoy(w http.ResponseWriter, r *http.Request) {
	if s.envoy == nil {
		s.fail(w, http.StatusNotFound, errors.New("this server has no rules for Envoy; start it with --envoy-config"))
		return
	}
	s.serveJSON(w, r, (*server).shouldRateLimit)
}

// tokenHeader may have the token in place of Authorization, which at /auth is the client's own.
const tokenHeader = "Weir-Token"

var errNoToken = errors.New(`this server needs a token; send "Authorization: Bearer TOKEN" or "Weir-Token: TOKEN"`)

// isCaller reports whether a request with this header may use the routes other than the admin's.
func (c *credentials) isCaller(h http.Header) bool {
	return c.token == nil || hasToken(h, c.token) || c.adminToken != nil && hasToken(h, c.adminToken)
}

func hasToken(h http.Header, token []byte) bool {
	is := func(given string) bool { return subtle.ConstantTimeCompare([]byte(given), token) == 1 }
	scheme, given, _ := strings.Cut(h.Get("Authorization"), " ")
	return is(h.Get(tokenHeader)) || strings.EqualFold(scheme, "Bearer") && is(strings.TrimLeft(given, " "))
}
