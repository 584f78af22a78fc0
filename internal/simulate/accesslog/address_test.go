package accesslog

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var clientKeys = map[string]string{
	"1.2.3.4:80": "1.2.3.4", "::ffff:1.2.3.4": "1.2.3.4", "[::FFFF:102:304]:80": "1.2.3.4", "9.9.9.9, 1.2.3.4": "1.2.3.4",
	"2001:DB8::1": "2001:db8::/64", "2001:0db8:0:0:1:2:3:4": "2001:db8::/64", "[2001:db8::2%eth0]:443": "2001:db8::/64",
	"user:42": "user:42",
}

func TestSpellingsOfAnAddressShareAKey(t *testing.T) {
	for text, want := range clientKeys {
		assert.Equal(t, want, string(appendClient(nil, []byte(text), 64)))
	}
	assert.Equal(t, "2001:db8::1", string(appendClient(nil, []byte("2001:DB8:0::1"), 128)))
}

func FuzzAddress(f *testing.F) {
	for text := range clientKeys {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		got, ok := parseAddress([]byte(text))
		if strings.Trim(text, "0123456789abcdefABCDEF:.") != "" || strings.Count(text, ":") == 1 {
			return // netip knows no lists, brackets or ports
		}
		want, err := netip.ParseAddr(text)
		require.Equal(t, err == nil, ok)
		if ok {
			require.Equal(t, want.Unmap(), got)
		}
	})
}
