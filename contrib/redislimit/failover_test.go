package redislimit_test

import (
	"context"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
)

func dialURL(url string) opener {
	return func(c redislimit.Config) (*redislimit.Limiter, error) { return redislimit.Dial(url, c) }
}

func onGoRedis(t *testing.T, client redis.UniversalClient) *redislimit.Limiter {
	t.Cleanup(func() { _ = client.Close() })
	open := func(c redislimit.Config) (*redislimit.Limiter, error) { return redislimit.NewGoRedis(client, c) }
	return opener(open).must(t, threePerMinute())
}

func (s *server) port() string { return strings.TrimPrefix(s.addr, "127.0.0.1:") }

func (s *server) must(t *testing.T, command ...string) {
	t.Helper()
	args := make([]any, len(command))
	for i, arg := range command {
		args[i] = arg
	}
	require.NoError(t, s.Do(t.Context(), args...).Err())
}

// protect sets the server's password, unless it is empty.
func (s *server) protect(t *testing.T, password string) {
	if password != "" {
		s.must(t, "ACL", "SETUSER", "default", "resetpass", ">"+password)
		_ = s.Close()
		s.Client = redis.NewClient(&redis.Options{Addr: s.addr, Password: password})
	}
}

func (s *server) signal(t *testing.T, name string) {
	pid := strconv.Itoa(s.stat(t, "process_id:"))
	require.NotEqual(t, "0", pid)
	require.NoError(t, exec.Command("sh", "-c", "kill -"+name+" "+pid).Run())
}

// charges reports whether l can charge a new key promptly.
func charges(l weir.Backend) bool {
	ctx, cancel := context.WithTimeout(context.Background(), 250*time.Millisecond)
	defer cancel()
	d, err := l.TakeContext(ctx, newPrefix(), 1)
	return err == nil && d.Allowed && !d.Fallback
}

// slowestToResume returns how long the last of the limiters takes to charge the
// first of eight new keys in a row.
func slowestToResume(t *testing.T, limiters map[string]*redislimit.Limiter) (slowest time.Duration) {
	began, results := time.Now(), make(chan time.Duration)
	for name, l := range limiters {
		go func() {
			var took time.Duration
			for streak := 0; streak < 8 && took < 12*time.Second; {
				if streak++; !charges(l) {
					streak = 0
					time.Sleep(20 * time.Millisecond)
				}
				if streak <= 1 {
					took = time.Since(began)
				}
			}
			t.Logf("%s took %v", name, took.Round(time.Millisecond))
			results <- took
		}()
	}
	for range limiters {
		slowest = max(slowest, <-results)
	}
	return slowest
}

// within requires one of three trials to meet the bound. A busy machine can only
// make a trial slower.
func within(t *testing.T, bound time.Duration, trial func() time.Duration) {
	t.Helper()
	for range 3 {
		if trial() < bound {
			return
		}
	}
	t.Fatalf("no trial took less than %v", bound)
}

func TestLimitingFollowsAnAddressToTheNewPrimary(t *testing.T) {
	t.Parallel()
	for name, stale := range map[string]string{"READONLY": "yes", "MASTERDOWN": "no"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			within(t, 5*time.Second, func() time.Duration {
				old, next := startRedis(t, "--replica-serve-stale-data", stale), startRedis(t, "--repl-diskless-sync-delay", "600")
				b := startSwitchboard(t, old)
				limiters := map[string]*redislimit.Limiter{"Dial": dialURL("redis://"+b.addr).must(t, threePerMinute())}
				if stale == "yes" {
					limiters["go-redis"] = clients["go-redis"](t, b.addr, false).must(t, threePerMinute())
				}
				for _, l := range limiters {
					takeTogether(t, l, 50)
				}
				old.must(t, "REPLICAOF", "127.0.0.1", next.port())
				for _, l := range limiters {
					_, err := l.TakeContext(t.Context(), "a", 1)
					require.ErrorContains(t, err, name)
				}
				b.target.Store(next)
				return slowestToResume(t, limiters)
			})
		})
	}
}

// A Guard makes one call a second during an outage, so a failed call for each
// pooled connection would make the outage last.
func TestOneCallClearsAGoRedisPoolOfADemotedPrimary(t *testing.T) {
	t.Parallel()
	old, next := startRedis(t), startRedis(t)
	b := startSwitchboard(t, old)
	client := redis.NewClient(&redis.Options{Addr: b.addr, PoolSize: 10})
	l := onGoRedis(t, client)
	var held []*redis.Conn
	for range 10 {
		conn := client.Conn()
		require.NoError(t, conn.Ping(t.Context()).Err())
		held = append(held, conn)
	}
	for _, conn := range held {
		require.NoError(t, conn.Close())
	}
	old.must(t, "REPLICAOF", "127.0.0.1", next.port())
	b.target.Store(next)
	require.EqualValues(t, 2, take(t, l, "a", 1).Remaining)
}

