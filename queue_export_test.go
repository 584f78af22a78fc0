package weir

// Queues returns how many keys have a queue, by the map and by the holdings.
func (l *Limiter) Queues() (held, counted int) {
	l.queues.mu.Lock()
	defer l.queues.mu.Unlock()
	for i := range l.queues.holdings {
		for h := l.queues.holdings[i].Load(); h != nil; h = h.next.Load() {
			counted++
		}
	}
	return len(l.queues.byTag), counted
}
