package redislimit_test

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/weirtest"
)

// A fixture is a key that release df038b7 wrote to Redis 7.0, on a supplied clock. It took 9, 7
// and 4 units over 35 minutes, refunded 2, and then did what the name says. The fields are what
// HGETALL then returned, in hex. The rest is what that release answered: the usage at
// fixtureTime and 20 minutes later, and then the delay of a reservation, if it could make one.
type fixture struct {
	Name, Prefix, Key string
	Rules, Plan       []weir.Rule
	StoredAs          string
	Fields            map[string][]string
	Usage, UsageLater []string
	NextTurn          string
}

var fixtureTime = time.Date(2027, time.March, 10, 9, 50, 0, 0, time.UTC)

func fixtures(t *testing.T) (all []fixture) {
	text, err := os.ReadFile("testdata/layout1.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &all))
	require.NotEmpty(t, all)
	return all
}

func fixtureNamed(t *testing.T, name string) fixture {
	all := fixtures(t)
	i := slices.IndexFunc(all, func(f fixture) bool { return f.Name == name })
	require.GreaterOrEqual(t, i, 0, name)
	return all[i]
}

// load stores the fixture, and returns a clock at its time.
func (f fixture) load(t *testing.T, client redis.Cmdable) *weirtest.Clock {
	for field, value := range f.Fields {
		require.NoError(t, client.HSet(t.Context(), f.StoredAs, unhex(t, field), unhex(t, strings.Join(value, ""))).Err())
	}
	clock := new(weirtest.Clock)
	clock.Set(fixtureTime)
	return clock
}

func usageText(t *testing.T, l *redislimit.Limiter, key string) (lines []string) {
	usage, err := l.UsageContext(t.Context(), key)
	require.NoError(t, err)
	for _, d := range usage {
		lines = append(lines, fmt.Sprintf("%d of %d left, debt %d, reason %v, retry after %v, reset after %v",
			d.Remaining, d.Limit, d.Debt, d.Reason, d.RetryAfter, d.ResetAfter))
	}
	return lines
}

// check opens a limiter on the fixture's rules, and expects what the old release answered.
func (f fixture) check(t *testing.T, open opener, c redislimit.Config, clock *weirtest.Clock) {
	c.Rules, c.Clock = f.Rules, clock
	l := open.must(t, c)
	if f.Plan != nil {
		l = planOf(t, l, f.Plan...)
	}
	if strings.HasPrefix(f.Name, "bare") { // It was a bucket and is now a quota, which does not refill.
		left, _, _ := strings.Cut(f.Usage[0], " ")
		for range 2 {
			require.Equal(t, left, strconv.FormatInt(take(t, l, f.Key, 0).Remaining, 10))
			clock.Advance(time.Hour)
		}
		return
	}
	require.Equal(t, f.Usage, usageText(t, l, f.Key))
	clock.Advance(20 * time.Minute)
	if f.Name != "in debt" { // An overdrawn sliding window now weighs in full in the next.
		require.Equal(t, f.UsageLater, usageText(t, l, f.Key))
	}
	if f.NextTurn != "" {
		require.Equal(t, f.NextTurn, reserve(t, l, f.Key, 1).Delay().String())
	}
}

func TestLayout1GivesTheSameUsage(t *testing.T) {
	t.Parallel()
	one, other, cluster := startRedis(t), startRedis(t), startCluster(t, 3, nil)
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": one.addr, "b": other.addr}})
	defer ring.Close()
	sharded := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{cluster[0].addr}})
	defer sharded.Close()
	onGoRedis := func(client redis.UniversalClient) opener {
		return func(c redislimit.Config) (*redislimit.Limiter, error) { return redislimit.NewGoRedis(client, c) }
	}
	for name, c := range map[string]struct {
		servers []*server
		client  redis.Cmdable
		open    opener
		moves   bool
	}{
		"one server":           {[]*server{one}, one.Client, clients["valkey-go"](t, one.addr, false), true},
		"Cluster by valkey-go": {cluster, sharded, clients["valkey-go"](t, cluster[0].addr, true), true},
		"Cluster by go-redis":  {cluster, sharded, onGoRedis(sharded), true},
		"Ring":                 {[]*server{one, other}, ring, onGoRedis(ring), false},
	} {
		for _, f := range fixtures(t) {
			t.Run(name+"/"+f.Name, func(t *testing.T) {
				for _, s := range c.servers {
					require.NoError(t, s.FlushAll(t.Context()).Err())
				}
				f.check(t, c.open, redislimit.Config{Prefix: "own", MigrateFrom: f.Prefix}, f.load(t, c.client))
				f.check(t, c.open, redislimit.Config{Prefix: f.Prefix}, f.load(t, c.client))
				require.Equal(t, c.moves, c.client.Exists(t.Context(), f.StoredAs).Val() == 0, "the old key has gone")
				require.Positive(t, c.client.PTTL(t.Context(), redislimit.StoredName(f.Prefix, f.Key)).Val())
			})
		}
	}
}

