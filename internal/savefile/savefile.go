// Package savefile reads, locks and replaces the file that has a limiter's snapshot. Package
// statefile does those in one call. A policy and the Caddy module need the steps.
//
// A process reads the file, then locks it, and only then saves to it. Locking fails if the
// file has been saved since it was read, so no process erases counts that it has not seen.
package savefile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/weir/weir"
)

// tempInfix comes between the file's name and the digits of a temporary file's.
const tempInfix = ".tmp-"

// A File is one process's use of a state file. Its methods must not be called concurrently.
type File struct {
	// Path names the file, which need not exist. If it is a symbolic link, the target is
	// written and the link stays.
	Path string
	// MakeDir has Lock make the directory of Path, with mode 0700, if it is missing.
	MakeDir bool

	known  fs.FileInfo // the version that this process last saw or saved; nil if none
	target string      // Path with its links followed, while the lock is held
	lock   *os.File    // nil unless it is held
}

// Stat describes the file as it is now, and lets Lock accept that version of it.
func (f *File) Stat() (_ fs.FileInfo, err error) {
	f.known, err = os.Stat(f.Path)
	return f.known, err
}

// Read returns a limiter with the counts in the file, or a new one if there is no file.
// It neither writes nor locks.
func (f *File) Read(c weir.Config) (*weir.Limiter, error) {
	file, err := os.Open(f.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return weir.New(c)
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	if f.known, err = file.Stat(); err != nil {
		return nil, err
	}
	return weir.Restore(c, file)
}

// Save takes the lock if it is not held, and replaces the file in one step, so that a crash
// leaves the old one or the new.
func (f *File) Save(limiter *weir.Limiter) error {
	if err := f.Lock(); err != nil {
		return err
	}
	dir := filepath.Dir(f.target)
	temp, err := os.CreateTemp(dir, filepath.Base(f.target)+tempInfix+"*") // with mode 0600
	if err != nil {
		return err
	}
	if err = errors.Join(limiter.Save(temp), temp.Sync(), temp.Close()); err == nil {
		err = os.Rename(temp.Name(), f.target)
	}
	if err != nil {
		_ = os.Remove(temp.Name())
		return err
	}
	// This makes the rename outlast a power cut. Not every system can sync a directory.
	if d, err := os.Open(dir); err == nil {
		_, _ = d.Sync(), d.Close()
	}
	f.known, err = os.Stat(f.target)
	return err
}

// Keep saves limiter at each interval until stop is called, which makes a last save and
// returns its error. An earlier failure only goes to report, since the next save may succeed.
// No other method may be called until stop has returned.
func (f *File) Keep(limiter *weir.Limiter, interval time.Duration, report func(error)) (stop func() error) {
	savedEmpty := false // an idle limiter is not written again and again
	save := func() error {
		empty := limiter.Len() == 0
		if empty && savedEmpty {
			return nil
		}
		err := f.Save(limiter)
		savedEmpty = empty && err == nil
		return err
	}
	stopping := make(chan struct{})
	go func() {
		for tick := time.Tick(interval); ; {
			select {
			case <-tick:
				if err := save(); err != nil {
					report(err)
				}
			case <-stopping:
				return
			}
		}
	}()
	return func() error {
		stopping <- struct{}{} // which waits for a save that is under way
		return save()
	}
}

// removeLeftovers removes the temporary files of a process that was killed while it saved.
func removeLeftovers(path string) {
	dir := filepath.Dir(path)
	entries, _ := os.ReadDir(dir) // Save reports a directory that is unusable
	for _, e := range entries {
		digits, ok := strings.CutPrefix(e.Name(), filepath.Base(path)+tempInfix)
		if ok && digits != "" && strings.Trim(digits, "0123456789") == "" {
			_ = os.Remove(filepath.Join(dir, e.Name()))
		}
	}
}
