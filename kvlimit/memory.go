package kvlimit

import "sync"

const maxFullClients = 1 << 14

// fullClients caches which clients have filled a window, so that their calls need
// not reach the Store. That is safe because a count never falls during its
// window. A denial writes nothing, so while a client's ten-minute window is full,
// each later minute in it is empty. Forgetting a client costs only another read.
type fullClients struct {
	mu      sync.Mutex
	ten     int64 // the ten minutes that every entry belongs to
	clients map[string]fullClient
}

type fullClient struct {
	minute int64 // when full was learnt
	full   fullness
}

// lookup returns the windows that the Store would show full, or none if the
// Store has to be asked.
func (f *fullClients) lookup(client string, at windowPair) fullness {
	f.mu.Lock()
	defer f.mu.Unlock()
	known, ok := f.clients[client]
	switch {
	case !ok || at.ten != f.ten || at.minute < known.minute:
		return fullness{}
	case at.minute > known.minute:
		return fullness{ten: known.full.ten}
	}
	return known.full
}

func (f *fullClients) remember(client string, at windowPair, full fullness) {
	if full == (fullness{}) {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case f.clients != nil && at.ten == f.ten-1:
		return // a slow call, overtaken by the next window
	case f.clients == nil || at.ten != f.ten:
		f.ten, f.clients = at.ten, make(map[string]fullClient)
	}
	switch known, ok := f.clients[client]; {
	case !ok && len(f.clients) >= maxFullClients:
		for victim := range f.clients { // an arbitrary one
			delete(f.clients, victim)
			break
		}
	case ok && known.minute > at.minute:
		return
	case ok && known.minute == at.minute: // overlapping calls end in any order
		full = fullness{full.minute || known.full.minute, full.ten || known.full.ten}
	}
	f.clients[client] = fullClient{at.minute, full}
}
