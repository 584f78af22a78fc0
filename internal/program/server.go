package program

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	patience     = time.Minute // long, since the machine may be loaded
	pollInterval = 5 * time.Millisecond
	attempts     = 3 // another process may take a port between its choice and its use
)

// A Server is a running program.
type Server struct {
	// Addr is the HOST:PORT that it listens on.
	Addr string
	// Process is for sending it signals.
	Process *os.Process

	log    string // file that takes its standard output and error
	exited chan struct{}
}

// Serve runs the command that command returns, and waits until it accepts
// connections. The command must stay in the foreground and listen on addr, a
// free port of 127.0.0.1. Its working directory is dir, which starts empty.
//
// The server is killed when the test ends, and its output is logged if the
// test failed. On Linux its children go with it, and it is killed too if the
// test binary dies.
func Serve(t testing.TB, command func(addr, dir string) *exec.Cmd) *Server {
	t.Helper()
	for attempt := 1; ; attempt++ {
		addr, dir := FreeAddr(t), t.TempDir()
		cmd := command(addr, dir)
		cmd.Dir = dir
		s := start(t, cmd, addr)
		err := s.await(s.accepts)
		if err == nil {
			return s
		}
		if attempt == attempts || !strings.Contains(s.Output(), "already in use") {
			t.Fatalf("%s did not listen on %s: %v", cmd.Path, addr, err)
		}
		s.Stop()
	}
}

// URL returns the server's address as an http URL.
func (s *Server) URL() string { return "http://" + s.Addr }

// Output returns all that the server has written to standard output and error.
func (s *Server) Output() string {
	out, err := os.ReadFile(s.log)
	if err != nil {
		return err.Error()
	}
	return string(out)
}

// AwaitOutput waits until the server has written text.
func (s *Server) AwaitOutput(t testing.TB, text string) {
	t.Helper()
	require.NoError(t, s.await(func() bool { return strings.Contains(s.Output(), text) }), "waiting for %q", text)
}

// Terminate sends the server SIGTERM, and waits for it to end.
func (s *Server) Terminate(t testing.TB) {
	t.Helper()
	require.NoError(t, s.Process.Signal(syscall.SIGTERM))
	s.AwaitExit(t)
}

// AwaitExit waits for the server to end.
func (s *Server) AwaitExit(t testing.TB) {
	t.Helper()
	select {
	case <-s.exited:
	case <-time.After(patience):
		t.Fatalf("still running after %v", patience)
	}
}

// Stop kills the server and waits for it to end. It may be called twice.
func (s *Server) Stop() {
	select {
	case <-s.exited:
	default:
		kill(s.Process)
		<-s.exited
	}
}

func start(t testing.TB, cmd *exec.Cmd, addr string) *Server {
	t.Helper()
	s := &Server{Addr: addr, log: filepath.Join(t.TempDir(), "output"), exited: make(chan struct{})}
	log, err := os.Create(s.log)
	require.NoError(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	tieToParent(cmd)

	started := make(chan error)
	go func() {
		defer close(s.exited)
		// Linux signals a child when the thread that started it ends.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		started <- cmd.Start()
		_ = cmd.Wait() // being killed is the usual end
	}()
	require.NoError(t, <-started)
	s.Process = cmd.Process
	t.Cleanup(func() {
		s.Stop()
		if t.Failed() {
			t.Logf("output of %s:\n%s", cmd, s.Output())
		}
	})
	return s
}

func (s *Server) await(ready func() bool) error {
	timeout := time.After(patience)
	for !ready() {
		select {
		case <-s.exited:
			if !ready() {
				return errors.New("the program exited")
			}
		case <-timeout:
			return fmt.Errorf("gave up after %v", patience)
		case <-time.After(pollInterval):
		}
	}
	return nil
}

func (s *Server) accepts() bool {
	conn, err := net.DialTimeout("tcp", s.Addr, time.Second)
	if err != nil {
		return false
	}
	defer conn.Close()
	// With no listener yet, TCP can connect an ephemeral port to itself.
	return conn.LocalAddr().String() != s.Addr
}

// given holds the addresses that FreeAddr has returned to tests that are still running.
var given sync.Map

// FreeAddr returns a HOST:PORT on loopback that nothing listens on now, and that no running test
// has been given. Caddy would listen on one address twice, and share the requests out.
func FreeAddr(t testing.TB) string {
	t.Helper()
	for {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		addr := listener.Addr().String()
		require.NoError(t, listener.Close())
		if _, taken := given.LoadOrStore(addr, true); !taken {
			t.Cleanup(func() { given.Delete(addr) })
			return addr
		}
	}
}
