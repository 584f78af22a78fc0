package main

import (
	"errors"
	"fmt"
	"io/fs"
	"log"
	"path/filepath"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/statefile"
)

// A stateFile is where the proxy keeps its counts across restarts.
type stateFile struct {
	path     string // empty: nowhere
	interval time.Duration
}

// open returns a limiter with the counts in the file, or a new one if there is no file.
func (f stateFile) open(c weir.Config) (*weir.Limiter, error) {
	if f.path == "" {
		return weir.New(c)
	}
	limiter, err := statefile.Open(c, f.path)
	if unopened := new(*fs.PathError); errors.As(err, unopened) && (*unopened).Op == "open" {
		return nil, fmt.Errorf("%w; give --state a file that the proxy can read", err)
	} else if err != nil {
		return nil, fmt.Errorf("--state %q was left as it is: %s", f.path, strings.TrimPrefix(err.Error(), "weir: "))
	}
	return limiter, nil
}

// keep saves limiter before serve runs, at each interval while it does, and once it has
// returned. A save that fails meanwhile is only logged, since the next may succeed.
func (f stateFile) keep(limiter *weir.Limiter, logger *log.Logger, serve func() error) error {
	if f.path == "" {
		return serve()
	}
	if target, err := filepath.EvalSymlinks(f.path); err == nil {
		f.path = target // or the rename would replace the link
	}
	statefile.RemoveLeftovers(f.path)
	if err := f.save(limiter); err != nil {
		return fmt.Errorf("%w; choose a file in a directory that the proxy can write to", err)
	}
	ticker, served := time.NewTicker(f.interval), make(chan error)
	defer ticker.Stop()
	go func() { served <- serve() }()
	for {
		select {
		case <-ticker.C:
			if err := f.save(limiter); err != nil {
				logger.Print(err)
			}
		case err := <-served:
			return errors.Join(err, f.save(limiter))
		}
	}
}

func (f stateFile) save(limiter *weir.Limiter) error {
	if err := statefile.Save(limiter, f.path); err != nil {
		return fmt.Errorf("cannot save --state %q: %w", f.path, err)
	}
	return nil
}
