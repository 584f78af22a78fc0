package main

import (
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"time"
)

// forwardTo returns a reverse proxy for upstream. It connects directly,
// whatever HTTP_PROXY says, and replaces any forwarding headers a client sent.
func forwardTo(upstream *url.URL, logger *log.Logger) http.Handler {
	return &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(upstream)
			r.SetXForwarded()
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
}
