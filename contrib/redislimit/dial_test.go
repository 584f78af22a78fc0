package redislimit_test

import (
	"bytes"
	"context"
	"math"
	"net"
	"os"
	"regexp"
	"runtime/pprof"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
)

func dialLazily(t *testing.T, url string) *redislimit.Limiter {
	c := threePerMinute()
	c.LazyConnect = true
	return dialURL(url).must(t, c)
}

func TestIPv6AddressNeedsNoPort(t *testing.T) {
	t.Parallel()
	usual, err := net.Listen("tcp", "[::1]:6379")
	if err != nil {
		t.Skipf("the usual port is not free: %v", err)
	}
	startSwitchboardOn(t, usual, startCluster(t, 1, nil)[0])
	for _, url := range []string{"redis://[::1]", "redis://[::1]/0", "redis://" + startSwitchboard(t, nil).addr + "?addr=[::1]"} {
		require.True(t, take(t, dialURL(url).must(t, threePerMinute()), newPrefix(), 1).Allowed, url)
	}
}

func TestAddressesGetTheUsualPort(t *testing.T) {
	for url, want := range map[string][]string{
		"redis://[::1]":                           {"[::1]:6379"},
		"redis://[fe80::1%25lo]":                  {"[fe80::1%lo]:6379"},
		"rediss://:pw@[::1]:7?addr=[::2]&addr=:8": {"[::1]:7", "[::2]:6379", "[::1]:8"},
		"redis://a?addr=b&addr=c:7&addr=::2":      {"a:6379", "b:6379", "c:7", "[::2]:6379"},
		"unix:///socket":                          {"/socket"},
	} {
		got, err := redislimit.Addresses(url)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
}

func TestFallbackServesUntilTheServerAppears(t *testing.T) {
	t.Parallel()
	socket := t.TempDir() + "/s"
	l := dialLazily(t, "unix://"+socket)
	_, err := l.TakeContext(t.Context(), "a", 1)
	require.ErrorContains(t, err, "connecting to "+socket)

	guard, err := fleet.NewGuard(l, fleet.GuardConfig{})
	require.NoError(t, err)
	defer guard.Close()
	for range 10 {
		require.True(t, take(t, guard, "a", 1).Fallback)
	}
	s := startRedis(t, "--unixsocket", socket)
	await(t, "the server decides", func() bool { return charges(guard) })
	require.Positive(t, s.DBSize(t.Context()).Val())
}

func TestFirstCallWaitsForALazyConnection(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	within(t, time.Second, func() time.Duration {
		s.must(t, "CLIENT", "PAUSE", "100")
		if _, err := dialLazily(t, "redis://"+s.addr).TakeContext(t.Context(), "a", 1); err != nil {
			return time.Hour
		}
		return 0
	})
}

func TestLazyLimiterFindsACluster(t *testing.T) {
	t.Parallel()
	nodes := startCluster(t, 2, nil)
	l := dialLazily(t, "redis://"+nodes[0].addr)
	await(t, "it connects", func() bool { return charges(l) })
	for range 5 {
		takeTogether(t, l, 200)
	}
	for _, node := range nodes {
		require.Positive(t, node.DBSize(t.Context()).Val())
		require.Zero(t, node.stat(t, "errorstat_CROSSSLOT:count="))
	}
}

func TestSilentServerHoldsUpNeitherDialNorCallsNorClose(t *testing.T) {
	t.Parallel()
	b := startSwitchboard(t, startRedis(t))
	b.muted.Store(math.MaxInt64)
	began := time.Now()
	l := dialLazily(t, "redis://"+b.addr+"?write_timeout=2m")
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_, err := l.TakeContext(ctx, "a", 1)
	require.Error(t, err)
	_, err = l.TakeContext(t.Context(), "a", 1)
	require.ErrorContains(t, err, "no answer yet")
	await(t, "the connection is open", func() bool { return b.open.Load() == 1 })
	require.NoError(t, l.Close())
	require.Less(t, time.Since(began), time.Minute)
	await(t, "the connection is closed", func() bool { return b.open.Load() == 0 })
}

func TestFailingCallsCauseFewConnections(t *testing.T) {
	t.Parallel()
	// Each case returns a limiter whose calls fail, and its way to the server.
	for name, arrange := range map[string]func(*testing.T) (*redislimit.Limiter, *switchboard){
		"no server": func(t *testing.T) (*redislimit.Limiter, *switchboard) {
			b := startSwitchboard(t, nil)
			return dialLazily(t, "redis://"+b.addr), b
		},
		"replica": func(t *testing.T) (*redislimit.Limiter, *switchboard) {
			b := startSwitchboard(t, startRedis(t, "--replicaof", "127.0.0.1", startRedis(t).port()))
			return dialURL("redis://"+b.addr).must(t, threePerMinute()), b
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			began := time.Now()
			l, b := arrange(t)
			var wg sync.WaitGroup
			for range 8 {
				wg.Go(func() {
					for range 500 {
						if charges(l) {
							t.Error("a call passed")
						}
						time.Sleep(2 * time.Millisecond)
					}
				})
			}
			wg.Wait()
			// There are two clients a second, and each opens up to four connections.
			require.LessOrEqual(t, float64(b.accepted.Load()), 4*(1+2*time.Since(began).Seconds()))
			require.NoError(t, l.Close())
			await(t, "every connection is closed", func() bool { return b.open.Load() == 0 })
		})
	}
}