func TestMovedKeyLivesAsLongAsItsUsage(t *testing.T) {
	t.Parallel()
	s, f := startRedis(t), fixtureNamed(t, "unnamed 30/month")
	l := dialURL("redis://"+s.addr).must(t, redislimit.Config{Prefix: f.Prefix, Rules: f.Rules, Clock: f.load(t, s)})
	d := take(t, l, f.Key, 0)
	require.InDelta(t, d.ResetAfter, s.PTTL(t.Context(), redislimit.StoredName(f.Prefix, f.Key)).Val(), float64(time.Minute))
}

// A key may be idle from before the upgrade until after a later deploy.
func TestLayout1IsFoundUnderNewNumbers(t *testing.T) {
	t.Parallel()
	s, seen := startRedis(t), 0
	open := clients["valkey-go"](t, s.addr, false)
	for _, f := range fixtures(t) {
		if !strings.HasPrefix(f.Name, "unnamed") {
			continue
		}
		seen++
		var left int64
		_, err := fmt.Sscan(f.Usage[0], &left)
		require.NoError(t, err)
		raised := f.Rules[0]
		if raised.Limit += 100; raised.Burst > 0 {
			raised.Burst += 100
		}
		c := redislimit.Config{Prefix: "own", MigrateFrom: f.Prefix, Rules: []weir.Rule{raised}, Clock: f.load(t, s)}
		require.EqualValues(t, 130, take(t, open.must(t, c), f.Key, 0).Remaining, "under a shared prefix, that is another limiter's")
		reloaded := open.must(t, redislimit.Config{Prefix: "reloaded", MigrateFrom: f.Prefix, Rules: f.Rules, Clock: c.Clock})
		for range 10 {
			require.NoError(t, reloaded.SetRules(raised))
		}
		require.Equal(t, left+100, take(t, reloaded, f.Key, 0).Remaining, f.Name)
		c.Prefix, c.MigrateFrom = f.Prefix, ""
		require.Equal(t, left+100, take(t, open.must(t, c), f.Key, 0).Remaining, f.Name)
		require.EqualValues(t, 1, s.Exists(t.Context(), f.StoredAs).Val(), "a guess destroys nothing")
	}
	require.Equal(t, 8, seen)
}

func TestLimitersThatSharedAPrefixEachKeepTheirOwn(t *testing.T) {
	t.Parallel()
	f, nodes := fixtureNamed(t, "blocked"), startCluster(t, 3, nil)
	_, err := redislimit.Dial("redis://"+nodes[0].addr, redislimit.Config{Rules: f.Rules})
	require.ErrorContains(t, err, "Prefix")
	require.ErrorContains(t, err, "MigrateFrom")

	sharded := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{nodes[0].addr}})
	defer sharded.Close()
	one := startRedis(t)
	for addr, client := range map[string]redis.Cmdable{one.addr: one, nodes[0].addr: sharded} {
		clock := f.load(t, client)
		before := client.HGetAll(t.Context(), f.StoredAs).Val()
		open := func(prefix string, rules ...weir.Rule) *redislimit.Limiter {
			return dialURL("redis://"+addr).must(t, redislimit.Config{Prefix: prefix, MigrateFrom: f.Prefix, Rules: rules, Clock: clock})
		}
		login, api, unrelated := open("login", f.Rules[:2]...), open(f.Prefix, f.Rules[1:]...), open("other", weir.FixedWindow(41, time.Hour))
		require.NoError(t, login.ResetContext(t.Context(), f.Key))
		require.Equal(t, f.Usage[1:], usageText(t, api, f.Key), "its usage and its ban")
		require.EqualValues(t, 41, take(t, unrelated, f.Key, 0).Remaining)
		require.NoError(t, api.BlockContext(t.Context(), f.Key, 0))
		for range 2 { // Neither the reset nor the lifting is undone by a second import.
			require.EqualValues(t, 30, take(t, login, f.Key, 0).Remaining)
			require.True(t, take(t, login, f.Key, 0).Allowed)
			require.True(t, take(t, api, f.Key, 1).Allowed)
			clock.Advance(time.Minute)
		}
		require.Equal(t, before, client.HGetAll(t.Context(), f.StoredAs).Val())
		require.Greater(t, client.PTTL(t.Context(), redislimit.StoredName("login", f.Key)).Val(), 5*time.Hour, "it outlives the old key")
	}
}

