package admit

import (
	"log/slog"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"github.com/weir/weir/internal/clientkey"
)

// A Caller is the other end of a request's connection.
type Caller interface {
	// Address is in the form of net/http's Request.RemoteAddr.
	Address() string
	// Forwards reports whether the request looks as if a proxy has passed it on.
	Forwards() bool
}

// Peers tells the callers that stand for many clients from those that are one. The zero value
// is ready for use.
type Peers struct {
	// proxies has the hashes of local addresses that have forwarded a request, each at the index
	// that its low bits give. By it a proxy is known in its own requests, such as health checks.
	proxies [256]atomic.Uint64
	// examined counts the denials that warn has looked at, and is maxExamined or more once it
	// has stopped.
	examined atomic.Int32
}

// maxExamined keeps the warning from slowing a flood of denials. If the clients of a proxy share
// a key, the first few denials show it.
const maxExamined = 100

// A peer is a caller's address, and whether many clients have it.
type peer struct {
	clientkey.Hop
	shared bool
}

// meet returns the peer of a request. It is shared if it has no IP address, or is a local proxy.
func (p *Peers) meet(c Caller) peer {
	hop := clientkey.Peer(c.Address())
	if !clientkey.IsLocal(hop.Addr) {
		return peer{hop, !hop.Addr.IsValid()}
	}
	address := hop.Addr.As16()
	hash := xxhash.Sum64(address[:])
	known := &p.proxies[hash%uint64(len(p.proxies))]
	if known.Load() == hash {
		return peer{hop, true}
	}
	if !c.Forwards() {
		return peer{hop, false}
	}
	known.Store(hash)
	return peer{hop, true}
}

// pools reports whether key is that of all the clients behind p.
func (p peer) pools(key string) bool { return p.shared && p.IsIn(key) }

// warn logs, once, that a request was denied under a key that pools the clients of a proxy.
// Nothing else can be done about that, since only the operator knows if its header is true.
func (p *Peers) warn(c Caller, key string) {
	if p.examined.Load() >= maxExamined || p.examined.Add(1) > maxExamined {
		return
	}
	const warned = 1 << 30
	if peer := p.meet(c); peer.pools(key) && p.examined.Swap(warned) < warned {
		slog.Warn("weir: all the clients behind a proxy share one budget; list it as a trusted proxy, or key by an identity", "proxy", peer.Key(128))
	}
}
