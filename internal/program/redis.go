package program

import (
	"net"
	"os/exec"
	"testing"
)

// Redis is [Serve] for a redis-server that saves nothing.
func Redis(t testing.TB) *Server {
	t.Helper()
	binary := Find(t, "redis-server")
	return Serve(t, func(addr, _ string) *exec.Cmd {
		host, port, _ := net.SplitHostPort(addr)
		return exec.Command(binary, "--bind", host, "--port", port, "--save", "")
	})
}
