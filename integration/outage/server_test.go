//go:build unix

package outage

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

const patience = 45 * time.Second // long, since the machine may be loaded

// eventually is require.Eventually on the test's own goroutine, so that done
// may itself require.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(25 * time.Millisecond) {
		require.False(t, time.Now().After(deadline), "gave up waiting until %s", what)
	}
}

// A server is Redis or Valkey.
type server struct {
	*program.Server
	t       *testing.T
	command func() *exec.Cmd
	port    string
	busPort string // in a cluster
}

// choosingPort keeps one listener from taking the port that another has chosen, and passing for it.
var choosingPort sync.Mutex

func serve(t *testing.T, path string, args ...string) *server {
	choosingPort.Lock()
	defer choosingPort.Unlock()
	s := &server{t: t}
	s.Server = program.Serve(t, func(addr, dir string) *exec.Cmd {
		_, s.port, _ = net.SplitHostPort(addr)
		s.busPort = freePort(t)
		s.command = func() *exec.Cmd {
			return exec.Command(path, append([]string{
				"--bind", "127.0.0.1", "--port", s.port, "--cluster-port", s.busPort, "--dir", dir, "--save", "",
			}, args...)...)
		}
		return s.command()
	})
	s.await("PING", "PONG")
	return s
}

func freePort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
}

func (s *server) restart() {
	s.Server = s.Restart(s.t, s.command)
	s.await("PING", "PONG")
}

// send sends a command on a connection of its own.
func (s *server) send(command string) net.Conn {
	s.t.Helper()
	conn, err := net.DialTimeout("tcp", s.Addr, patience)
	require.NoError(s.t, err)
	require.NoError(s.t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = fmt.Fprintf(conn, "%s\r\n", command)
	require.NoError(s.t, err)
	return conn
}

// ask returns the reply to a command, which must be one line or one bulk string.
func (s *server) ask(command string) string {
	s.t.Helper()
	conn := s.send(command)
	defer conn.Close()
	reader := bufio.NewReader(conn)
	line, err := reader.ReadString('\n')
	require.NoError(s.t, err)
	length, isBulk := strings.CutPrefix(strings.TrimSpace(line), "$")
	if !isBulk {
		return strings.TrimSpace(line)
	}
	n, err := strconv.Atoi(length)
	require.NoError(s.t, err)
	bulk := make([]byte, max(n, 0))
	_, err = io.ReadFull(reader, bulk)
	require.NoError(s.t, err)
	return string(bulk)
}

func (s *server) do(command string) {
	s.t.Helper()
	require.Equal(s.t, "+OK", s.ask(command), command)
}

// await repeats a command until its reply contains want.
func (s *server) await(command, want string) {
	s.t.Helper()
	eventually(s.t, fmt.Sprintf("%s says %q", command, want), func() bool { return strings.Contains(s.ask(command), want) })
}

// clients counts the connections to s, other than the one that asks.
func (s *server) clients() int { return strings.Count(s.ask("CLIENT LIST TYPE normal"), "\n") - 1 }

// offset returns how far s is in the replication stream.
func (s *server) offset() int64 {
	_, rest, _ := strings.Cut(s.ask("INFO replication"), "master_repl_offset:")
	digits, _, _ := strings.Cut(rest, "\r")
	offset, err := strconv.ParseInt(digits, 10, 64)
	require.NoError(s.t, err)
	return offset
}

// advertisesReplica reports whether the cluster's first range of slots has a
// second node after its bounds and its primary.
func (s *server) advertisesReplica() bool {
	conn := s.send("CLUSTER SLOTS")
	defer conn.Close()
	var ranges, fields int
	_, err := fmt.Fscanf(bufio.NewReader(conn), "*%d\r\n*%d", &ranges, &fields)
	require.NoError(s.t, err)
	return fields > 3
}
