package httplimit_test

import (
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/httplimit"
)

const (
	xff      = "X-Forwarded-For"
	balancer = "198.51.100.1:4000"
)

func keyBehindProxy(t *testing.T, header, peer string, lines ...string) string {
	t.Helper()
	key, err := httplimit.ClientIP(httplimit.IPConfig{TrustedProxies: []string{"198.51.100.0/24", "unix", "fe80::1", "::ffff:10.0.0.0/104"}, Header: header})
	require.NoError(t, err)
	r := &http.Request{RemoteAddr: peer, Header: http.Header{}}
	for _, line := range lines {
		r.Header.Add(header, line)
	}
	got, err := key(r)
	require.NoError(t, err)
	return got
}

func TestRightmostUntrustedEntryIsTheClient(t *testing.T) {
	assert.Equal(t, "203.0.113.7", keyBehindProxy(t, xff, balancer, "192.0.2.9, 203.0.113.7"))
	assert.Equal(t, "203.0.113.50", keyBehindProxy(t, xff, "203.0.113.50:1", "192.0.2.9, 203.0.113.7"))
}

func TestEveryHeaderLineIsRead(t *testing.T) {
	assert.Equal(t, "203.0.113.7", keyBehindProxy(t, xff, balancer, "192.0.2.9", "203.0.113.7"))
	assert.Equal(t, "203.0.113.7", keyBehindProxy(t, xff, balancer, "192.0.2.9,203.0.113.7", "", "198.51.100.2"))
}

func TestPortsAreDropped(t *testing.T) {
	for entry, want := range map[string]string{"203.0.113.7:5001": "203.0.113.7", "203.0.113.7:5002": "203.0.113.7", "[2001:db8::1]:443": "2001:db8::/64"} {
		assert.Equal(t, want, keyBehindProxy(t, xff, balancer, entry))
	}
}

func TestIPv6NetworkSharesABudget(t *testing.T) {
	l, _ := limiterOf(t, "1/60s fixed")
	h := limited(t, httplimit.Config{Backend: l})
	assert.Equal(t, http.StatusOK, record(h, "[2001:db8:0:1::1]:1", "/").Code)
	assert.Equal(t, http.StatusTooManyRequests, record(h, "[2001:DB8:0:1::2]:1", "/").Code)
	assert.Equal(t, http.StatusOK, record(h, "[2001:db8:0:2::1]:1", "/").Code)

	for bits, want := range map[int]string{48: "2001:db8:1::/48", 128: "2001:db8:1:2::3"} {
		p, err := httplimit.NewIPResolver(httplimit.IPConfig{IPv6Prefix: bits})
		require.NoError(t, err)
		assert.Equal(t, want, p.Key("[2001:db8:1:2::3%eth0]:1", nil))
	}
}

func TestClientsBehindNAT64KeepTheirIPv4Keys(t *testing.T) {
	assert.Equal(t, "192.0.2.1", keyBehindProxy(t, xff, "[64:ff9b::192.0.2.1]:1"))
	assert.Equal(t, "203.0.113.9", keyBehindProxy(t, xff, balancer, "64:ff9b::cb00:7109"))
	assert.Equal(t, "198.51.100.1", keyBehindProxy(t, xff, "[64:ff9b::198.51.100.1]:1", "192.0.2.9"), "it is not the trusted proxy")
}

