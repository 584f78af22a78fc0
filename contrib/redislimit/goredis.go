package redislimit

import (
	"context"
	"fmt"
	"reflect"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/typednil"
)

// NewGoRedis returns a Limiter on a go-redis client, which Close leaves open.
// Whatever the client's options, a command that may have run is not sent again,
// and calls return when their context ends.
func NewGoRedis(client redis.UniversalClient, c Config) (*Limiter, error) {
	if err := checkClient(reflect.ValueOf(client)); err != nil {
		return nil, err
	}
	if err := c.Validate(); err != nil {
		return nil, err
	}
	_, single := client.(*redis.Client)
	return newLimiter(conn{
		sharded: !single,
		close:   func() {},
		client:  addressOf(reflect.ValueOf(client)),
		eval: func(ctx context.Context, command, body string, keys []string, rules, calls string) (string, error) {
			reply, err := evalGoRedis(ctx, client, command, body, keys, rules, calls)
			if single && isReadOnly(err) {
				// go-redis closes a connection that answers READONLY, but the rest of
				// its pool leads to the same server. Use those up, and try a new one.
				for left := client.PoolStats().IdleConns + 1; left > 0 && isReadOnly(err); left-- {
					reply, err = evalGoRedis(ctx, client, command, body, keys, rules, calls)
				}
			}
			return reply, err
		},
	}, c), nil
}

func evalGoRedis(ctx context.Context, client redis.UniversalClient, command, body string, keys []string, rules, calls string) (string, error) {
	args := append(make([]any, 0, len(keys)+5), command, body, len(keys))
	for _, key := range keys {
		args = append(args, key)
	}
	cmd := redis.NewCmd(ctx, append(args, rules, calls)...)
	cmd.SetFirstKeyPos(3)
	if err := client.Process(ctx, sentOnce{cmd}); err != nil {
		return "", err
	}
	return cmd.Text()
}

// sentOnce is a command that go-redis does not retry.
type sentOnce struct{ *redis.Cmd }

func (sentOnce) NoRetry() bool { return true }

func checkClient(client reflect.Value) error {
	if what := typednil.Describe(client); what != "" {
		return fmt.Errorf("redislimit: the client is %s; give one, or use Dial", what)
	}
	return nil
}
