package main

import (
	"log"
	"net/http"
	"net/netip"
	"slices"
	"sync/atomic"
)

// addressHeaders are those, besides Forwarded and X-Forwarded-For, from which common servers
// and frameworks take a client's address.
var addressHeaders = []string{"X-Real-Ip", "True-Client-Ip", "X-Client-Ip", "Client-Ip", "X-Cluster-Client-Ip"}

// reportUntrustedProxy logs the first request that a local peer forwards without being
// trusted. Such a peer is most likely the operator's own proxy.
func (c clients) reportUntrustedProxy(next http.Handler, logger *log.Logger) http.Handler {
	headers := append([]string{"X-Forwarded-For", "Forwarded"}, addressHeaders...)
	var reported atomic.Bool
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !reported.Load() {
			i := slices.IndexFunc(headers, func(name string) bool { return r.Header[name] != nil })
			if i >= 0 && c.isUntrustedLocal(r.RemoteAddr) && !reported.Swap(true) {
				peer, remedy := c.addresses.Key(r.RemoteAddr, nil), ""
				if i > 0 {
					remedy = " --client-ip-header " + headers[i]
				}
				logger.Printf("%s sends %s but is not trusted, so all its clients count as that one address; if it is your proxy, add --trusted-proxy %[1]s%[3]s",
					peer, headers[i], remedy)
			}
		}
		next.ServeHTTP(w, r)
	})
}

func (c clients) isUntrustedLocal(remoteAddr string) bool {
	peer, err := netip.ParseAddrPort(remoteAddr)
	if err != nil || !peer.Addr().IsLoopback() && !peer.Addr().IsPrivate() {
		return false
	}
	// Only a trusted peer can make the resolver answer with another address than its own.
	const elsewhere = "192.0.2.1"
	line := elsewhere
	if c.addresses.Header() == "Forwarded" {
		line = "for=" + elsewhere
	}
	return c.addresses.Key(remoteAddr, []string{line}) != elsewhere
}
