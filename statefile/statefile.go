// Package statefile keeps a [weir.Limiter]'s usage and blocks in a file, across restarts.
// Package policy does the same for all its limits.
package statefile

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/savefile"
)

// ErrTaken is wrapped by the error for a file that another process is using.
var ErrTaken = savefile.ErrTaken

// Options say how a file is saved. The zero value suits most uses.
type Options struct {
	// Interval is the time between saves, and so the most that a crash loses. It is at
	// least 1 ms; 0 means 10 s.
	Interval time.Duration
	// OnError is told of each of those saves that fails. If it is nil, they go to [slog.Error].
	OnError func(error)
}

// Open is [weir.Restore] from the file at path, or [weir.New] if there is none. It saves the
// limiter there at once, at each interval, and when closeFile is called, which also closes the
// limiter. Call that once the last request has been settled; further calls return the same error.
//
// Each save replaces the file in one step, so a crash leaves the old one or the new. If path is a
// link, its target is replaced. The directory must exist. Until closeFile, a lock on path+".lock"
// keeps other processes out. A file that is damaged or in use is an error, and is left as it is.
//
// The file has mode 0600, since it holds the secret with which keys are hashed.
func Open(path string, c weir.Config, o Options) (limiter *weir.Limiter, closeFile func() error, err error) {
	if err := cmp.Or(c.Validate(), o.validate(path)); err != nil {
		return nil, nil, err
	}
	kept, err := savefile.Open(path, c)
	if err != nil {
		return nil, nil, wrap(err)
	}
	if err := kept.Save(); err != nil {
		return nil, nil, wrap(errors.Join(err, kept.Close()))
	}
	kept.Start(o.Interval, func(err error) { o.report(wrap(err)) })
	return kept.Limiter, sync.OnceValue(func() error { return wrap(kept.Close()) }), nil
}

func wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("statefile: %w", err)
}

func (o Options) validate(path string) error {
	switch {
	case path == "":
		return errors.New("statefile: the path is empty; name a file, such as /var/lib/app/limits")
	case o.Interval != 0 && o.Interval < time.Millisecond:
		return fmt.Errorf("statefile: Interval is %v; use at least 1ms, or 0 for %v", o.Interval, savefile.DefaultInterval)
	}
	return nil
}

func (o Options) report(err error) {
	if o.OnError == nil {
		slog.Error("weir: a restart would lose usage", "error", err)
		return
	}
	o.OnError(err)
}
