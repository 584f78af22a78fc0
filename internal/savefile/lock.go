package savefile

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	// lockSuffix names the file that bears the lock. The state file cannot, since each save
	// replaces it. The lock file is never removed: a process that had just opened it would
	// then lock a file that no other can find.
	lockSuffix = ".lock"
	maxLinks   = 40 // as many as Linux follows
)

// ErrTaken means that another process holds the file, or has saved it since this one read it.
var ErrTaken = errors.New("another process")

// Lock keeps other processes from saving to the file, by whatever link they reach it, until
// Unlock is called or this process ends. If the lock is held already it does nothing, unless
// someone has removed the lock file.
func (f *File) Lock() error {
	if f.holdsLock() {
		return nil
	}
	f.Unlock()
	if f.MakeDir {
		if err := os.MkdirAll(filepath.Dir(f.Path), 0o700); err != nil {
			return err
		}
	}
	target, err := followLinks(f.Path)
	if err != nil {
		return err
	}
	lock, err := openLocked(target + lockSuffix)
	if errors.Is(err, ErrTaken) {
		return fmt.Errorf("%w is using %s", err, target)
	} else if err != nil {
		return err
	}
	if now, err := os.Stat(target); err == nil && !sameVersion(f.known, now) {
		_ = lock.Close()
		return fmt.Errorf("%w has saved %s since this one read it", ErrTaken, target)
	}
	f.target, f.lock = target, lock
	removeLeftovers(target)
	return nil
}

// Unlock gives up the lock, if it is held.
func (f *File) Unlock() {
	if f.lock != nil {
		_ = f.lock.Close() // nothing was written to it
		f.lock = nil
	}
}

func (f *File) holdsLock() bool {
	if f.lock == nil {
		return false
	}
	held, heldErr := f.lock.Stat()
	named, namedErr := os.Stat(f.lock.Name())
	return heldErr == nil && namedErr == nil && os.SameFile(held, named)
}

// sameVersion also compares times and sizes, since a new file can get an old one's number.
func sameVersion(a, b fs.FileInfo) bool {
	return a != nil && os.SameFile(a, b) && a.ModTime().Equal(b.ModTime()) && a.Size() == b.Size()
}

// followLinks is like filepath.EvalSymlinks, but the file at the end need not exist.
func followLinks(path string) (string, error) {
	for range maxLinks + 1 {
		dir, name := filepath.Split(path)
		dir, err := filepath.EvalSymlinks(cmp.Or(dir, "."))
		if err != nil {
			return "", err
		}
		path = filepath.Join(dir, name)
		next, err := os.Readlink(path)
		if err != nil {
			return path, nil // it is no link
		}
		if !filepath.IsAbs(next) {
			// Join would cancel ".." against a name before it, which may be a link.
			next = dir + string(filepath.Separator) + next
		}
		path = next
	}
	return "", fmt.Errorf("%s is behind more than %d links", path, maxLinks)
}
