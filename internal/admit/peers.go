package admit

import (
	"log/slog"
	"math/rand/v2"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"github.com/weir/weir/internal/clientkey"
)

// A Caller is the other end of a request's connection.
type Caller interface {
	// Address is in the form of net/http's Request.RemoteAddr.
	Address() string
	// Lines is the request's [clientkey.Header].
	Lines(name string) []string
	// Forwards reports whether the request looks as if a proxy has passed it on.
	Forwards() bool
}

// Peers tells the callers that stand for many clients from those that are one. The zero value
// is ready for use.
type Peers struct {
	// proxies has the hashes of local addresses that have forwarded a request, each at the index
	// that its low bits give. By it a proxy is known in its own requests, such as health checks.
	proxies [256]atomic.Uint64
	// examined counts the first denials that warn has looked at.
	examined atomic.Int32
	warned   atomic.Bool
}

// So that it does not slow a flood, warn looks at this many denials, and then at one in as many.
const sampled = 100

// A peer is a caller's address, and whether many clients have it.
type peer struct {
	clientkey.Hop
	caller Caller
	shared bool
}

// meet returns the peer of a request. It is shared if it has no IP address, or is a local proxy.
func (p *Peers) meet(c Caller) peer {
	if c == nil {
		return peer{}
	}
	hop := clientkey.Peer(c.Address())
	if !clientkey.IsLocal(hop.Addr) {
		return peer{hop, c, !hop.Addr.IsValid()}
	}
	address := hop.Addr.As16()
	hash := xxhash.Sum64(address[:])
	known := &p.proxies[hash%uint64(len(p.proxies))]
	if known.Load() == hash {
		return peer{hop, c, true}
	}
	if !c.Forwards() {
		return peer{hop, c, false}
	}
	known.Store(hash)
	return peer{hop, c, true}
}

// pools reports whether key is that of all the clients behind p.
// Its address may also be in one client's key by chance, as the name of the host.
func (p peer) pools(key string) bool {
	return p.shared && p.IsIn(key) && !clientkey.Header(p.caller.Lines).NamesClientIn(key, p.Hop)
}

// warn logs, once, that a request was denied under a key that pools the clients of a proxy.
// Nothing else can be done about that, since only the operator knows if its header is true.
func (p *Peers) warn(c Caller, key string) {
	switch {
	case p.warned.Load():
		return
	case p.examined.Load() < sampled:
		p.examined.Add(1)
	case rand.N(sampled) != 0:
		return
	}
	if peer := p.meet(c); peer.pools(key) && !p.warned.Swap(true) {
		slog.Warn("weir: all the clients behind a proxy share one budget; unless they are on its own machine, list it as a trusted proxy, or key by an identity", "proxy", peer.Key(128))
	}
}
