package redislimit_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/contrib/redislimit"
)

// These are the two hosts that lead to a test's servers.
const byName, byIP = "localhost", "127.0.0.1"

// A trust is the certificates that a client accepts.
type trust struct{ roots *x509.CertPool }

func newTrust() trust { return trust{x509.NewCertPool()} }

// issue writes a trusted certificate for one host, and its key, to one file.
func (tr trust) issue(t *testing.T, host string) string {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: newPrefix()}, NotAfter: time.Now().Add(time.Hour), DNSNames: []string{host}}
	if ip := net.ParseIP(host); ip != nil {
		template.DNSNames, template.IPAddresses = nil, []net.IP{ip}
	}
	signed, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: signed})
	require.True(t, tr.roots.AppendCertsFromPEM(text))
	path := t.TempDir() + "/tls.pem"
	require.NoError(t, os.WriteFile(path, append(text, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})...), 0o600))
	return path
}

func (tr trust) dial(url string) opener {
	return func(c redislimit.Config) (*redislimit.Limiter, error) {
		return redislimit.DialTrusting(tr.roots, url, c)
	}
}

// serveTLS makes a server present a certificate on a further port, which it returns.
func (s *server) serveTLS(t *testing.T, certificate string) (port string) {
	await(t, "a port is free", func() bool {
		port = freePort(t)
		return s.Do(t.Context(), "CONFIG", "SET", "tls-cert-file", certificate, "tls-key-file", certificate, "tls-auth-clients", "no", "tls-port", port).Err() == nil
	})
	return port
}

func TestSentinelAndPrimaryHaveTheirOwnCertificates(t *testing.T) {
	t.Parallel()
	tr, port := newTrust(), freePort(t)
	primary, own := startRedis(t).serveTLS(t, tr.issue(t, byIP)), tr.issue(t, byName)
	startSentinel(t, &server{addr: byIP + ":" + primary}, "", "tls-port "+port, "tls-cert-file "+own, "tls-key-file "+own, "tls-auth-clients no")
	for _, hosts := range []string{byName + ":" + port + "?", startSwitchboard(t, nil).addr + "?addr=" + byName + ":" + port + "&"} {
		take(t, tr.dial("rediss://"+hosts+"master_set=limits").must(t, threePerMinute()), "a", 1)
	}
}

func TestClusterNodesAreVerifiedByTheirOwnNames(t *testing.T) {
	t.Parallel()
	// The seed is reached as what its certificate names. The other node announces a host.
	for name, c := range map[string]struct {
		seed, announced, certified string
		isStranger                 bool
		refusal                    string
	}{
		"a name of its own":            {seed: byIP, announced: byName, certified: byName},
		"an address of its own":        {seed: byName, announced: byIP, certified: byIP},
		"an address, and the seed's":   {seed: byName, announced: byIP, certified: byName},
		"a name, and the seed's":       {seed: byIP, announced: byName, certified: byIP, refusal: "x509: certificate is"},
		"an address, and another name": {seed: byName, announced: byIP, certified: "other.test", refusal: "x509: cannot validate"},
		"an address, and no authority": {seed: byName, announced: byIP, certified: byIP, isStranger: true, refusal: "unknown authority"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			tr := newTrust()
			issuer := tr
			if c.isStranger {
				issuer = newTrust()
			}
			certificates := []string{tr.issue(t, c.seed), issuer.issue(t, c.certified)}
			var ports []string
			nodes := startCluster(t, 2, func(s *server) {
				port := s.serveTLS(t, certificates[len(ports)])
				s.must(t, "CONFIG", "SET", "cluster-announce-port", port, "cluster-preferred-endpoint-type", "hostname",
					"cluster-announce-hostname", []string{c.seed, c.announced}[len(ports)])
				ports = append(ports, port)
			})
			await(t, "the seed knows the other's port", func() bool { return strings.Contains(nodes[0].ClusterNodes(t.Context()).Val(), ":"+ports[1]+"@") })
			config := threePerMinute()
			config.DisableMigration = true
			l := tr.dial("rediss://"+c.seed+":"+ports[0]).must(t, config)
			var err error
			for i := 0; err == nil && nodes[1].DBSize(t.Context()).Val() == 0; i++ {
				_, err = l.TakeContext(t.Context(), strconv.Itoa(i), 1)
			}
			if c.refusal == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, c.refusal)
			}
		})
	}
}
