package redislimit

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/netip"
)

// tlsFor returns the settings for the node at an address, given those for the URL's host.
//
// A node that has a name must prove that name. One that has only an IP address may prove
// either that or the URL's host, since managed services announce bare addresses and give
// every node the certificate of the service.
func tlsFor(address string, seed *tls.Config) *tls.Config {
	host, _, _ := net.SplitHostPort(address) // the dial reports a bad one
	config := seed.Clone()
	ip, err := netip.ParseAddr(host)
	if err != nil {
		config.ServerName = host
		return config
	}
	if seed.InsecureSkipVerify {
		return config
	}
	// The usual verification takes only one name, so this takes its place.
	config.InsecureSkipVerify = true
	config.VerifyConnection = func(state tls.ConnectionState) error {
		leaf := state.PeerCertificates[0] // a client's handshake fails without one
		options := x509.VerifyOptions{DNSName: ip.WithZone("").String(), Roots: seed.RootCAs, Intermediates: x509.NewCertPool()}
		if leaf.VerifyHostname(seed.ServerName) == nil {
			options.DNSName = seed.ServerName
		}
		for _, issuer := range state.PeerCertificates[1:] {
			options.Intermediates.AddCert(issuer)
		}
		if _, err := leaf.Verify(options); err != nil {
			return &tls.CertificateVerificationError{UnverifiedCertificates: state.PeerCertificates, Err: err}
		}
		return nil
	}
	return config
}