// Caddy keeps a zone's rates and its concurrency rule in two limiters with one prefix.
func TestTwoLimitersMoveTheirPartsOfOneKey(t *testing.T) {
	t.Parallel()
	s, rates, running := startRedis(t), fixtureNamed(t, "named 30/hour fixed"), fixtureNamed(t, "named 30/1h concurrent")
	rates.Fields["73"] = append(rates.Fields["73"], running.Fields["73"][1])
	for _, unbatched := range []bool{false, true} {
		require.NoError(t, s.FlushAll(t.Context()).Err())
		c := redislimit.Config{Prefix: "any", Rules: rates.Rules, Clock: rates.load(t, s), DisableBatching: unbatched}
		owner := dialURL("redis://"+s.addr).must(t, c)
		claims := []weir.Claim{
			{Backend: sibling(t, owner, rates.Prefix, rates.Rules...), Key: rates.Key, N: 1},
			{Backend: sibling(t, owner, rates.Prefix, running.Rules...), Key: rates.Key, N: 1},
		}
		d, err := weir.TakeAll(t.Context(), claims...)
		require.NoError(t, err)
		require.True(t, d.Allowed)
		require.Equal(t, []int64{20, 11}, remaining(t, claims))
		require.Equal(t, unbatched, s.Exists(t.Context(), rates.StoredAs).Val() == 1)
	}
}

func TestJointTakeFetchesOldKeysFromOtherSlots(t *testing.T) {
	t.Parallel()
	s, f := startCluster(t, 1, nil)[0], fixtureNamed(t, "key with a hash tag")
	c := redislimit.Config{Prefix: "{own}", MigrateFrom: f.Prefix, Rules: f.Rules, Clock: f.load(t, s)}
	l := dialURL("redis://"+s.addr).must(t, c)
	claims := []weir.Claim{{Backend: l, Key: "new", N: 1}, {Backend: l, Key: f.Key, N: 1}}
	d, err := weir.TakeAll(t.Context(), claims...)
	require.NoError(t, err)
	require.True(t, d.Allowed)
	require.Equal(t, []int64{29, 17}, remaining(t, claims))
}

// A Cluster refuses a script while one of its two keys may have left with the slot.
func TestKeyIsDecidedWhileItsSlotMoves(t *testing.T) {
	t.Parallel()
	nodes, ctx := startCluster(t, 2, nil), t.Context()
	slot := nodes[0].ClusterKeySlot(ctx, nameOf("k")).Val()
	from, to := nodes[slot/8192], nodes[1-slot/8192]
	from.must(t, "HSET", "weir:{weir:k:01}:0b", "s", "") // An old key of the slot makes limiters send two names.
	var limiters []*redislimit.Limiter
	for _, connect := range clients {
		limiters = append(limiters, connect(t, from.addr, true).must(t, redislimit.Config{Prefix: "weir", Rules: rules(t, "10/month")}))
	}
	take(t, limiters[0], "k", 1)
	to.must(t, "CLUSTER", "SETSLOT", strconv.FormatInt(slot, 10), "IMPORTING", from.ClusterMyID(ctx).Val())
	from.must(t, "CLUSTER", "SETSLOT", strconv.FormatInt(slot, 10), "MIGRATING", to.ClusterMyID(ctx).Val())
	for i, l := range limiters {
		require.EqualValues(t, 8-i, take(t, l, "k", 1).Remaining)
	}
	require.Positive(t, from.stat(t, "errorstat_TRYAGAIN:count=")+to.stat(t, "errorstat_TRYAGAIN:count="))
}

func TestDisabledMigrationSendsNoKeyText(t *testing.T) {
	t.Parallel()
	s := startRedis(t, "--slowlog-log-slower-than", "0")
	s.must(t, "HSET", "other:alice:05", "s", "")
	for _, disabled := range []bool{false, true} {
		require.NoError(t, s.Do(t.Context(), "SLOWLOG", "RESET").Err())
		l := dialURL("redis://"+s.addr).must(t, redislimit.Config{Prefix: "api", Rules: rules(t, "10/min"), DisableMigration: disabled})
		take(t, sibling(t, l, "other", l.Rules()...), "secret", 1)
		require.Equal(t, !disabled, strings.Contains(fmt.Sprint(s.SlowLogGet(t.Context(), 100).Val()), "secret"))
	}
}