func TestOwnValkeyClientLeavesADemotedPrimaryThatDisconnectsIt(t *testing.T) {
	t.Parallel()
	old, next := startRedis(t), startRedis(t)
	b := startSwitchboard(t, old)
	l := clients["valkey-go"](t, b.addr, false).must(t, threePerMinute())
	old.must(t, "REPLICAOF", "127.0.0.1", next.port())
	for range 50 { // enough to open each of the client's connections
		_, err := l.TakeContext(t.Context(), "a", 1)
		require.ErrorContains(t, err, "READONLY")
	}
	b.target.Store(next)
	old.must(t, "CLIENT", "KILL", "TYPE", "normal")
	await(t, "limiting resumes", func() bool { return charges(l) })
}

func TestDialReplacesSilentConnections(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	within(t, 3*time.Second, func() time.Duration {
		b := startSwitchboard(t, s)
		limiters := map[string]*redislimit.Limiter{}
		for name, callers := range map[string]int{"one caller": 1, "many callers": 200} {
			limiters[name] = dialURL("redis://"+b.addr).must(t, threePerMinute())
			takeTogether(t, limiters[name], callers)
		}
		b.muted.Store(b.accepted.Load())
		return slowestToResume(t, limiters)
	})
}

func TestCallOnASilentConnectionIsNotSentAgain(t *testing.T) {
	t.Parallel()
	b := startSwitchboard(t, startRedis(t))
	l := dialURL("redis://"+b.addr).must(t, threePerMinute())
	takeTogether(t, l, 1)
	for range 50 { // enough to open each of the client's connections
		take(t, l, "warm", 0)
	}
	b.deaf.Store(b.accepted.Load())
	_, err := l.TakeContext(t.Context(), "a", 1)
	require.Error(t, err)
	await(t, "it reconnects", func() bool {
		d, err := l.PeekContext(t.Context(), "a", 3)
		if err == nil {
			require.EqualValues(t, 2, d.Remaining)
		}
		return err == nil
	})
}

func TestWriteTimeoutLetsACallOutlastAStall(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	l := dialURL("redis://"+s.addr+"?write_timeout=1m").must(t, threePerMinute())
	s.must(t, "CLIENT", "PAUSE", "3000")
	require.EqualValues(t, 2, take(t, l, "a", 1).Remaining)
}

func TestLimitingResumesWhenASilentClusterNodeIsReplaced(t *testing.T) {
	t.Parallel()
	within(t, 3*time.Second, func() time.Duration {
		epoch := 0
		nodes := startCluster(t, 2, func(s *server) {
			epoch++ // with equal epochs, the nodes might still be settling them at the takeover
			s.must(t, "CLUSTER", "SET-CONFIG-EPOCH", strconv.Itoa(epoch))
			s.must(t, "CONFIG", "SET", "repl-diskless-sync-delay", "0")
		})
		primary, other := nodes[0], nodes[1]
		replica := startRedis(t, "--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1")
		for _, node := range nodes {
			replica.must(t, "CLUSTER", "MEET", "127.0.0.1", node.port(), node.bus)
		}
		ctx := t.Context()
		await(t, "the replica follows", func() bool { return replica.ClusterReplicate(ctx, primary.ClusterMyID(ctx).Val()).Err() == nil })
		await(t, "the replica is ready", func() bool {
			return strings.Contains(replica.ClusterInfo(ctx).Val(), "cluster_state:ok") &&
				strings.Contains(replica.Info(ctx).Val(), "master_link_status:up") &&
				strings.Contains(other.ClusterNodes(ctx).Val(), "slave")
		})
		limiters := map[string]*redislimit.Limiter{
			"Dial": dialURL("redis://"+primary.addr).must(t, threePerMinute()),
			"go-redis": onGoRedis(t, redis.NewClusterClient(&redis.ClusterOptions{
				Addrs:                      []string{primary.addr},
				ClusterStateReloadInterval: time.Second,
				ReadTimeout:                time.Second,
				DialTimeout:                time.Second,
				DialerRetries:              1,
			})),
		}
		slowestToResume(t, limiters)
		primary.signal(t, "STOP")
		replica.must(t, "CLUSTER", "FAILOVER", "TAKEOVER")
		await(t, "the promotion is known", func() bool {
			return regexp.MustCompile(replica.addr + `@\S+ master`).MatchString(other.ClusterNodes(ctx).Val())
		})
		return slowestToResume(t, limiters)
	})
}

