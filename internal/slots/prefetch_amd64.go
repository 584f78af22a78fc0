//go:build !purego

package slots

// prefetch begins to load w. Unlike a load, it does not hold up the instructions that follow.
//
//go:noescape
func prefetch(w *Word)
