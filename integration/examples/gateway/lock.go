//go:build unix && !aix && !solaris

package main

import (
	"fmt"
	"os"
	"syscall"
)

// lock keeps a second process from saving over this one's usage, until the file is closed.
func lock(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		file.Close()
		return nil, fmt.Errorf("cannot lock %s, which another process may hold: %w", path, err)
	}
	return file, nil
}
