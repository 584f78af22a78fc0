// Package statedir says where a command saves its counts when it is not told, and which counts
// it must not go without saving.
package statedir

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/policy"
)

// HasLastingUsage reports whether a limit has a quota or a ban that lasts a day or more, and so
// can be expected to span a restart.
func HasLastingUsage(l policy.Limit) bool {
	const day = 24 * time.Hour
	lists := append(slices.Collect(maps.Values(l.Plans)), l.Rules)
	for _, o := range l.Overrides {
		lists = append(lists, o.Rules)
	}
	return l.Ban >= day || slices.ContainsFunc(slices.Concat(lists...), func(r weir.Rule) bool {
		return r.Period >= day && r.Algorithm != weir.AlgorithmConcurrency
	})
}

// Name names a command's counts for its address, which only one process can hold.
// Any number can ask for port 0, so those are told apart by a digest of their other flags.
func Name(command, listen, flags string) string {
	name := command + "-" + url.QueryEscape(strings.ReplaceAll(listen, ":", "_"))
	if _, port, _ := net.SplitHostPort(listen); strings.Trim(port, "0") == "" {
		name += fmt.Sprintf("-%.6x", sha256.Sum256([]byte(flags)))
	}
	return name
}

// Path returns the place for the counts that have a Name. It makes the directory that is to hold them.
func Path(name string) (string, error) {
	dir, err := find()
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return "", fmt.Errorf("there is no directory to save the counts in: %w", err)
	}
	return filepath.Join(dir, name), nil
}

// find returns the directory that systemd gives a service for its state, or else
// weir's own in the user's. It need not exist.
func find() (string, error) {
	if dirs := filepath.SplitList(os.Getenv("STATE_DIRECTORY")); len(dirs) > 0 {
		return dirs[0], nil
	}
	if dir := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(dir) { // XDG says to ignore a relative one
		return filepath.Join(dir, "weir"), nil
	}
	if runtime.GOOS == "windows" || runtime.GOOS == "darwin" {
		dir, err := os.UserConfigDir()
		return filepath.Join(dir, "weir"), err
	}
	home, err := os.UserHomeDir()
	return filepath.Join(home, ".local", "state", "weir"), err
}
