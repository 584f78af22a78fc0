package weir

// Queues returns how many keys have a queue, by the map and by its count.
func (l *Limiter) Queues() (held, counted int) {
	l.queues.mu.Lock()
	defer l.queues.mu.Unlock()
	for i := range l.queues.counts {
		counted += int(l.queues.counts[i].Load())
	}
	return len(l.queues.byTag), counted
}
