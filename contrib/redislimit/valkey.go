package redislimit

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"

	"github.com/valkey-io/valkey-go"
)

// Dial connects to the server, Cluster or Sentinels at a URL, with valkey-go:
//
//	redis://[user:password@]host[:port][/db]
//	rediss://...                                  with TLS
//	unix://[user:password@]/path/to/socket[?db=N]
//
// It finds a Cluster by itself. With ?master_set=name the host is a Sentinel, and
// sentinel_username and sentinel_password give its credentials if they differ
// from the primary's. Further addr=host:port values name more seeds or Sentinels.
// A connection that owes an answer for 2 s, or for write_timeout, is given up.
// [valkey.ParseURL] reads the other options.
//
// Unless [Config.LazyConnect] is set, Dial fails if no server answers, or if it is a
// 32-bit one or may evict a quota. After that, the Limiter reconnects as needed, and
// leaves a primary that is demoted.
//
// It resumes within 5 s of a failover. It pings a quiet connection every 250 ms, and the
// calls on one that it gives up fail, and are not sent again. The option dial_timeout
// bounds opening a connection, by default to 5 s, and write_timeout replaces that too. A
// Cluster's failover can be noticed that much later if the old primary's host is gone.
//
// Percent-encode any password in the URL. Errors never hold it. Without credentials of
// their own, Sentinels are tried with no password and no TLS, and then with the URL's.
// Under TLS, each node's certificate must hold that node's name. One that is known only by
// its IP address may hold that, or the URL's host. On a Cluster of several shards, Dial
// fails if the user may not list the nodes, and names the permissions to add.
func Dial(url string, c Config) (*Limiter, error) {
	if err := c.Validate(); err != nil {
		return nil, err
	}
	target, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	return dial(target, c)
}

// dial is Dial for a valid Config.
func dial(target target, c Config) (*Limiter, error) {
	target.prefix = c.Prefix
	link := newLink(target)
	conn := conn{eval: link.eval, close: link.close, closed: link.life.Done(), eachPrimary: link.eachPrimary}
	conn.watchEviction(c)
	if first := link.replace(nil); !c.LazyConnect {
		if <-first.done; first.err != nil {
			link.close()
			return nil, fmt.Errorf("redislimit: %w", first.err)
		}
		conn.sharded = link.current.Load().Mode() == valkey.ClientModeCluster
		if err := conn.checkServer(c); err != nil {
			link.close()
			return nil, err
		}
	}
	return newLimiter(conn, c), nil
}

// checkServer returns an error if the server is unfit for config. A failure to find that out
// may pass, and is left to the calls.
func (c *conn) checkServer(config Config) error {
	if err := c.checkWidth(context.Background(), config.Prefix+":"); errors.Is(err, errNarrow) {
		return fmt.Errorf("redislimit: %w", err)
	}
	if c.eviction != nil && slices.ContainsFunc(config.Rules, isQuota) {
		return c.askEviction()
	}
	return nil
}

// NewValkey returns a Limiter on a valkey-go client, which Close leaves open.
// Leave the client's ConnLifetime unset: with it, the client resends commands
// that may have run. Unlike [Dial]'s, the client stays with a demoted primary
// until that closes the connection.
//
// So after you move a primary's address, run CLIENT KILL TYPE normal on the old one. For
// Sentinel, set ClientOption.Sentinel. A silent connection is noticed after
// ConnWriteTimeout, 10 s by default. On a Cluster the user must be allowed to list the
// nodes, or the client takes it for one server, and calls fail with MOVED.
func NewValkey(client valkey.Client, c Config) (*Limiter, error) {
	if client == nil {
		return nil, errNoClient
	}
	if err := c.Validate(); err != nil {
		return nil, err
	}
	life, end := context.WithCancel(context.Background())
	conn := conn{
		sharded: client.Mode() == valkey.ClientModeCluster,
		close:   end,
		closed:  life.Done(),
		client:  addressOf(reflect.ValueOf(client)),
		eval: func(ctx context.Context, command, body string, keys []string, rules, calls string) (string, error) {
			return evalValkey(ctx, client, command, body, keys, rules, calls)
		},
		eachPrimary: func(ctx context.Context, visit func(node) error) error { return eachValkeyPrimary(ctx, client, visit) },
	}
	conn.watchEviction(c)
	return newLimiter(conn, c), nil
}

// errCrossSlot is worded as a server's refusal, so that it is handled as one. A
// Limiter that connects lazily learns from it that the server is a Cluster.
var errCrossSlot = errors.New("CROSSSLOT the keys are in different slots of the Cluster; send them one by one")

func evalValkey(ctx context.Context, client valkey.Client, command, body string, keys []string, rules, calls string) (string, error) {
	if len(keys) > 1 && client.Mode() == valkey.ClientModeCluster && !inOneSlot(keys) {
		return "", errCrossSlot
	}
	cmd := client.B().Arbitrary(command).Args(body, strconv.Itoa(len(keys)))
	// Declare only the first key as a key, and pass the rest as arguments. The
	// command builder panics on keys in different slots if its client could be a
	// Cluster client.
	return client.Do(ctx, cmd.Keys(keys[0]).Args(keys[1:]...).Args(rules, calls).Build()).ToString()
}

func inOneSlot(keys []string) bool {
	first := slotOf(keys[0])
	return !slices.ContainsFunc(keys[1:], func(key string) bool { return slotOf(key) != first })
}
