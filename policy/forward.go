package policy

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

// ForwardAuth returns a handler for a gateway that asks whether a request may pass. It answers as
// [Policy.Middleware] does, with an empty 200 OK for a request that may.
//
// A trusted proxy describes the client's request in X-Forwarded-Method, X-Forwarded-Host and
// X-Forwarded-Uri. Where it does not, and from any other peer, the question stands for the request.
// A gateway never says when a request ends, so concurrency rules do not apply.
func (p *Policy) ForwardAuth(c httplimit.Config) (http.Handler, error) {
	warn := sync.OnceFunc(func() {
		p.options.report(errors.New("a peer that is not trusted has sent X-Forwarded-Uri, which was ignored; if it is your gateway, add it to trusted_proxies"))
	})
	limited, err := p.middleware(c, func(r *http.Request) (_ []weir.Claim, err error) {
		if p.table.Load().addresses.Trusts(r.RemoteAddr) {
			if r, err = forwarded(r); err != nil {
				return nil, err
			}
		} else if len(r.Header[forwardedURI]) > 0 {
			warn()
		}
		claims, err := p.claimHTTP(r, nil)
		return slices.DeleteFunc(claims, isPlace), err
	})
	if err != nil {
		return nil, err
	}
	return limited(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})), nil
}

const forwardedURI = "X-Forwarded-Uri"

// forwarded returns the request that a trusted proxy asks about.
func forwarded(question *http.Request) (_ *http.Request, err error) {
	r := *question
	// A proxy that adds its line to the client's puts it last.
	if lines := r.Header["X-Forwarded-Method"]; len(lines) > 0 {
		r.Method = lines[len(lines)-1]
	}
	if lines := r.Header["X-Forwarded-Host"]; len(lines) > 0 {
		r.Host = lines[len(lines)-1]
	}
	if lines := r.Header[forwardedURI]; len(lines) > 0 {
		uri := lines[len(lines)-1]
		// nginx routes /a#/../b as /a, but passes it on whole, to a server that may take it for /b.
		if path, _, _ := strings.Cut(uri, "?"); strings.Contains(path, "#") {
			return nil, fmt.Errorf("%w: the path in %s is %.100q; send it without a fragment", ErrAttributes, forwardedURI, path)
		}
		if r.URL, err = url.ParseRequestURI(uri); err != nil {
			return nil, fmt.Errorf("%w: %s is not a request's path: %.100w", ErrAttributes, forwardedURI, errors.Unwrap(err))
		}
	}
	return &r, nil
}

// isPlace reports whether one of a policy's claims is on a concurrency rule.
func isPlace(c weir.Claim) bool { return c.Backend.(*Backend).part.concurrent }
