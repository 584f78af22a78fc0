package redislimit

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
	"github.com/valkey-io/valkey-go"
)

// A node is one server, for the commands that are not routed by a key.
type node interface {
	// memory returns the answer to INFO memory.
	memory(ctx context.Context) (string, error)
	// scan does one step of a SCAN. The last returns the cursor 0.
	scan(ctx context.Context, cursor uint64, pattern string) (names []string, next uint64, err error)
}

// scanStep is how many keys a step of a SCAN looks at, which takes about a millisecond.
const scanStep = 1000

// isRefusal reports whether an ACL, a renamed command or a proxy keeps a node from running a
// command, so that there is no use in trying again soon.
func isRefusal(err error) bool {
	if err == nil {
		return false
	}
	text := strings.ToLower(err.Error())
	return isServerError(err, "NOPERM") || strings.Contains(text, "unknown command") || strings.Contains(text, "unsupported")
}

type valkeyNode struct{ valkey.Client }

func (n valkeyNode) memory(ctx context.Context) (string, error) {
	return n.do(ctx, "INFO", "memory").ToString()
}

func (n valkeyNode) scan(ctx context.Context, cursor uint64, pattern string) ([]string, uint64, error) {
	step, err := n.do(ctx, "SCAN", strconv.FormatUint(cursor, 10), "MATCH", pattern, "COUNT", strconv.Itoa(scanStep)).AsScanEntry()
	return step.Elements, step.Cursor, err
}

// do sends a command once. valkey-go would retry one that it knew to be a read without end.
func (n valkeyNode) do(ctx context.Context, command ...string) valkey.ValkeyResult {
	return n.Do(ctx, n.B().Arbitrary(command...).Build())
}

// isReplica is false for a node that does not say.
func (n valkeyNode) isReplica(ctx context.Context) bool {
	fields, _ := n.do(ctx, "ROLE").ToArray()
	if len(fields) == 0 {
		return false
	}
	role, _ := fields[0].ToString()
	return role == "slave"
}

// eachValkeyPrimary is conn.eachPrimary for a valkey-go client.
func eachValkeyPrimary(ctx context.Context, client valkey.Client, visit func(node) error) (err error) {
	nodes := client.Nodes() // which include replicas
	results := make(chan error)
	for _, one := range nodes {
		go func() {
			if n := (valkeyNode{one}); len(nodes) > 1 && n.isReplica(ctx) {
				results <- nil
			} else {
				results <- visit(n)
			}
		}()
	}
	for range nodes {
		err = cmp.Or(err, <-results)
	}
	if len(nodes) == 0 {
		return errMissingNodes
	}
	return err
}

type goRedisNode struct {
	client *redis.Client
	room   waitingRoom
}

func (n goRedisNode) memory(ctx context.Context) (info string, err error) {
	err = n.room.do(ctx, n.client, func() (err error) {
		info, err = n.client.Info(ctx, "memory").Result()
		return err
	})
	return info, err
}

func (n goRedisNode) scan(ctx context.Context, cursor uint64, pattern string) (names []string, next uint64, err error) {
	err = n.room.do(ctx, n.client, func() (err error) {
		names, next, err = n.client.Scan(ctx, cursor, pattern, scanStep).Result()
		return err
	})
	return names, next, err
}

var errMissingNodes = errors.New("some of the servers are down")

// goRedisPrimaries returns conn.eachPrimary for a go-redis client, or nil if it is of a type
// that does not show its servers.
func goRedisPrimaries(client redis.UniversalClient, room waitingRoom) func(context.Context, func(node) error) error {
	var each func(context.Context, func(context.Context, *redis.Client) error) error
	switch client := client.(type) {
	case *redis.Client:
		each = func(ctx context.Context, visit func(context.Context, *redis.Client) error) error {
			return visit(ctx, client)
		}
	case *redis.ClusterClient:
		each = client.ForEachMaster
	case *redis.Ring:
		each = func(ctx context.Context, visit func(context.Context, *redis.Client) error) error {
			// ForEachShard passes over the shards that are down.
			if up := client.Len(); up < max(1, len(client.Options().Addrs)) {
				return cmp.Or(client.ForEachShard(ctx, visit), errMissingNodes)
			}
			return client.ForEachShard(ctx, visit)
		}
	default:
		return nil
	}
	return func(ctx context.Context, visit func(node) error) error {
		return each(ctx, func(_ context.Context, one *redis.Client) error { return visit(goRedisNode{one, room}) })
	}
}
