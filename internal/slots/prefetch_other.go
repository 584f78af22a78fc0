//go:build purego || !amd64

package slots

// prefetch loads w, which the processor can overlap with the next few instructions.
func prefetch(w *Word) { w.Load() }
