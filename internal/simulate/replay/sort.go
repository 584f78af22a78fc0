package replay

// sortByTime sorts a batch stably, a byte of the time in each pass. It
// overwrites spare, which is at least as long.
func sortByTime(batch, spare []request) {
	if len(batch) == 0 {
		return
	}
	first, last, sorted := batch[0].at, batch[0].at, true
	for _, r := range batch {
		sorted = sorted && r.at >= last
		first, last = min(first, r.at), max(last, r.at)
	}
	if sorted {
		return
	}
	from, to := batch, spare[:len(batch)]
	for shift := 0; (last-first)>>shift != 0; shift += 8 {
		var places [256]int
		for _, r := range from {
			places[byte((r.at-first)>>shift)]++
		}
		sum := 0
		for digit, n := range places {
			places[digit], sum = sum, sum+n
		}
		for _, r := range from {
			digit := byte((r.at - first) >> shift)
			to[places[digit]] = r
			places[digit]++
		}
		from, to = to, from
	}
	copy(batch, from)
}
