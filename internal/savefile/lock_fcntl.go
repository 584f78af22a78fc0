//go:build aix || solaris

package savefile

import "syscall"

// tryLock takes a record lock on the whole file, since these systems have no flock.
func tryLock(fd uintptr) error {
	return syscall.FcntlFlock(fd, syscall.F_SETLK, &syscall.Flock_t{Type: syscall.F_WRLCK})
}
