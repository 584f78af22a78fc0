package program

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestMain lets a test run this binary as a server.
func TestMain(m *testing.M) {
	addr := os.Getenv("PROGRAM_TEST_LISTEN")
	if addr == "" {
		m.Run()
		return
	}
	listener, err := net.Listen("tcp", addr)
	for err == nil {
		fmt.Println("accepting")
		_, err = listener.Accept()
	}
	fmt.Println(err)
}

func self(t *testing.T, addr string) *exec.Cmd {
	binary, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.Command(binary)
	cmd.Env = append(os.Environ(), "PROGRAM_TEST_LISTEN="+addr, "GORACE=atexit_sleep_ms=0")
	return cmd
}

// An ending is a test that records how it was ended.
type ending struct {
	testing.TB
	how string
}

func (e *ending) end(how string) { e.how = how; runtime.Goexit() }

func (e *ending) Skip(args ...any)                  { e.end("skip: " + fmt.Sprint(args...)) }
func (e *ending) Fatal(args ...any)                 { e.end("fail: " + fmt.Sprint(args...)) }
func (e *ending) Fatalf(format string, args ...any) { e.Fatal(fmt.Sprintf(format, args...)) }

func endOf(t *testing.T, f func(testing.TB)) string {
	e, done := &ending{TB: t}, make(chan struct{})
	go func() { defer close(done); f(e) }()
	<-done
	return e.how
}

func TestMissingProgramFailsOnlyInCI(t *testing.T) {
	for ci, want := range map[string]string{"": "skip", "true": "fail"} {
		t.Setenv("CI", ci)
		assert.Contains(t, endOf(t, func(t testing.TB) { Find(t, "no-such-program") }), want+": no-such-program is in neither")
	}
}

func TestServerEndsWithItsTest(t *testing.T) {
	var s *Server
	t.Run("serving", func(t *testing.T) {
		s = Serve(t, func(addr, _ string) *exec.Cmd { return self(t, addr) })
		s.AwaitOutput(t, "accepting")
	})
	require.ErrorIs(t, s.Process.Kill(), os.ErrProcessDone)
}

func TestServeRetriesOnlyATakenPort(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	for addr, want := range map[string]int{taken.Addr().String(): attempts, "no port": 1} {
		calls := 0
		how := endOf(t, func(tb testing.TB) {
			Serve(tb, func(_, _ string) *exec.Cmd { calls++; return self(t, addr) })
		})
		assert.Contains(t, how, "the program exited", addr)
		assert.Equal(t, want, calls, addr)
	}
}
