package main

import (
	"log"
	"time"

	"github.com/weir/weir"
)

// newBoundedLog returns a logger for errors that every request can cause. It hands ten
// lines at once to out, and then one a second.
func newBoundedLog(out *log.Logger) (*log.Logger, error) {
	budget, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Second, 10)}, MaxKeys: 1, SweepInterval: -1})
	return log.New(&boundedLog{out: out, budget: budget}, "", 0), err
}

// A boundedLog is written to by one log.Logger, a line at a time.
type boundedLog struct {
	out     *log.Logger
	budget  *weir.Limiter
	skipped int
}

func (l *boundedLog) Write(line []byte) (int, error) {
	switch {
	case !l.budget.Allow(""):
		l.skipped++
	case l.skipped > 0:
		l.out.Printf("(%d more errors not shown) %s", l.skipped, line)
		l.skipped = 0
	default:
		l.out.Printf("%s", line)
	}
	return len(line), nil
}
