package redislimit_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"github.com/valkey-io/valkey-go"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
)

// A server is a real one on loopback, with a client to inspect it by.
type server struct {
	*redis.Client
	addr, bus string
}

func freePort(t testing.TB) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	return strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
}

// start runs a server until the test ends. Its shell stops it when the test's
// end of a pipe closes, which happens even if the test crashes.
func start(t testing.TB, program string, args ...string) *server {
	t.Helper()
	if _, err := exec.LookPath(program); err != nil {
		if os.Getenv("CI") == "true" {
			t.Fatalf("%s is not on PATH", program)
		}
		t.Skipf("%s is not on PATH", program)
	}
	for range 5 { // another process may take a port first
		port, bus, dir := freePort(t), freePort(t), t.TempDir()
		cmd := exec.Command("sh", append([]string{"-c", `"$@" & read -r _; kill -9 $!; wait`, "sh", program,
			"--bind", "127.0.0.1", "--port", port, "--cluster-port", bus, "--save", "", "--dir", dir, "--logfile", "log"}, args...)...)
		pipe, err := cmd.StdinPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		t.Cleanup(func() {
			_ = pipe.Close()
			_ = cmd.Wait()
		})
		for end := time.Now().Add(20 * time.Second); time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
			log, _ := os.ReadFile(dir + "/log")
			if strings.Contains(string(log), "already in use") {
				break
			}
			if strings.Contains(strings.ToLower(string(log)), "ready to accept") {
				s := &server{addr: "127.0.0.1:" + port, bus: bus}
				s.Client = redis.NewClient(&redis.Options{Addr: s.addr})
				t.Cleanup(func() { _ = s.Close() })
				return s
			}
		}
	}
	t.Fatalf("%s did not start", program)
	return nil
}

func startRedis(t testing.TB, args ...string) *server { return start(t, "redis-server", args...) }

// startCluster shares the slots among so many nodes. Each node is passed to
// prepare, if there is one, before it meets the others.
func startCluster(t testing.TB, size int, prepare func(*server)) []*server {
	ctx := context.Background()
	nodes := make([]*server, size)
	for i := range nodes {
		nodes[i] = startRedis(t, "--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1")
		if prepare != nil {
			prepare(nodes[i])
		}
		require.NoError(t, nodes[i].Do(ctx, "CLUSTER", "ADDSLOTSRANGE", 16384*i/size, 16384*(i+1)/size-1).Err())
		for _, other := range nodes[:i] {
			host, port, _ := net.SplitHostPort(other.addr)
			require.NoError(t, nodes[i].Do(ctx, "CLUSTER", "MEET", host, port, other.bus).Err())
		}
	}
	for _, node := range nodes {
		require.Eventually(t, func() bool {
			return strings.Contains(node.ClusterInfo(ctx).Val(), "cluster_state:ok")
		}, time.Minute, 20*time.Millisecond)
	}
	return nodes
}

// An opener makes limiters on one client, which has its default options.
type opener func(redislimit.Config) (*redislimit.Limiter, error)

var clients = map[string]func(t testing.TB, addr string, cluster bool) opener{
	"valkey-go": func(t testing.TB, addr string, cluster bool) opener {
		client, err := valkey.NewClient(valkey.ClientOption{InitAddress: []string{addr}, ForceSingleClient: !cluster})
		require.NoError(t, err)
		t.Cleanup(client.Close)
		return func(c redislimit.Config) (*redislimit.Limiter, error) { return redislimit.NewValkey(client, c) }
	},
	"go-redis": func(t testing.TB, addr string, cluster bool) opener {
		client := redis.NewUniversalClient(&redis.UniversalOptions{Addrs: []string{addr}, IsClusterMode: cluster})
		t.Cleanup(func() { _ = client.Close() })
		return func(c redislimit.Config) (*redislimit.Limiter, error) { return redislimit.NewGoRedis(client, c) }
	},
}

func (o opener) must(t testing.TB, c redislimit.Config) *redislimit.Limiter {
	t.Helper()
	l, err := o(c)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// dial returns a limiter with the prefix "weir". The clock may be nil.
func (s *server) dial(t testing.TB, clock weir.Clock, rules ...weir.Rule) *redislimit.Limiter {
	t.Helper()
	dial := func(c redislimit.Config) (*redislimit.Limiter, error) { return redislimit.Dial("redis://"+s.addr, c) }
	return opener(dial).must(t, redislimit.Config{Prefix: "weir", Rules: rules, Clock: clock})
}

// nameOf returns the name under which a limiter from dial stores a key.
func nameOf(key string) string { return redislimit.StoredName("weir", key) }

// stat returns the number that follows a label in INFO, or 0.
func (s *server) stat(t testing.TB, label string) (n int) {
	info, err := s.Info(t.Context(), "everything").Result()
	require.NoError(t, err)
	if _, rest, found := strings.Cut(info, label); found {
		_, err = fmt.Sscanf(rest, "%d", &n)
		require.NoError(t, err)
	}
	return n
}

var prefixes atomic.Int64

func newPrefix() string { return fmt.Sprint("test", prefixes.Add(1)) }

func take(t testing.TB, l weir.Backend, key string, n int64) weir.Decision {
	t.Helper()
	d, err := l.TakeContext(t.Context(), key, n)
	require.NoError(t, err)
	return d
}

func (s *server) scriptCalls(t testing.TB) int { return s.stat(t, "cmdstat_evalsha:calls=") }
