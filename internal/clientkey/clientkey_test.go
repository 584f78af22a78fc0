package clientkey

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
)

// These keys are in users' snapshots and on their Redis servers, so they must not change.
func TestAddrKeyIsOneForEachClient(t *testing.T) {
	for _, c := range []struct {
		addr   string
		v4, v6 int
		want   string
	}{
		{"192.0.2.1", 32, 64, "192.0.2.1"},
		{"192.0.2.1", 24, 64, "192.0.2.0/24"},
		{"::ffff:192.0.2.1", 32, 64, "192.0.2.1"},
		{"64:ff9b::192.0.2.1%eth0", 24, 32, "192.0.2.0/24"},
		{"64:ff9b:1::192.0.2.1", 32, 64, "64:ff9b:1::/64"},
		{"2001:db8::1", 32, 32, "2001:db8::/32"},
		{"fe80::1%eth0", 32, 64, "fe80::/64"},
		{"fe80::1%eth0", 32, 128, "fe80::1"},
	} {
		require.Equal(t, c.want, AddrKey(netip.MustParseAddr(c.addr), c.v4, c.v6), c)
	}
}

func TestAStrictListEndsAtAnyEntryThatIsNoAddress(t *testing.T) {
	for line, want := range map[string][2]string{
		"192.0.2.1, 10.0.0.2":          {"192.0.2.1", "192.0.2.1"},
		"192.0.2.1, , 10.0.0.2":        {"192.0.2.1", "10.0.0.2"},
		"192.0.2.1, unix:, 10.0.0.2":   {Unix, "10.0.0.2"},
		"192.0.2.1, nobody, 10.0.0.2":  {"10.0.0.2", "10.0.0.2"},
		"192.0.2.9, 192.0.2.1:80, ::1": {"::1", "::1"},
	} {
		for i, syntax := range []Syntax{List, StrictList} {
			client, _ := Walk("10.0.0.1:1234", []string{line}, syntax, netip.Addr.IsPrivate)
			require.Equal(t, want[i], client.Key(128), "%q, syntax %d", line, syntax)
		}
	}
}
