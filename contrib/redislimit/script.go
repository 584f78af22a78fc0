package redislimit

import (
	"context"
	"crypto/sha1"
	_ "embed" // for the script
	"errors"
	"fmt"
	"strings"
)

var (
	//go:embed lua/head.lua
	luaHead string
	//go:embed lua/log.lua
	luaLog string
	//go:embed lua/meters.lua
	luaMeters string
	//go:embed lua/general.lua
	luaGeneral string
	//go:embed lua/main.lua
	luaMain string

	script     = luaHead + luaLog + luaMeters + luaGeneral + luaMain
	scriptHash = fmt.Sprintf("%x", sha1.Sum([]byte(script)))
)

// A conn hides the differences between a go-redis and a valkey-go client.
type conn struct {
	// eval sends EVAL or EVALSHA. It must not retry a command that may have run,
	// since that could charge twice.
	eval    func(ctx context.Context, command, body string, keys []string, rules, calls string) (string, error)
	close   func()
	sharded bool
	client  uintptr   // the address of the client, or 0
	pool    *connPool // nil unless the client is a go-redis one for a single server
}

func (c *conn) run(ctx context.Context, keys []string, rules, calls string) (string, error) {
	reply, err := c.eval(ctx, "EVALSHA", scriptHash, keys, rules, calls)
	if isServerError(err, "NOSCRIPT") {
		return c.eval(ctx, "EVAL", script, keys, rules, calls)
	}
	return reply, err
}

// isServerError reports whether err is, or wraps, the server's error with that
// code. Some proxies put "ERR " before the errors that they pass on.
func isServerError(err error, code string) bool {
	for ; err != nil; err = errors.Unwrap(err) {
		if strings.HasPrefix(strings.TrimPrefix(err.Error(), "ERR "), code) {
			return true
		}
	}
	return false
}

// isReadOnly reports whether a replica refused the script's first write, so that
// the script changed nothing. Before Redis 7, the code is inside another error.
func isReadOnly(err error) bool {
	return isServerError(err, "READONLY") || err != nil && strings.Contains(err.Error(), "-READONLY ")
}