func TestCloseEndsEveryGoroutine(t *testing.T) {
	t.Parallel()
	primary := startRedis(t)
	sentinel, silent := startSentinel(t, primary, ""), startSwitchboard(t, primary)
	silent.muted.Store(math.MaxInt64)
	replica := startRedis(t, "--replicaof", "127.0.0.1", primary.port())
	running := func() bool {
		var profile bytes.Buffer
		require.NoError(t, pprof.Lookup("goroutine").WriteTo(&profile, 1))
		return strings.Contains(profile.String(), t.Name()+`"`)
	}
	var limiters []*redislimit.Limiter
	// Goroutines inherit the label from the one that starts them.
	pprof.Do(t.Context(), pprof.Labels("test", t.Name()), func(context.Context) {
		for _, address := range []string{
			primary.addr, replica.addr, sentinel.addr + "?master_set=limits", silent.addr + "?write_timeout=2m",
		} {
			l := dialLazily(t, "redis://"+address)
			limiters = append(limiters, l)
			for range 8 {
				charges(l)
				time.Sleep(20 * time.Millisecond)
			}
		}
	})
	require.True(t, running())
	for _, l := range limiters {
		require.NoError(t, l.Close())
	}
	await(t, "they have ended", func() bool { return !running() })
}

func TestErrorsOfLaterConnectionsHideThePassword(t *testing.T) {
	t.Parallel()
	// This server quotes the arguments of AUTH, and cuts long ones short.
	quoting := startRedis(t, "--rename-command", "HELLO", "", "--rename-command", "AUTH", "")
	for _, password := range []string{"hunter2", strings.Repeat("hunter2", 30)} {
		s := startRedis(t)
		s.protect(t, password)
		b := startSwitchboard(t, s)
		connected := dialURL("redis://:"+password+"@"+b.addr).must(t, threePerMinute())
		b.target.Store(quoting)
		s.must(t, "CLIENT", "KILL", "TYPE", "normal")
		for _, l := range []*redislimit.Limiter{connected, dialLazily(t, "redis://:"+password+"@"+b.addr)} {
			await(t, "AUTH is refused", func() bool {
				_, err := l.TakeContext(t.Context(), "a", 1)
				require.Error(t, err)
				require.NotContains(t, err.Error(), "hunter")
				return strings.Contains(err.Error(), "unknown command")
			})
		}
	}
}

func TestSentinelMayHaveItsOwnPasswordOrNone(t *testing.T) {
	t.Parallel()
	primary := startRedis(t)
	primary.protect(t, "hunter2")
	primary.must(t, "ACL", "SETUSER", "weir", "on", ">hunter3", "~*", "+@all")
	sentinel := startSentinel(t, primary, "hunter2")
	url := "redis://weir:hunter3@" + sentinel.addr + "?master_set=limits"
	take(t, dialURL(url).must(t, threePerMinute()), "a", 1)

	sentinel.protect(t, "hunter@4")
	sentinel.must(t, "ACL", "SETUSER", "watcher", "on", ">hunter5", "allchannels", "+@all")
	take(t, dialURL(url+"&sentinel_password=hunter%404").must(t, threePerMinute()), "a", 1)
	take(t, dialURL(url+"&sentinel_username=watcher&sentinel_password=hunter5").must(t, threePerMinute()), "a", 1)
	for _, url := range []string{url, url + "&sentinel_password=hunter6", "redis://" + sentinel.addr + "?master_set=limits"} {
		_, err := redislimit.Dial(url, threePerMinute())
		require.ErrorContains(t, err, "sentinel_password")
		require.NotContains(t, err.Error(), "hunter")
	}
}