// startSentinel runs a Sentinel that watches primary under the name "limits". It
// cannot use start, since a Sentinel needs a file and logs other words.
func startSentinel(t *testing.T, primary *server, password string, settings ...string) *server {
	for range 5 { // another process may take the port first
		port, dir := freePort(t), t.TempDir()
		config := "bind 127.0.0.1\nport " + port + "\nlogfile log\nsentinel monitor limits 127.0.0.1 " + primary.port() + " 1\n" +
			"sentinel down-after-milliseconds limits 600000\nsentinel failover-timeout limits 3000\n"
		if password != "" {
			config += "sentinel auth-pass limits " + password + "\n"
		}
		require.NoError(t, os.WriteFile(dir+"/conf", []byte(config+strings.Join(settings, "\n")+"\n"), 0o600))
		cmd := exec.Command("sh", "-c", "redis-server ./conf --sentinel & read -r _; kill -9 $!; wait")
		cmd.Dir = dir
		pipe, err := cmd.StdinPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		t.Cleanup(func() {
			_ = pipe.Close()
			_ = cmd.Wait()
		})
		var taken bool
		await(t, "the Sentinel starts", func() bool {
			log, _ := os.ReadFile(dir + "/log")
			taken = strings.Contains(string(log), "already in use")
			return taken || strings.Contains(string(log), "+monitor")
		})
		if !taken {
			s := &server{addr: "127.0.0.1:" + port}
			s.Client = redis.NewClient(&redis.Options{Addr: s.addr})
			t.Cleanup(func() { _ = s.Close() })
			await(t, "the Sentinel answers", func() bool { return s.Ping(t.Context()).Err() == nil })
			return s
		}
	}
	t.Fatal("the Sentinel found no free port")
	return nil
}

func TestLimitingResumesAfterASentinelFailover(t *testing.T) {
	t.Parallel()
	for name, password := range map[string]string{"open": "", "password": "hunter2"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			within(t, 5*time.Second, func() time.Duration {
				ctx := t.Context()
				primary := startRedis(t, "--repl-diskless-sync-delay", "0")
				primary.protect(t, password)
				replica := startRedis(t, "--masterauth", password, "--replicaof", "127.0.0.1", primary.port())
				replica.protect(t, password)
				await(t, "the replica is ready", func() bool { return strings.Contains(primary.Info(ctx).Val(), "state=online") })
				sentinel := startSentinel(t, primary, password)
				sentinel.protect(t, password)
				await(t, "the Sentinel knows the replica", func() bool {
					replicas := redis.NewMapStringStringSliceCmd(ctx, "SENTINEL", "REPLICAS", "limits")
					return sentinel.Process(ctx, replicas) == nil && len(replicas.Val()) == 1 && replicas.Val()[0]["master-link-status"] == "ok"
				})
				limiters := map[string]*redislimit.Limiter{
					"Dial": dialURL("redis://:"+password+"@"+sentinel.addr+"?master_set=limits").must(t, threePerMinute()),
					"go-redis": onGoRedis(t, redis.NewFailoverClient(&redis.FailoverOptions{
						MasterName: "limits", SentinelAddrs: []string{sentinel.addr}, Password: password, SentinelPassword: password,
					})),
				}
				for _, l := range limiters {
					take(t, l, "a", 1)
				}
				await(t, "the charges are replicated", func() bool { return replica.DBSize(ctx).Val() == 2 })
				primary.signal(t, "KILL")
				sentinel.must(t, "SENTINEL", "SET", "limits", "down-after-milliseconds", "1000")
				await(t, "the replica is promoted", func() bool { return strings.Contains(replica.Info(ctx).Val(), "role:master") })
				took := slowestToResume(t, limiters)
				for name, l := range limiters {
					require.EqualValues(t, 1, take(t, l, "a", 1).Remaining, name)
				}
				return took
			})
		})
	}
}

func TestDialAsksSentinelsAgainWhenThePrimaryChangesUnannounced(t *testing.T) {
	t.Parallel()
	old, next := startRedis(t), startRedis(t)
	sentinel := startSentinel(t, old, "")
	l := dialURL("redis://"+sentinel.addr+"?master_set=limits").must(t, threePerMinute())
	sentinel.must(t, "SENTINEL", "REMOVE", "limits")
	sentinel.must(t, "SENTINEL", "MONITOR", "limits", "127.0.0.1", next.port(), "1")
	old.signal(t, "KILL")
	await(t, "the new primary is used", func() bool { return charges(l) && next.DBSize(t.Context()).Val() > 0 })
}

func TestLostSentinelsAreRedialedSlowly(t *testing.T) {
	t.Parallel()
	sentinel := startSentinel(t, startRedis(t), "")
	b := startSwitchboard(t, sentinel)
	began := time.Now()
	l := dialURL("redis://"+b.addr+"?master_set=limits").must(t, threePerMinute())
	b.target.Store(nil)
	sentinel.signal(t, "KILL")
	await(t, "it has redialed", func() bool { return b.accepted.Load() > 20 })
	require.Greater(t, time.Since(began), time.Second)
	require.True(t, take(t, l, "a", 1).Allowed)
}
