package main

import (
	"errors"
	"net/http"
	"net/url"
	"strconv"
	"strings"
)

// This file adapts forward authentication to the gateways that ask in their own way.

var errGatewayToken = errors.New("a call to /auth had no valid token; have the gateway send the one in --token-file as Weir-Token")

// serveAuth answers a gateway's question about a client's request.
func (s *server) serveAuth(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Weir-Gateway") == "nginx" {
		w = &nginxWriter{ResponseWriter: w}
		defer joinLines(w.Header()) // of an allowed request, whose answer is sent only after this returns
	}
	switch path := strings.TrimPrefix(r.URL.Path, "/auth"); {
	case s.policy == nil:
		s.fail(w, http.StatusNotFound, errNoPolicy)
	case !s.credentials.Load().isCaller(r.Header):
		s.report(errGatewayToken) // a gateway may hide the answer, as nginx does
		s.fail(w, http.StatusUnauthorized, errNoToken)
	case path == "":
		s.auth.ServeHTTP(w, r)
	default:
		// Envoy asks with the client's own method, host and path, so these headers could only be the client's.
		r = r.Clone(r.Context())
		r.URL = &url.URL{Path: path}
		for _, name := range []string{"X-Forwarded-Method", "X-Forwarded-Host", "X-Forwarded-Uri"} {
			delete(r.Header, name)
		}
		s.auth.ServeHTTP(w, r)
	}
}

// An nginxWriter sends every refusal as 403, with its real status in a header, since auth_request
// turns other statuses into 500. It drops the body, after which nginx would close the connection.
type nginxWriter struct {
	http.ResponseWriter
}

func (w *nginxWriter) WriteHeader(status int) {
	w.Header().Set("Weir-Status", strconv.Itoa(status))
	w.ResponseWriter.WriteHeader(http.StatusForbidden)
}

func (w *nginxWriter) Write(body []byte) (int, error) { return len(body), nil }

// joinLines gives each header one line, since nginx before 1.23 reads only the first of several.
func joinLines(h http.Header) {
	for name, lines := range h {
		if len(lines) > 1 {
			h[name] = []string{strings.Join(lines, ", ")}
		}
	}
}
