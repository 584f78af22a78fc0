//go:build !unix || aix || solaris

package main

import "os"

// lock only opens the file, since the standard library has no flock on this system.
func lock(path string) (*os.File, error) { return os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600) }
