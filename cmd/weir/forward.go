package main

import (
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"time"

	"github.com/weir/weir/httplimit"
)

// forwardTo returns a reverse proxy for upstream. It connects directly,
// whatever HTTP_PROXY says, and replaces any forwarding headers a client sent.
// From a trusted proxy it passes on the client's address and scheme.
func forwardTo(upstream *url.URL, addresses *httplimit.IPResolver, logger *log.Logger) http.Handler {
	proxy := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.RawQuery = r.In.URL.RawQuery // with what ReverseProxy could not parse, and dropped
			r.SetURL(upstream)
			r.SetXForwarded()
			client := addresses.Key(r.In.RemoteAddr, r.In.Header[addresses.Header()])
			if client == addresses.Key(r.In.RemoteAddr, nil) {
				return // no trusted proxy has spoken for it
			}
			r.Out.Header.Set("X-Forwarded-For", client)
			if schemes := r.In.Header["X-Forwarded-Proto"]; len(schemes) > 0 && schemes[len(schemes)-1] == "https" {
				r.Out.Header.Set("X-Forwarded-Proto", "https")
			}
		},
		Transport: &http.Transport{
			DialContext:           (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
			TLSHandshakeTimeout:   10 * time.Second,
			ResponseHeaderTimeout: 5 * time.Minute,
			ExpectContinueTimeout: time.Second,
			IdleConnTimeout:       90 * time.Second,
			MaxIdleConnsPerHost:   256,
			ForceAttemptHTTP2:     true,
			DisableCompression:    true, // the encoding is for the client to ask for
		},
		// For responses of known length; others are flushed at every write.
		FlushInterval: 100 * time.Millisecond,
		ErrorLog:      logger,
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Otherwise the server discards the rest of an upload once the answer begins.
		_ = http.NewResponseController(w).EnableFullDuplex() // the server's own writer cannot fail
		if r.Header.Get("Upgrade") == "" {
			proxy.ServeHTTP(w, r)
		} else {
			upgrade(*proxy, w, r)
		}
		// In full duplex, net/http drops a connection whose body ends after its handler has,
		// so read what is left now. A client that expects 100 Continue may never send it.
		if r.Header.Get("Expect") == "" {
			_ = r.Body.Close()
		}
	})
}

// upgrade forwards a request to switch protocols. The middleware merges the quota's headers
// when the connection is hijacked, and a ReverseProxy would add the upstream's only afterwards.
func upgrade(proxy httputil.ReverseProxy, w http.ResponseWriter, r *http.Request) {
	proxy.ModifyResponse = func(res *http.Response) error {
		for name, values := range res.Header {
			if res.StatusCode == http.StatusSwitchingProtocols && strings.Contains(name, "Ratelimit") {
				w.Header()[name] = values
				delete(res.Header, name)
			}
		}
		return nil
	}
	proxy.ServeHTTP(w, r)
}
