package kvlimit

import (
	"math"
	"sync"
)

const maxKnownClients = 1 << 14

// counts are a client's counts in its two windows.
type counts struct{ minute, ten float64 }

// unknown is below every count. A stored one may be negative.
func unknown() float64 { return math.Inf(-1) }

// knownCounts holds the highest counts that this process has read or written. A count never
// falls during its window, so a lower one from the Store is stale, and a full one need not be
// read again. A client that is forgotten is counted by what the Store says.
type knownCounts struct {
	mu      sync.Mutex
	ten     int64 // the ten minutes that every entry belongs to
	clients map[string]knownClient
}

type knownClient struct {
	minute int64 // the minute that is counted
	counts counts
}

// lookup returns the least that a client's counts can be.
func (k *knownCounts) lookup(client string, at windowPair) counts {
	k.mu.Lock()
	defer k.mu.Unlock()
	known, ok := k.clients[client]
	switch {
	case !ok || at.ten != k.ten:
		return counts{unknown(), unknown()}
	case at.minute != known.minute:
		return counts{unknown(), known.counts.ten}
	}
	return known.counts
}

// remember is called in the client's turn, with no less than lookup gave in that turn.
func (k *knownCounts) remember(client string, at windowPair, c counts) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case k.clients != nil && at.ten == k.ten-1:
		return // a slow call, overtaken by the next window
	case k.clients == nil || at.ten != k.ten:
		k.ten, k.clients = at.ten, make(map[string]knownClient)
	}
	if _, ok := k.clients[client]; !ok && len(k.clients) >= maxKnownClients {
		for victim := range k.clients { // an arbitrary one
			delete(k.clients, victim)
			break
		}
	}
	k.clients[client] = knownClient{at.minute, c}
}
