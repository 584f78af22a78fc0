package weir

// Queues returns how many keys have a queue, by the maps and by their counts.
func (l *Limiter) Queues() (held, counted int) {
	for i := range l.queues.sets {
		for range l.queues.sets[i].byTag.Range {
			held++
		}
		counted += int(l.queues.sets[i].count.Load())
	}
	return held, counted
}
