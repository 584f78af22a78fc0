package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/weir/weir"
)

// restore returns the limiter that saveFile left, or a new one if there is none.
func restore(dir, name string, c weir.Config) (*weir.Limiter, error) {
	file, err := os.Open(filepath.Join(dir, name))
	if errors.Is(err, fs.ErrNotExist) {
		return weir.New(c)
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	l, err := weir.Restore(c, file)
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", file.Name(), err)
	}
	return l, nil
}

// saveFile replaces the file by rename, so that a crash leaves a whole one.
func saveFile(dir, name string, l *weir.Limiter) error {
	file, err := os.CreateTemp(dir, name+"-*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	if err := errors.Join(l.Save(file), file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), filepath.Join(dir, name))
}
