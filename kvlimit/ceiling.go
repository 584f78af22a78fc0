package kvlimit

import (
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/clientkey"
)

const (
	defaultClientsPerAddress = 4
	maxClientsPerAddress     = 10_000
)

// A ceiling limits all the clients at one address together. The zero value limits nothing.
type ceiling struct{ addresses *weir.Limiter }

// addressCounts are the counts that all the ceilings of a Limiter share. They are made on
// first use, so that a Limiter with a Store and no middleware starts no goroutine.
type addressCounts struct {
	mu      sync.Mutex
	limits  windowLimits
	config  weir.Config
	limiter *weir.Limiter // nil until then
}

// newCeiling returns a ceiling with room for so many clients' budgets.
func (a *addressCounts) newCeiling(clients int) (c ceiling, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.limiter == nil {
		if a.limiter, err = weir.New(a.config); err != nil {
			return c, fmt.Errorf("kvlimit: %w", err)
		}
	}
	c.addresses, err = a.limiter.WithRules(a.limits.rules(clients)...)
	return c, err
}

func (a *addressCounts) close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.config.SweepInterval = -1 // in case they are yet to be made
	if a.limiter != nil {
		_ = a.limiter.Close() // it never fails
	}
}

// guard runs check if the client's address has room. A call that check denies is given back,
// so that one client's retries do not shut out its neighbours. One that fails is not, since it
// has cost calls to the Store.
func (c ceiling) guard(client string, check func() (Result, error)) (Result, error) {
	if c.addresses == nil {
		return check()
	}
	key := ceilingKey(addressOf(client))
	d := c.addresses.Take(key, 1)
	if !d.Allowed {
		return Result{RetryAfterSeconds: int((d.RetryAfter + time.Second - 1) / time.Second)}, nil
	}
	r, err := check()
	if err == nil && !r.Allowed {
		c.addresses.Settle(key, d, -1)
	}
	return r, err
}

// ceilingKey widens an IPv6 address or a small network to its /64, all of which one client can use.
func ceilingKey(ip string) string {
	addr, err := netip.ParseAddr(ip)
	if err != nil {
		network, err := netip.ParsePrefix(ip)
		if err != nil || network.Bits() <= clientkey.IPv6Bits {
			return ip
		}
		addr = network.Addr()
	}
	return clientkey.AddrKey(addr, 32, clientkey.IPv6Bits)
}
