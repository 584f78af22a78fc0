package weir

// Queues returns how many keys have a queue, by the maps and by their counts.
func (l *Limiter) Queues() (held, counted int) {
	for i := range l.queues {
		for range l.queues[i].byTag.Range {
			held++
		}
		counted += int(l.queues[i].count.Load())
	}
	return held, counted
}
