package redislimit

import (
	"context"
	"errors"
	"fmt"
	neturl "net/url"
	"reflect"
	"strconv"
	"strings"

	"github.com/valkey-io/valkey-go"
)

// Dial connects to the server or Cluster at a URL, with valkey-go:
//
//	redis://[user:password@]host[:port][/db]
//	rediss://...                                  with TLS
//	unix://[user:password@]/path/to/socket[?db=N]
//
// It finds a Cluster by itself; further ?addr=host:port values name more seeds.
// [valkey.ParseURL] reads the other options. Dial fails if no server answers.
// After that, the Limiter reconnects as needed.
func Dial(url string, c Config) (*Limiter, error) {
	if err := c.Validate(); err != nil {
		return nil, err
	}
	option, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	option.DisableCache = true
	client, err := valkey.NewClient(option)
	if err != nil {
		if option.Password != "" && strings.Contains(err.Error(), option.Password) {
			// A server quotes the arguments of a command that it does not know.
			err = errors.New(strings.ReplaceAll(err.Error(), option.Password, "xxxxx"))
		}
		return nil, fmt.Errorf("redislimit: connecting to %s: %w", option.InitAddress[0], err)
	}
	conn := valkeyConn(client)
	conn.close = client.Close
	return newLimiter(conn, c), nil
}

// errURL does not quote the URL, since any part of a malformed one may be a
// password.
var errURL = errors.New("redislimit: the URL or one of its options is not valid; use redis://[user:password@]host[:port][/db], " +
	"rediss://... or unix:///path, and percent-encode the password")

func parseURL(url string) (valkey.ClientOption, error) {
	u, err := neturl.Parse(url)
	if err != nil {
		return valkey.ClientOption{}, errURL
	}
	// An @ in the query or fragment means that an unescaped ? or # cut the
	// password short, and that its first part would be taken for the host.
	stray := strings.Contains(u.RawQuery+u.Fragment, "@")
	if stray || u.Opaque != "" || u.Scheme == "unix" && (u.Path == "" || u.Host != "") || u.Scheme != "unix" && u.Host == "" {
		return valkey.ClientOption{}, errURL
	}
	if u.Path == "/" {
		u.Path = ""
	}
	option, err := valkey.ParseURL(u.String())
	if err != nil {
		return valkey.ClientOption{}, errURL
	}
	return option, nil
}

// NewValkey returns a Limiter on a valkey-go client, which Close leaves open.
// Leave the client's ConnLifetime unset: with it, the client resends commands
// that may have run.
func NewValkey(client valkey.Client, c Config) (*Limiter, error) {
	if err := checkClient(reflect.ValueOf(client)); err != nil {
		return nil, err
	}
	if err := c.Validate(); err != nil {
		return nil, err
	}
	return newLimiter(valkeyConn(client), c), nil
}

func valkeyConn(client valkey.Client) conn {
	return conn{
		sharded: client.Mode() == valkey.ClientModeCluster,
		close:   func() {},
		client:  addressOf(reflect.ValueOf(client)),
		eval: func(ctx context.Context, command, body string, keys []string, rules, calls string) (string, error) {
			cmd := client.B().Arbitrary(command).Args(body, strconv.Itoa(len(keys)))
			// Declare only the first key as a key, and pass the rest as
			// arguments. The command builder panics on keys in different slots if
			// its client could be a Cluster client.
			return client.Do(ctx, cmd.Keys(keys[0]).Args(keys[1:]...).Args(rules, calls).Build()).ToString()
		},
	}
}
