package main

import (
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"time"
)

// forwardTo returns a reverse proxy for upstream. It connects directly,
// whatever HTTP_PROXY says, and replaces any forwarding headers a client sent.
// From a trusted proxy it passes on the client's address and scheme, and the headers of attributes.
func forwardTo(upstream *url.URL, inForce func() *trust, logger *log.Logger) http.Handler {
	proxy := httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			t := inForce()
			t.screen(r.Out.Header, t.addresses.Trusts(r.In.RemoteAddr))
			r.Out.URL.RawQuery = r.In.URL.RawQuery // with what ReverseProxy could not parse, and dropped
			keepEscapes(r.Out.URL)
			r.SetURL(upstream)
			r.SetXForwarded()
			if r.Out.Trailer != nil && r.Out.Body != nil {
				t.screen(r.Out.Trailer, false)
				r.Out.Body = trailedBody{r.Out.Body, r.In.Trailer, r.Out.Trailer, t}
			}
			client := t.addresses.Key(r.In.RemoteAddr, r.In.Header[t.addresses.Header()])
			if client == t.addresses.Key(r.In.RemoteAddr, nil) {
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
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			logger.Printf("http: proxy error: %v", err)
			w.Header().Set("Content-Length", "0") // so that a flush completes the answer
			w.WriteHeader(http.StatusBadGateway)
		},
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Otherwise the server discards the rest of an upload once the answer begins.
		_ = http.NewResponseController(w).EnableFullDuplex() // the server's own writer cannot fail
		own := proxy
		own.ModifyResponse = func(res *http.Response) error { prepare(w.Header(), res); return nil }
		own.ServeHTTP(w, r)
		// In full duplex, net/http drops a connection whose body ends after its handler has,
		// so read what is left now. A client that expects 100 Continue may never send it.
		if r.ContentLength != 0 && r.Header.Get("Expect") == "" {
			if r.Header.Get("Upgrade") == "" { // or else the connection may have been hijacked
				_ = http.NewResponseController(w).Flush() // the answer need not wait for that
			}
			_ = r.Body.Close()
		}
	})
}

// A trailedBody copies a request's trailer, whose values are known only at the body's end.
type trailedBody struct {
	io.ReadCloser
	from, to http.Header
	trust    *trust
}

func (b trailedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		maps.Copy(b.to, b.from)
		b.trust.screen(b.to, false) // no attribute is read from a trailer
	}
	return n, err
}

// keepEscapes escapes the bytes that a client should have, such as "|". A path that has any
// would be encoded afresh, and "%2F" would become a slash.
func keepEscapes(u *url.URL) {
	if u.RawPath != "" && u.RawPath != u.EscapedPath() {
		u.RawPath = strings.ReplaceAll((&url.URL{Path: u.RawPath}).EscapedPath(), "%25", "%")
	}
}

// prepare readies the client's header for the upstream's to be added to it.
func prepare(h http.Header, res *http.Response) {
	h["Content-Type"] = nil // or else net/http guesses one, if the upstream gives none
	if res.StatusCode != http.StatusSwitchingProtocols {
		return
	}
	// The quota's headers are merged when the connection is hijacked, which comes first.
	for name, values := range res.Header {
		if strings.Contains(name, "Ratelimit") {
			h[name] = values
			delete(res.Header, name)
		}
	}
}
