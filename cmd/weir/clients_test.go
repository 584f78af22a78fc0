package main

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestWhichRequestsShareABudget(t *testing.T) {
	const trust = "--trusted-proxy 10.0.0.0/8,::1 --trusted-proxy 127.0.0.1 "
	const forwarded = "/ X-Forwarded-For "
	for _, c := range []struct {
		flags, first, second string // a request is a path, then headers' names and values
		shared               bool
	}{
		{"", "/a X-Forwarded-For 192.0.2.1", "/b X-Forwarded-For 192.0.2.2", true},
		{"--trusted-proxy 10.0.0.0/8", forwarded + "192.0.2.1", forwarded + "192.0.2.2", true},
		{trust, forwarded + "192.0.2.1,10.0.0.1", forwarded + "192.0.2.2,10.0.0.1", false},
		{trust + "--client-ip-header x-real-ip", "/ X-Real-IP 192.0.2.1", "/ X-Real-IP 192.0.2.2", false},
		{trust + "--client-ip-header x-real-ip", forwarded + "192.0.2.1", forwarded + "192.0.2.2", true},
		{trust, forwarded + "2001:db8::1", forwarded + "2001:db8::2", true},
		{trust + "--ipv6-prefix 128", forwarded + "2001:db8::1", forwarded + "2001:db8::2", false},
		{"--key path", "/a", "/b", false},
		{"--key path", "/a", "/a/?q", true},
		{"--key IP,user-agent", "/ User-Agent a", "/ User-Agent b", false},
		{trust + "--key ip,path", forwarded + "192.0.2.1", forwarded + "192.0.2.2", false},
		{"--key header:x-api-key", "/ X-Api-Key a", "/ X-Api-Key b", false},
		{"--key header:x-api-key", "/", "/", true},
		{trust + "--key header:x-api-key", forwarded + "192.0.2.1", forwarded + "192.0.2.2", false},
		{trust + "--key header:x-api-key", forwarded + "192.0.2.1 X-Api-Key a", forwarded + "192.0.2.2 X-Api-Key a", true},
	} {
		base, _ := startProxy(t, strings.Fields("--rule 1/day,token "+c.flags)...)
		denied := func(request string) bool {
			words, header := strings.Fields(request), http.Header{}
			for i := 1; i < len(words); i += 2 {
				header.Set(words[i], words[i+1])
			}
			status, _, _ := fetchWith(t, base+words[0], header)
			return status == http.StatusTooManyRequests
		}
		assert.False(t, denied(c.first), c)
		assert.Equal(t, c.shared, denied(c.second), c)
	}
}

func TestUpstreamHearsOnlyWhatIsTrusted(t *testing.T) {
	upstream := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		printf(w, "%s %s %s", r.Header["X-Forwarded-For"], r.Header["X-Forwarded-Proto"], r.Header["X-Forwarded-Host"])
	})
	for trusted, want := range map[string]string{
		"127.0.0.1": "[2001:db8::1] [https] [shop.example]",
		"10.0.0.1":  "[127.0.0.1] [http] [shop.example]",
	} {
		base, _ := startProxy(t, "--rule", "1/day token", "--upstream", upstream, "--trusted-proxy", trusted)
		_, _, body := fetchWith(t, base, http.Header{
			"Host":              {"shop.example"},
			"X-Forwarded-For":   {"192.0.2.1, 2001:db8::1"},
			"X-Forwarded-Proto": {"https"},
			"X-Forwarded-Host":  {"forged.example"},
		})
		assert.Equal(t, want, body)
	}
}

func TestABanNeedsAKeyThatTellsClientsApart(t *testing.T) {
	for key, want := range map[string]int{"path": 2, "User-Agent": 2, "header:Host": 2, "path, user-agent": 2, "ip": 0, "path,ip": 0, "header:X-Key,path": 0} {
		status, _, stderr := runOnce("proxy", "--listen", "127.0.0.1:0", "--rule", "1/s", "--ban", "1h", "--key", key)
		assert.Equal(t, want, status, key)
		assert.Equal(t, want != 0, strings.Contains(stderr, "write --key ip,"+key), stderr)
	}
}
