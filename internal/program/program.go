// Package program finds or builds a program, and runs it as a server on
// loopback for the length of a test.
package program

import (
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// Find returns the path of the named program, from PATH or /usr/sbin. If there
// is none, the test ends through [Missing].
func Find(t testing.TB, name string) string {
	t.Helper()
	for _, candidate := range []string{name, "/usr/sbin/" + name} {
		if found, err := exec.LookPath(candidate); err == nil {
			return found
		}
	}
	Missing(t, name+" is in neither PATH nor /usr/sbin; install it to run this test")
	return ""
}

// Missing skips a test that the machine cannot run, or fails it if CI is true.
func Missing(t testing.TB, why string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatal(why)
	}
	t.Skip(why)
}

// Build compiles a main package, given by import path, with any further flags of go build.
// It returns the path of a binary that lasts as long as the test.
func Build(t testing.TB, pkg string, flags ...string) string {
	t.Helper()
	binary := filepath.Join(t.TempDir(), path.Base(pkg))
	args := slices.Concat([]string{"build", "-buildvcs=false", "-o", binary}, flags, []string{pkg})
	out, err := exec.CommandContext(t.Context(), Find(t, "go"), args...).CombinedOutput()
	require.NoError(t, err, "building %s: %s", pkg, out)
	return binary
}
