package grpclimit

import (
	"context"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/clientkey"
)

const maxMetadataValue = 8 << 10

// A KeyFunc names the budget that a call is charged to.
type KeyFunc func(context.Context, Call) (string, error)

// Peer keys by the connection's address without its port: "192.0.2.1", or for
// IPv6 its /64, "2001:db8::/64". Peers with no IP address, such as those on a
// Unix socket, all share the key "unknown".
// An IPv4-mapped or NAT64 address counts as its IPv4 one.
func Peer(ctx context.Context, _ Call) (string, error) {
	addrPort, err := netip.ParseAddrPort(caller{ctx}.Address())
	if err != nil {
		return clientkey.Unknown, nil
	}
	return clientkey.AddrKey(addrPort.Addr(), 32, clientkey.IPv6Bits), nil
}

// A caller is the connection of the call with this context.
type caller struct{ ctx context.Context }

func (c caller) Address() string {
	p, ok := peer.FromContext(c.ctx)
	if !ok || p == nil || p.Addr == nil || p.Addr.Network() == "unix" { // a client picks its own socket's name
		return clientkey.Unknown
	}
	return p.Addr.String()
}

func (c caller) Lines(name string) []string {
	return metadata.ValueFromIncomingContext(c.ctx, strings.ToLower(name))
}

func (c caller) Forwards() bool { return clientkey.Header(c.Lines).IsForwarded() }

// Method keys by the method's full name, so that all its callers share a budget.
func Method(_ context.Context, call Call) (string, error) { return call.Method, nil }

// Metadata keys by one entry of the call's metadata, as "name=value" with the
// name in lower case. Clients choose what they send, so authenticate it first. In
// "authorization", "bearer abc" and "Bearer abc" are one value.
//
// A call whose entry is missing or empty is keyed by [Peer], and no value gives
// the same key as a peer. One whose entry is repeated, or longer than 8 KiB,
// ends with INVALID_ARGUMENT.
func Metadata(name string) KeyFunc {
	name = strings.ToLower(name)
	spell := clientkey.Speller(name)
	return func(ctx context.Context, call Call) (string, error) {
		switch values := metadata.ValueFromIncomingContext(ctx, name); {
		case len(values) > 1:
			// Choosing one value is unsafe: authentication may have checked a
			// different one.
			return "", status.Errorf(codes.InvalidArgument, "metadata %q has %d values; send one", name, len(values))
		case len(values) == 0 || values[0] == "":
			return Peer(ctx, call)
		case len(values[0]) > maxMetadataValue:
			return "", status.Errorf(codes.InvalidArgument, "metadata %q has %d bytes; send at most %d", name, len(values[0]), maxMetadataValue)
		default:
			return name + "=" + spell(values[0]), nil
		}
	}
}

// Join gives each combination of keys its own budget, by [weir.JoinKey]:
// Join(Peer, Method) limits each client on each method. A nil key means [Peer].
func Join(keys ...KeyFunc) KeyFunc {
	keys = slices.Clone(keys)
	return func(ctx context.Context, call Call) (_ string, err error) {
		parts := make([]string, len(keys))
		for i, key := range keys {
			if parts[i], err = key.orPeer()(ctx, call); err != nil {
				return "", err
			}
		}
		return weir.JoinKey(parts...), nil
	}
}

func (k KeyFunc) orPeer() KeyFunc {
	if k == nil {
		return Peer
	}
	return k
}