func TestSentinelsMayUseTLS(t *testing.T) {
	t.Parallel()
	pem, primaryPort, sentinelPort := certificate(t), freePort(t), freePort(t)
	startRedis(t, "--tls-port", primaryPort, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no")
	plain := startSentinel(t, &server{addr: "127.0.0.1:" + primaryPort}, "",
		"tls-port "+sentinelPort, "tls-cert-file "+pem, "tls-key-file "+pem, "tls-auth-clients no")
	const options = "?master_set=limits&skip_verify"
	for _, address := range []string{plain.addr, "127.0.0.1:" + sentinelPort} {
		take(t, dialURL("rediss://"+address+options).must(t, threePerMinute()), "a", 1)
	}
	plain.protect(t, "hunter2")
	take(t, dialURL("rediss://:hunter2@127.0.0.1:"+sentinelPort+options).must(t, threePerMinute()), "a", 1)
	_, err := redislimit.Dial("rediss://:hunter2@"+plain.addr+options, threePerMinute())
	require.Error(t, err, "the password went without TLS")
}

// documentedACL returns the ACL command of docs/redis.md.
func documentedACL(t *testing.T) []string {
	page, err := os.ReadFile("../../docs/redis.md")
	require.NoError(t, err)
	line := regexp.MustCompile(`(?m)^ACL SETUSER .*`).Find(page)
	require.NotEmpty(t, line)
	return strings.Fields(string(line))
}

func TestDocumentedACLIsEnough(t *testing.T) {
	t.Parallel()
	acl := documentedACL(t)
	for name, launch := range map[string]func(*testing.T) []*server{
		"Cluster": func(t *testing.T) []*server { return startCluster(t, 3, nil) },
		"Valkey Cluster": func(t *testing.T) []*server {
			s := start(t, "valkey-server", "--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1")
			s.must(t, "CLUSTER", "ADDSLOTSRANGE", "0", "16383")
			await(t, "it is up", func() bool { return strings.Contains(s.ClusterInfo(t.Context()).Val(), "cluster_state:ok") })
			return []*server{s}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nodes := launch(t)
			for _, node := range nodes {
				node.must(t, acl...)
			}
			url := "redis://weir:PASSWORD@" + nodes[0].addr
			client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{nodes[0].addr}, Username: "weir", Password: "PASSWORD"})
			defer client.Close()
			for _, open := range []opener{dialURL(url), func(c redislimit.Config) (*redislimit.Limiter, error) { return redislimit.NewGoRedis(client, c) }} {
				for _, c := range []redislimit.Config{{Prefix: "weir", Rules: dailyQuota().Rules}, {Prefix: "weir", Rules: threePerMinute().Rules, Clock: threePerMinute().Clock}} {
					l := open.must(t, c)
					for range 20 {
						key := newPrefix()
						require.NoError(t, l.SettleContext(t.Context(), key, take(t, l, key, 2), -1))
						require.NoError(t, l.BlockContext(t.Context(), key, time.Hour))
						require.NoError(t, l.BlockContext(t.Context(), key, 0))
						require.NoError(t, l.ResetContext(t.Context(), key))
					}
				}
			}
			for _, node := range nodes {
				for _, refusal := range node.ACLLog(t.Context(), 100).Val() {
					require.Contains(t, refusal.Object, "client|", "clients do without CLIENT, and need the rest")
				}
				node.must(t, "ACL", "SETUSER", "weir", "-cluster")
			}
			if len(nodes) == 1 { // which has every key
				take(t, dialURL(url).must(t, redislimit.Config{Prefix: "weir", Rules: threePerMinute().Rules}), newPrefix(), 1)
				return
			}
			for _, url := range []string{url, url + "?addr=" + nodes[len(nodes)-1].addr} {
				_, err := redislimit.Dial(url, redislimit.Config{Prefix: "weir", Rules: threePerMinute().Rules})
				require.ErrorContains(t, err, "add +cluster|slots +cluster|shards")
			}
		})
	}
	t.Run("Sentinel", func(t *testing.T) {
		t.Parallel()
		s := startRedis(t)
		s.must(t, acl...)
		url := "redis://weir:PASSWORD@" + startSentinel(t, s, "").addr + "/1?master_set=limits"
		take(t, dialURL(url).must(t, redislimit.Config{Prefix: "weir", Rules: threePerMinute().Rules}), "a", 1)
	})
	t.Run("one server needs no Cluster commands", func(t *testing.T) {
		t.Parallel()
		s := startRedis(t)
		s.must(t, append(acl[:len(acl):len(acl)], "-cluster")...)
		take(t, dialURL("redis://weir:PASSWORD@"+s.addr).must(t, redislimit.Config{Prefix: "weir", Rules: threePerMinute().Rules}), "a", 1)
	})
}
