package main

import (
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/weir/weir"
)

// A stateFile is where the proxy keeps its counts across restarts.
type stateFile struct {
	path     string // empty: nowhere
	interval time.Duration
}

// tempInfix comes between the file's name and the digits of a temporary file's.
const tempInfix = ".tmp-"

// open returns a limiter with the counts in the file, or a new one if there is no file.
func (f stateFile) open(c weir.Config) (*weir.Limiter, error) {
	if f.path == "" {
		return weir.New(c)
	}
	file, err := os.Open(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return weir.New(c)
	} else if err != nil {
		return nil, fmt.Errorf("%w; give --state a file that the proxy can read", err)
	}
	defer file.Close()
	limiter, err := weir.Restore(c, file)
	if err != nil {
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
	f.removeLeftovers()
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

// save replaces the file in one step, so that a crash leaves the old one or the new.
func (f stateFile) save(limiter *weir.Limiter) error {
	dir := filepath.Dir(f.path)
	temp, err := os.CreateTemp(dir, filepath.Base(f.path)+tempInfix+"*") // with mode 0600
	if err == nil {
		if err = errors.Join(limiter.Save(temp), temp.Sync(), temp.Close()); err == nil {
			err = os.Rename(temp.Name(), f.path)
		}
		if err != nil {
			_ = os.Remove(temp.Name())
		}
	}
	if err != nil {
		return fmt.Errorf("cannot save --state %q: %w", f.path, err)
	}
	// This makes the rename outlast a power cut. Not every system can sync a directory.
	if d, err := os.Open(dir); err == nil {
		_, _ = d.Sync(), d.Close()
	}
	return nil
}

// removeLeftovers removes the temporary files of a proxy that was killed while it saved.
func (f stateFile) removeLeftovers() {
	dir := filepath.Dir(f.path)
	entries, _ := os.ReadDir(dir) // save reports a directory that is unusable
	for _, e := range entries {
		digits, ok := strings.CutPrefix(e.Name(), filepath.Base(f.path)+tempInfix)
		if ok && digits != "" && strings.Trim(digits, "0123456789") == "" {
			_ = os.Remove(filepath.Join(dir, e.Name()))
		}
	}
}
