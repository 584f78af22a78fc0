package redislimit

import (
	"crypto/x509"

	"github.com/weir/weir"
)

// StoredName returns the name under which the server stores a key.
func StoredName(prefix, key string) string {
	name, _ := (&family{prefix: prefix}).names(key)
	return name
}

// PairingLua is the start of a script that can call parseShape and newPairing.
var PairingLua = joinLua("head", "pairing")

// Shape returns what a record says of a rule.
func Shape(r weir.Rule) string {
	s := shapeOf(r)
	return string(s[:])
}

// PairRules is what the script's pairing must agree with.
func PairRules(from, to []weir.Rule) []int {
	return pairStored(new(family).storeAs(from), new(family).storeAs(to), namesAgree)
}

// Addresses returns those that Dial would start from.
func Addresses(url string) ([]string, error) {
	t, err := parseURL(url)
	return t.option.InitAddress, err
}

// DialTrusting is Dial with other authorities than the system's.
func DialTrusting(roots *x509.CertPool, url string, c Config) (*Limiter, error) {
	t, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	t.option.TLSConfig.RootCAs = roots
	return dial(t, c)
}

// OutdateEviction makes the next call with a quota read the servers' settings again.
func OutdateEviction(l *Limiter) { l.conn.eviction.latest.Load().outdate() }

// OutdateSearch makes the next call search for layout 1 again.
func OutdateSearch(l *Limiter) { l.old.verdicts.latest.Load().outdate() }
