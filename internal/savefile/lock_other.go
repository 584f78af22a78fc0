//go:build !unix && !windows

package savefile

import "os"

// openLocked opens or makes a file for exclusive use. Plan 9 enforces that mode.
// WebAssembly has no locks.
func openLocked(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600|os.ModeExclusive)
}
