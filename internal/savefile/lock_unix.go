//go:build unix

package savefile

import (
	"errors"
	"io/fs"
	"os"
	"syscall"
)

// openLocked opens or makes a file, and locks it until it is closed. It does not wait.
func openLocked(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600) // NFS locks only for a writer
	if err != nil {
		return nil, err
	}
	if err = tryLock(file.Fd()); err == nil {
		return file, nil
	}
	_ = file.Close()
	if errors.Is(err, syscall.EAGAIN) || errors.Is(err, syscall.EACCES) { // POSIX allows either
		return nil, ErrTaken
	}
	return nil, &fs.PathError{Op: "lock", Path: path, Err: err}
}
