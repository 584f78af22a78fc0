package grpclimit_test

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/grpclimit"
)

func tcp(s string) net.Addr { return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(s)) }

func TestPeer(t *testing.T) {
	for addr, want := range map[net.Addr]string{
		tcp("192.0.2.1:5"):                              "192.0.2.1",
		tcp("[::ffff:192.0.2.1]:6"):                     "192.0.2.1",
		tcp("[2001:db8:0:1:a:b:c:d]:5"):                 "2001:db8:0:1::/64",
		tcp("[64:ff9b::192.0.2.1]:6"):                   "192.0.2.1",
		tcp("[fe80::1%eth0]:5"):                         "fe80::/64",
		&net.UnixAddr{Net: "unix", Name: "192.0.2.1:5"}: "unknown",
		&net.TCPAddr{}:                                  "unknown",
		nil:                                             "unknown",
	} {
		got, err := grpclimit.Peer(peer.NewContext(t.Context(), &peer.Peer{Addr: addr}), grpclimit.Call{})
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestMetadataAndJoin(t *testing.T) {
	with := func(values ...string) context.Context {
		ctx := peer.NewContext(t.Context(), &peer.Peer{Addr: tcp("192.0.2.1:5")})
		return metadata.NewIncomingContext(ctx, metadata.MD{"api-key": values})
	}
	key, call := grpclimit.Join(grpclimit.Metadata("API-Key"), grpclimit.Method, nil), grpclimit.Call{Method: "/s/M"}
	for ctx, want := range map[context.Context]string{
		with("a"): "api-key=a", with("192.0.2.1"): "api-key=192.0.2.1", with(): "192.0.2.1", with(""): "192.0.2.1",
	} {
		got, err := key(ctx, call)
		require.NoError(t, err)
		assert.Equal(t, weir.JoinKey(want, "/s/M", "192.0.2.1"), got)
	}
	for _, ctx := range []context.Context{with("a", "b"), with(strings.Repeat("a", 8<<10+1))} {
		_, err := key(ctx, call)
		assert.Equal(t, codes.InvalidArgument, status.Code(err))
	}
}

func TestSpellingsOfOneCredentialShareAKey(t *testing.T) {
	ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs("authorization", "bearer  abc"))
	got, err := grpclimit.Metadata("Authorization")(ctx, grpclimit.Call{})
	require.NoError(t, err)
	assert.Equal(t, "authorization=Bearer abc", got)
}
