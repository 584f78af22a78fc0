//go:build unix && !aix && !solaris

package savefile

import "syscall"

func tryLock(fd uintptr) error { return syscall.Flock(int(fd), syscall.LOCK_EX|syscall.LOCK_NB) }
