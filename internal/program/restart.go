package program

import (
	"os/exec"
	"strings"
	"testing"
	"time"
)

// Restart stops s if it is running, and runs a command in its place, as [Serve]
// does. The command must listen on s.Addr.
func (s *Server) Restart(t testing.TB, command func() *exec.Cmd) *Server {
	t.Helper()
	s.Stop()
	// Another process may have the port for a while.
	for deadline := time.Now().Add(patience); ; time.Sleep(20 * pollInterval) {
		cmd := command()
		next := start(t, cmd, s.Addr)
		err := next.await(next.accepts)
		if err == nil {
			return next
		}
		if time.Now().After(deadline) || !strings.Contains(next.Output(), "already in use") {
			t.Fatalf("%s did not listen on %s again: %v", cmd.Path, s.Addr, err)
		}
	}
}