func TestForwardingHeaders(t *testing.T) {
	for _, c := range []struct{ header, peer, line, want string }{
		{xff, balancer, "::ffff:203.0.113.7", "203.0.113.7"},
		{xff, "[::ffff:198.51.100.1]:1", "203.0.113.7, ::ffff:198.51.100.2", "203.0.113.7"},
		{xff, "[fe80::1%eth0]:1", "203.0.113.7, 10.1.1.1", "203.0.113.7"},
		{xff, "@", "203.0.113.7, unix:", "203.0.113.7"},
		{xff, "pipe", "203.0.113.7", "unknown"},
		{xff, balancer, "", "198.51.100.1"},
		{xff, balancer, "198.51.100.3,\t198.51.100.2,", "198.51.100.3"},
		{xff, balancer, "192.0.2.9, unknown, 198.51.100.2", "198.51.100.2"},
		{xff, balancer, "192.0.2.9, 203.0.113.7:x", "198.51.100.1"},
		{xff, balancer, strings.Repeat("x", 1<<20) + ",203.0.113.7", "203.0.113.7"},
		{xff, balancer, "192.0.2.9" + strings.Repeat(",198.51.100.2", 63), "192.0.2.9"},
		{xff, balancer, "192.0.2.9" + strings.Repeat(",198.51.100.2", 64), "198.51.100.2"},
		{xff, balancer, "192.0.2.9" + strings.Repeat(",", 100), "198.51.100.1"},
		{xff, balancer, "x192.0.2.9" + strings.Repeat(" ", 4096-9), "198.51.100.1"},
		{"forwarded", balancer, `for=192.0.2.9, For="[2001:db8::1]:80";proto=https`, "2001:db8::/64"},
		{"Forwarded", balancer, `for="192.0.2.9, for=203.0.113.7`, "203.0.113.7"},
		{"Forwarded", balancer, `for="203.0.113.7:_p";host="a\",for=192.0.2.9;\\", for=198.51.100.2`, "203.0.113.7"},
		{"Forwarded", balancer, `for=192.0.2.9, for=_hidden`, "198.51.100.1"},
		{"Forwarded", balancer, `for=192.0.2.9, proto=https`, "198.51.100.1"},
		{"Forwarded", balancer, `for=203.0.113.7;for=192.0.2.9`, "198.51.100.1"},
		{"Forwarded", balancer, `host=";for=192.0.2.9`, "198.51.100.1"},
		{"X-Real-IP", balancer, "203.0.113.7", "203.0.113.7"},
		{"X-Real-IP", balancer, "192.0.2.9, 198.51.100.2", "198.51.100.2"},
		{"CF-Connecting-IP", "203.0.113.50:1", "192.0.2.9", "203.0.113.50"},
	} {
		assert.Equal(t, c.want, keyBehindProxy(t, c.header, c.peer, c.line), "%s from %s: %.80s", c.header, c.peer, c.line)
	}
	assert.Equal(t, "unix", new(httplimit.IPResolver).Key("@", []string{"192.0.2.9"}))
}

func TestBadIPConfig(t *testing.T) {
	for want, c := range map[string]httplimit.IPConfig{
		"IPv6Prefix is 129": {IPv6Prefix: 129},
		`"X Real"`:          {Header: "X Real"},
		`"10.0.0.0/33"`:     {TrustedProxies: []string{"10.0.0.0/33"}},
		`proxy ""`:          {TrustedProxies: []string{""}},
	} {
		_, err := httplimit.ClientIP(c)
		require.ErrorContains(t, err, want)
	}
}

// Whatever a client sends, the key is canonical, and the entry that a trusted
// proxy adds after it decides.
func FuzzClientIP(f *testing.F) {
	for _, seed := range []string{"", "192.0.2.9, [::1]:80", `for="`, `for="[fe80::1%a]:_x";by="\"", for=unix:`, "::ffff:1.2.3.4,,", "0.10.200.255", "1.2.3.04:1", "1.2.3.256:1", "1.2.3.4294967297:1", "1.2.3:1"} {
		f.Add(balancer, seed)
		f.Add(seed, seed)
	}
	f.Fuzz(func(t *testing.T, peer, sent string) {
		direct, _ := httplimit.RemoteIP(&http.Request{RemoteAddr: peer})
		require.Equal(t, keyBehindProxy(t, xff, peer), direct)
		for header, added := range map[string]string{xff: "203.0.113.7", "X-Real-IP": "203.0.113.7", "Forwarded": `for="203.0.113.7:1";host="a,b"`} {
			require.Equal(t, "203.0.113.7", keyBehindProxy(t, header, balancer, sent+", "+added))
			require.Equal(t, "203.0.113.7", keyBehindProxy(t, header, balancer, sent, added))
			require.Equal(t, "203.0.113.50", keyBehindProxy(t, header, "203.0.113.50:1", sent))

			key := keyBehindProxy(t, header, peer, sent)
			if addr, err := netip.ParseAddr(sent); err == nil && addr.Is4() && header == xff && peer == balancer {
				require.Equal(t, sent, key)
			}
			if network, err := netip.ParsePrefix(key); err == nil {
				require.Equal(t, netip.PrefixFrom(network.Addr(), 64).Masked().String(), key)
			} else if key != "unix" && key != "unknown" {
				require.Equal(t, netip.AddrFrom4(netip.MustParseAddr(key).As4()).String(), key)
			}
		}
	})
}
