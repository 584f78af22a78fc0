// Package statefile keeps a limiter's snapshot in a file, for the proxy and the Caddy module.
package statefile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/weir/weir"
)

// tempInfix comes between the file's name and the digits of a temporary file's.
const tempInfix = ".tmp-"

// Open returns a limiter with the counts in the file, or a new one if there is no file.
func Open(c weir.Config, path string) (*weir.Limiter, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return weir.New(c)
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	return weir.Restore(c, file)
}

// Save replaces the file in one step, so that a crash leaves the old one or the new.
func Save(limiter *weir.Limiter, path string) error {
	dir := filepath.Dir(path)
	temp, err := os.CreateTemp(dir, filepath.Base(path)+tempInfix+"*") // with mode 0600
	if err != nil {
		return err
	}
	if err = errors.Join(limiter.Save(temp), temp.Sync(), temp.Close()); err == nil {
		err = os.Rename(temp.Name(), path)
	}
	if err != nil {
		_ = os.Remove(temp.Name())
		return err
	}
	// This makes the rename outlast a power cut. Not every system can sync a directory.
	if d, err := os.Open(dir); err == nil {
		_, _ = d.Sync(), d.Close()
	}
	return nil
}

// RemoveLeftovers removes the temporary files of a process that was killed while it saved.
func RemoveLeftovers(path string) {
	dir := filepath.Dir(path)
	entries, _ := os.ReadDir(dir) // Save reports a directory that is unusable
	for _, e := range entries {
		digits, ok := strings.CutPrefix(e.Name(), filepath.Base(path)+tempInfix)
		if ok && digits != "" && strings.Trim(digits, "0123456789") == "" {
			_ = os.Remove(filepath.Join(dir, e.Name()))
		}
	}
}
