package weir

// TicksDivide reports whether a nanosecond is a whole number of a bucket's ticks.
func TicksDivide(r Rule) bool { return newGCRA(r, 0).den == 1 }

// BaseEnd returns the first Unix time at which l needs a new base.
func (l *Limiter) BaseEnd() int64 { return l.Base() + l.layout.Load().span }
