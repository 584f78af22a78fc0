package redislimit_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
)

// overhear starts a MONITOR. Its result returns the commands since it was last called.
func overhear(t *testing.T, servers ...*server) func() string {
	var feeds []*bufio.Reader
	for _, s := range servers {
		conn, err := net.Dial("tcp", s.addr)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		_, err = io.WriteString(conn, "MONITOR\r\n")
		require.NoError(t, err)
		feed := bufio.NewReader(conn)
		_, err = feed.ReadString('\n')
		require.NoError(t, err)
		feeds = append(feeds, feed)
	}
	return func() string {
		var heard strings.Builder
		for i, feed := range feeds {
			servers[i].must(t, "ECHO", "that is all")
			for line := ""; !strings.Contains(line, "that is all"); heard.WriteString(line) {
				var err error
				line, err = feed.ReadString('\n')
				require.NoError(t, err)
			}
		}
		return heard.String()
	}
}

// namesKeys reports whether l sends the text of a new key.
func namesKeys(t *testing.T, l weir.Backend, heard func() string) bool {
	key := "secret" + newPrefix()
	take(t, l, key, 1)
	return strings.Contains(heard(), key)
}

func TestKeysTextNeverReachesTheServer(t *testing.T) {
	t.Parallel()
	logged := func(s *server) *server {
		s.must(t, "CONFIG", "SET", "slowlog-log-slower-than", "0", "slowlog-max-len", "100000")
		return s
	}
	one, valkey, nodes := logged(startRedis(t)), logged(start(t, "valkey-server")), startCluster(t, 2, func(s *server) { logged(s) })
	opens := map[string]opener{
		"Dial":     dialURL("redis://" + one.addr),
		"Sentinel": dialURL("redis://" + startSentinel(t, one, "").addr + "?master_set=limits"),
		"Ring":     goRedisOpener(t, redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": one.addr, "b": valkey.addr}})),
		"lazily": func(redislimit.Config) (*redislimit.Limiter, error) {
			return dialLazily(t, "redis://"+nodes[0].addr), nil
		},
	}
	for name, connect := range clients {
		opens["Redis by "+name], opens["Valkey by "+name] = connect(t, one.addr, false), connect(t, valkey.addr, false)
		opens["Cluster by "+name] = connect(t, nodes[0].addr, true)
	}
	servers, ctx := append(nodes, one, valkey), t.Context()
	heard := overhear(t, servers...)
	for name, open := range opens {
		for _, from := range []string{"", "weir"} {
			l := open.must(t, redislimit.Config{Prefix: newPrefix(), MigrateFrom: from, Rules: rules(t, "10/min", "10/hour log")})
			_, err := weir.TakeAll(ctx, weir.Claim{Backend: l, Key: "secret", N: 1}, weir.Claim{Backend: sibling(t, l, newPrefix(), l.Rules()...), Key: "secret", N: 1})
			require.NoError(t, err)
			require.NoError(t, l.SettleContext(ctx, "Bearer secret", take(t, l, "Bearer secret", 2), -1))
			require.NoError(t, l.BlockContext(ctx, "{secret}", time.Hour))
			require.NoError(t, l.ResetContext(ctx, "new secret"))
			commands := heard()
			require.Contains(t, commands, "HSET")
			require.False(t, strings.Contains(commands, "secret"), "%s, from %q", name, from)
		}
	}
	for _, s := range servers {
		require.NotContains(t, fmt.Sprint(s.Do(ctx, "SLOWLOG", "GET", -1).Val()), "secret")
		for _, name := range s.Keys(ctx, "*").Val() {
			require.NotContains(t, name+s.Dump(ctx, name).Val(), "secret")
		}
	}
}

func TestOnlyTheLimitersOwnOldKeysCount(t *testing.T) {
	t.Parallel()
	s, long := startRedis(t), strings.Repeat("ab", 32)
	heard := overhear(t, s)
	for _, c := range []struct {
		prefix, stored string
		isOwn          bool
	}{
		{"weir", "weir:alice:05", true},
		{"weir", "weir::00", true},
		{"weir", "weir:zone:alice:0a", true},
		{"weir", "weir:\n\xff*:03", true},
		{"weir", "weir:" + long + ":##", true},
		{"weir", "weir:zone:alice:05", false},
		{"weir", "weir:zone:" + long + ":##", false},
		{"weir", "weir:00", false},
		{"weir", "weirder:alice:05", false},
		{"weir:zone", "weir:zone:alice:05", true},
		{"weir:zone", "weir:zone:alice:0a", false},
		{`[a-z]?*\é`, `[a-z]?*\é:alice:05`, true},
		{"w*", "we:alice:05", false},
	} {
		s.must(t, "FLUSHALL")
		s.must(t, "HSET", c.stored, "s", "")
		l := dialURL("redis://"+s.addr).must(t, redislimit.Config{Prefix: c.prefix, Rules: rules(t, "10/min")})
		require.Equal(t, c.isOwn, namesKeys(t, l, heard), "%q under %q", c.stored, c.prefix)
	}
}

func TestNamingStopsOnceTheOldKeysHaveGone(t *testing.T) {
	t.Parallel()
	s, f := startRedis(t), fixtureNamed(t, "unnamed 30/month")
	l := dialURL("redis://"+s.addr).must(t, redislimit.Config{Prefix: f.Prefix, Rules: f.Rules, Clock: f.load(t, s)})
	heard := overhear(t, s)
	require.True(t, namesKeys(t, l, heard))
	require.Equal(t, f.Usage, usageText(t, l, f.Key))
	require.Equal(t, 1, s.stat(t, "cmdstat_scan:calls="))
	redislimit.OutdateSearch(l)
	await(t, "keys are not named", func() bool { return !namesKeys(t, l, heard) })
	require.Equal(t, f.Usage, usageText(t, l, f.Key))
}

func TestUsageIsKeptWhereTheSearchIsRefused(t *testing.T) {
	t.Parallel()
	denying, renamed, f := startRedis(t), startRedis(t, "--rename-command", "SCAN", ""), fixtureNamed(t, "blocked")
	denying.must(t, "ACL", "SETUSER", "default", "-scan")
	for _, s := range []*server{denying, renamed} {
		for _, connect := range clients {
			s.must(t, "FLUSHALL")
			f.check(t, connect(t, s.addr, false), redislimit.Config{Prefix: f.Prefix}, f.load(t, s))
		}
	}
	require.Equal(t, len(clients), denying.stat(t, "errorstat_NOPERM:count="), "it is not tried again")
}

// A scanHook runs before each SCAN of a go-redis client, and can fail it.
type scanHook func() error

func (scanHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (scanHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (h scanHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if cmd.Name() == "scan" {
			if err := h(); err != nil {
				return err
			}
		}
		return next(ctx, cmd)
	}
}

func (h scanHook) on(t *testing.T, s *server) opener {
	client := redis.NewClient(&redis.Options{Addr: s.addr})
	client.AddHook(h)
	return goRedisOpener(t, client)
}

// holdAfter lets so many steps of a search through, and holds the rest until they are released.
func holdAfter(t *testing.T, steps int64) (hook scanHook, release func()) {
	held, release := context.WithCancel(t.Context())
	var seen atomic.Int64
	return func() error {
		if seen.Add(1) > steps {
			<-held.Done()
		}
		return nil
	}, release
}

// fill stores so many keys of another program.
func (s *server) fill(t *testing.T, keys int) {
	s.must(t, "EVAL", "for i = 1, ARGV[1] do redis.call('SET', 'other' .. i, '') end return 1", "0", strconv.Itoa(keys))
}

func TestOnlyNewKeysWaitForTheSearch(t *testing.T) {
	t.Parallel()
	s, f := startRedis(t), fixtureNamed(t, "unnamed 30/month")
	c := redislimit.Config{Prefix: f.Prefix, Rules: f.Rules, Clock: f.load(t, s)}
	take(t, dialURL("redis://"+s.addr).must(t, c), "known", 1)
	hook, release := holdAfter(t, 0)
	l, closed, heard := hook.on(t, s).must(t, c), hook.on(t, s).must(t, c), overhear(t, s)
	require.EqualValues(t, 28, take(t, l, "known", 1).Remaining)

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := l.TakeContext(ctx, "secret", 1)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.NotRegexp(t, "secret|known", heard())

	before, results := s.scriptCalls(t), make(chan error, 2)
	claims := []weir.Claim{{Backend: l, Key: "known", N: 1}, {Backend: l, Key: f.Key, N: 1}}
	go func() { _, err := weir.TakeAll(t.Context(), claims...); results <- err }()
	go func() { results <- closed.ResetContext(t.Context(), "new") }()
	await(t, "the script has asked for the old keys", func() bool { return s.scriptCalls(t) >= before+2 })
	require.NoError(t, closed.Close())
	require.ErrorIs(t, <-results, redislimit.ErrClosed)
	release()
	require.NoError(t, <-results)
	require.Equal(t, []int64{27, 11}, remaining(t, claims))
	require.Zero(t, s.Exists(t.Context(), f.StoredAs).Val(), "it has been moved")
}

func TestFailedSearchIsTriedAgain(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	var failures atomic.Int64
	open, heard := scanHook(func() error {
		if failures.Add(-1) >= 0 {
			return io.EOF
		}
		return nil
	}).on(t, s), overhear(t, s)
	failures.Store(3)
	require.False(t, namesKeys(t, open.must(t, threePerMinute()), heard))

	// One that keeps failing neither stops new keys nor loses old ones.
	failures.Store(1000)
	f := fixtureNamed(t, "unnamed 30/month")
	l := open.must(t, redislimit.Config{Prefix: f.Prefix, Rules: f.Rules, Clock: f.load(t, s)})
	require.Equal(t, f.Usage, usageText(t, l, f.Key))
	failures.Store(0)
	redislimit.OutdateSearch(l)
	await(t, "keys are not named", func() bool { return !namesKeys(t, l, heard) })
}

func TestShardThatIsDownMayHoldOldKeys(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	ring := redis.NewRing(&redis.RingOptions{
		Addrs: map[string]string{"up": s.addr, "down": startSwitchboard(t, nil).addr}, HeartbeatFrequency: 10 * time.Millisecond,
	})
	open := goRedisOpener(t, ring)
	await(t, "the shard is known to be down", func() bool { return ring.Len() == 1 })
	require.True(t, namesKeys(t, open.must(t, threePerMinute()), overhear(t, s)))
}

func TestOutageAtStartSendsNoKeysText(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	b, heard := startSwitchboard(t, nil), overhear(t, s)
	l := dialLazily(t, "redis://"+b.addr)
	for range 10 {
		require.False(t, charges(l))
	}
	b.target.Store(s)
	await(t, "the server decides", func() bool {
		_, err := l.TakeContext(t.Context(), "secret", 1)
		return err == nil
	})
	require.False(t, strings.Contains(heard(), "secret"))
}

func TestMarkerSparesLaterStartsALongSearch(t *testing.T) {
	t.Parallel()
	s, ctx, f := startRedis(t), t.Context(), fixtureNamed(t, "unnamed 30/month")
	c, marker := redislimit.Config{Prefix: f.Prefix, Rules: f.Rules}, f.Prefix+":no-layout-1"
	s.fill(t, 5000)
	take(t, dialURL("redis://"+s.addr).must(t, c), "first", 1)
	require.Zero(t, s.Exists(ctx, marker).Val(), "the database is small")

	s.fill(t, 20_000)
	take(t, dialURL("redis://"+s.addr).must(t, c), "second", 1)
	await(t, "there is a marker", func() bool { return s.PTTL(ctx, marker).Val() > 24*time.Hour })

	hook, _ := holdAfter(t, 1)
	heard := overhear(t, s)
	require.False(t, namesKeys(t, hook.on(t, s).must(t, c), heard))

	hook, _ = holdAfter(t, 1)
	short, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	_, err := hook.on(t, s).must(t, redislimit.Config{Prefix: f.Prefix, MigrateFrom: "another", Rules: f.Rules}).TakeContext(short, "third", 1)
	require.ErrorIs(t, err, context.DeadlineExceeded, "it says nothing of another prefix")

	c.Clock = f.load(t, s) // as after a rollback
	l := dialURL("redis://"+s.addr).must(t, c)
	take(t, l, "fourth", 1)
	await(t, "the marker has gone", func() bool { return s.Exists(ctx, marker).Val() == 0 })
	require.Equal(t, f.Usage, usageText(t, l, f.Key))
}
