package main

import (
	"crypto/sha256"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir"
)

// hasLastingUsage reports whether a quota or a ban lasts a day or more, and so can be
// expected to span a restart.
func (o proxyOptions) hasLastingUsage() bool {
	const day = 24 * time.Hour
	return o.ban >= day || slices.ContainsFunc(o.rules, func(r weir.Rule) bool { return r.Period >= day })
}

// defaultStateName names a proxy's file for its address, which only one process can hold.
// Any number can ask for port 0, so those are told apart by their upstream and key.
func defaultStateName(listen, upstream string, who clientFlags) string {
	name := "proxy-" + url.QueryEscape(strings.ReplaceAll(listen, ":", "_"))
	if _, port, _ := net.SplitHostPort(listen); strings.Trim(port, "0") == "" {
		flags := fmt.Appendf(nil, "%q %q %d", upstream, who.keys, who.ip.IPv6Prefix)
		name += fmt.Sprintf("-%.6x", sha256.Sum256(flags))
	}
	return name + ".state"
}

// defaultStateDir returns the directory that systemd gives a service for its state, or else
// weir's own in the user's. It need not exist.
func defaultStateDir() (string, error) {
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

// locate completes the default path, which is only a file's name until then.
func (s *state) locate() error {
	if !s.isDefault {
		return nil
	}
	dir, err := defaultStateDir()
	if err != nil {
		return fmt.Errorf("there is no directory to save the counts in, since %w; %s", err, stateRemedy)
	}
	s.path = filepath.Join(dir, s.path)
	return nil
}
