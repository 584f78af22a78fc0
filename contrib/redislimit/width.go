package redislimit

import (
	"context"
	"errors"
)

// widthScript answers "narrow" if Lua's struct or %d cuts a number to 32 bits. They use C's
// long, so on such a server the script would store wrong times, and admit every call.
const widthScript = `local n = 2^52 + 1
local isWide = struct.unpack('>I7', struct.pack('>I7', n)) == n and string.format('%d', n) == '4503599627370497'
return isWide and 'wide' or 'narrow'`

var errNarrow = errors.New("the server's Lua cuts numbers to 32 bits, so it cannot keep limits; use a 64-bit build of Redis or Valkey")

// checkWidth returns errNarrow if the server that has key cannot run the script correctly.
func (c *conn) checkWidth(ctx context.Context, key string) error {
	reply, err := c.eval(ctx, "EVAL", widthScript, []string{key}, "", "")
	if reply == "narrow" {
		return errNarrow
	}
	return err
}
