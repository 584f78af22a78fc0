package httplimit

import (
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/weir/weir/internal/clientkey"
)

// ExemptConfig lists the requests that are not to be limited. The zero value lists none.
type ExemptConfig struct {
	// Preflights exempts CORS preflights: OPTIONS requests with Origin,
	// Access-Control-Request-Method and no body.
	Preflights bool
	// Paths exempts each path and those below it: "/health" covers "/health/db", but not
	// "/healthy". A path that a server might read as another, such as "/health/../api",
	// is never exempt.
	Paths []string
	// Addresses exempts clients by address, or by a network such as "10.0.0.0/8".
	Addresses []string
	// IP says how to find a client's address. Behind a proxy, give the same as to
	// [ClientIP]. A request whose forwarding header cannot be read is not exempt, nor,
	// if no proxy is trusted, is one that a local proxy has forwarded.
	IP IPConfig
}

// Exempt returns a function for [Config].Exempt, or an error that names what is wrong
// with c.
func Exempt(c ExemptConfig) (func(*http.Request) bool, error) {
	resolver, err := NewIPResolver(c.IP)
	if err != nil {
		return nil, err
	}
	e := &exemptions{preflights: c.Preflights, resolver: resolver}
	for _, path := range c.Paths {
		u, err := url.ParseRequestURI(path)
		if err != nil || path[0] != '/' || strings.ContainsAny(path, "?*") || isAmbiguous(u.Path) {
			return nil, fmt.Errorf("httplimit: exempt path %.100q is not valid; write the start of a URL's path, such as /health, without a query or wildcard", path)
		}
		e.paths = append(e.paths, u.EscapedPath())
	}
	for _, text := range c.Addresses {
		network, ok := clientkey.ParseNetwork(strings.TrimSpace(text))
		if !ok {
			return nil, fmt.Errorf("httplimit: exempt address %.100q is not valid; use an address, or a network such as 10.0.0.0/8", text)
		}
		e.networks = append(e.networks, network)
	}
	return func(r *http.Request) bool { return e.coversPreflight(r) || e.coversPath(r.URL) || e.coversClient(r) }, nil
}

type exemptions struct {
	preflights bool
	paths      []string // escaped
	networks   []netip.Prefix
	resolver   *IPResolver
}

func (e *exemptions) coversPreflight(r *http.Request) bool {
	return e.preflights && r.Method == http.MethodOptions && r.ContentLength == 0 &&
		r.Header.Get("Origin") != "" && r.Header.Get("Access-Control-Request-Method") != ""
}

func (e *exemptions) coversPath(u *url.URL) bool {
	if len(e.paths) == 0 {
		return false
	}
	escaped := u.EscapedPath()
	if escaped != u.RawPath && strings.Contains(strings.ToUpper(u.RawPath), "%2F") {
		return false // the path has a byte such as "|", so EscapedPath has made that a slash
	}
	return slices.ContainsFunc(e.paths, func(path string) bool {
		rest, ok := strings.CutPrefix(escaped, path)
		return ok && (rest == "" || rest[0] == '/' || strings.HasSuffix(path, "/"))
	}) && !isAmbiguous(u.Path)
}

// isAmbiguous reports whether some server could take a decoded path to lead upwards: by
// "..", by "..;" as Tomcat does, by a backslash as on Windows, or by decoding it again.
func isAmbiguous(path string) bool {
	return strings.Contains(path, "/..") || strings.ContainsAny(path, `\%`)
}

func (e *exemptions) coversClient(r *http.Request) bool {
	if len(e.networks) == 0 {
		return false
	}
	if e.resolver.trustsNone() && clientkey.IsLocal(clientkey.Peer(r.RemoteAddr).Addr) && (*caller)(r).Forwards() {
		return false // the address is a proxy's, and would exempt everyone behind it
	}
	client, certain := e.resolver.client(r.RemoteAddr, r.Header[e.resolver.header])
	return certain && slices.ContainsFunc(e.networks, func(network netip.Prefix) bool {
		return network.Contains(client.Addr) || network.Contains(clientkey.Addr(client.Addr))
	})
}
