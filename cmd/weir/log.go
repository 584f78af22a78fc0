package main

import (
	"context"
	"io"
	"log"
	"log/slog"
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

// newShadowLog returns a logger for monitors. It leaves out the denials that clients really
// got, so a limit is logged for just as long as it is in shadow mode.
func newShadowLog(out io.Writer) *slog.Logger {
	return slog.New(shadowHandler{slog.NewTextHandler(out, nil)})
}

type shadowHandler struct{ slog.Handler }

func (h shadowHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return shadowHandler{h.Handler.WithAttrs(attrs)}
}

func (h shadowHandler) Handle(ctx context.Context, r slog.Record) error {
	for attr := range r.Attrs {
		if attr.Equal(slog.Bool("shadow", false)) {
			return nil
		}
	}
	return h.Handler.Handle(ctx, r)
}
