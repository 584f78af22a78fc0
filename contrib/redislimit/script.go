package redislimit

import (
	"context"
	"crypto/sha1"
	"embed"
	"errors"
	"fmt"
	"strings"
)

//go:embed lua
var luaFiles embed.FS

var (
	// A script makes its functions anew on each call. Those that the short path does not need
	// are inside another, so that most calls make only that one.
	script = joinLua("head") + "local function loadGeneral()\n" +
		joinLua("log", "bucket", "meters", "pairing", "stored", "carry", "turns", "ids", "layout1", "general") +
		"return newGeneral()\nend\n" + joinLua("main")
	scriptHash = fmt.Sprintf("%x", sha1.Sum([]byte(script)))
)

// joinLua returns the files of those names, of which each may use what is before it.
func joinLua(names ...string) string {
	var joined strings.Builder
	for _, name := range names {
		text, _ := luaFiles.ReadFile("lua/" + name + ".lua") // they are embedded
		joined.Write(text)
	}
	return joined.String()
}

// A conn hides the differences between a go-redis and a valkey-go client.
type conn struct {
	// eval sends EVAL or EVALSHA. It must not retry a command that may have run,
	// since that could charge twice.
	eval    func(ctx context.Context, command, body string, keys []string, rules, calls string) (string, error)
	close   func()
	closed  <-chan struct{} // is closed by close
	sharded bool
	ring    bool      // the client places keys by a hash of its own, and not by their slots
	client  uintptr   // the address of the client, or 0
	pool    *connPool // nil unless the client is a go-redis one for a single server
	// eachPrimary visits them all at once, and returns an error if a visit does or if it has
	// missed one. It is nil if the client does not show them.
	eachPrimary func(ctx context.Context, visit func(node) error) error
	eviction    *survey[evictionAnswer] // nil if eviction is allowed, or cannot be seen
}

func (c *conn) run(ctx context.Context, keys []string, rules, calls string) (string, error) {
	reply, err := c.eval(ctx, "EVALSHA", scriptHash, keys, rules, calls)
	if !isServerError(err, "NOSCRIPT") {
		return reply, err
	}
	// A server is given the script only once it has passed, so one that has it needs no check.
	if err := c.checkWidth(ctx, keys[0]); err != nil {
		return "", err
	}
	return c.eval(ctx, "EVAL", script, keys, rules, calls)
}

// An unquoted error leaves out what a server has repeated of a command. That can be a password,
// or the old name of any key in the batch, which has the key's text.
type unquoted struct{ error }

func (e unquoted) Unwrap() error { return e.error }

func (e unquoted) Error() string {
	text, _, _ := strings.Cut(e.error.Error(), ", with args beginning with")
	return text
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
