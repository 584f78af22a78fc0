package bench

import (
	"net"
	"os"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
)

// A redisServer is a redis-server process on loopback that stores nothing on disk.
type redisServer struct {
	addr  string
	admin *redis.Client
}

// startRedis returns a server that lives until tb ends.
func startRedis(tb testing.TB) *redisServer {
	path, err := exec.LookPath("redis-server")
	if err != nil {
		const why = "redis-server is not in PATH; install it to run this"
		if os.Getenv("CI") == "true" || *rounds > 0 {
			tb.Fatal(why)
		}
		tb.Skip(why)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	addr := listener.Addr().(*net.TCPAddr)
	require.NoError(tb, listener.Close())

	cmd := exec.Command(path, "--bind", "127.0.0.1", "--port", strconv.Itoa(addr.Port), "--save", "", "--dir", tb.TempDir())
	cmd.SysProcAttr = diesWithParent()
	require.NoError(tb, cmd.Start())
	s := &redisServer{addr.String(), redis.NewClient(&redis.Options{Addr: addr.String()})}
	tb.Cleanup(func() {
		_ = s.admin.Close()
		_ = cmd.Process.Kill()
		_ = cmd.Wait() // it reports the kill
	})
	require.Eventually(tb, func() bool {
		conn, err := net.Dial("tcp", s.addr)
		return err == nil && conn.Close() == nil
	}, time.Minute, 10*time.Millisecond, "redis-server did not listen on %s", addr)
	// Another server may have taken the port first, and must not be emptied.
	require.Equal(tb, strconv.Itoa(cmd.Process.Pid), s.admin.InfoMap(tb.Context(), "server").Item("Server", "process_id"))
	return s
}

func (s *redisServer) empty(tb testing.TB) {
	require.NoError(tb, s.admin.FlushAll(tb.Context()).Err())
}

// cpu returns the processor time that the server has used, the kernel's included.
func (s *redisServer) cpu(tb testing.TB) (used time.Duration) {
	info := s.admin.InfoMap(tb.Context(), "cpu")
	require.NoError(tb, info.Err())
	for _, field := range []string{"used_cpu_user", "used_cpu_sys"} {
		part, err := time.ParseDuration(info.Item("CPU", field) + "s")
		require.NoError(tb, err, field)
		used += part
	}
	return used
}
