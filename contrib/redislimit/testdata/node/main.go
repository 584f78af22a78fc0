// Command node answers calls from standard input, one JSON value each. The tests build it
// against an earlier release.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/weirtest"
)

func main() {
	ctx, clock := context.Background(), new(weirtest.Clock)
	limiters := map[weir.Rule]*redislimit.Limiter{}
	for in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout); ; {
		var call struct {
			Op, Key string
			Rule    weir.Rule
			Now     time.Time
			N       int64
			Taken   weir.Decision
		}
		if in.Decode(&call) != nil {
			return
		}
		clock.Set(call.Now)
		var d weir.Decision
		var err error
		l := limiters[call.Rule]
		if l == nil {
			if l, err = redislimit.Dial(os.Args[1], redislimit.Config{Rules: []weir.Rule{call.Rule}, Clock: clock}); err != nil {
				log.Fatal(err)
			}
			limiters[call.Rule] = l
		}
		switch call.Op {
		case "take":
			d, err = l.TakeContext(ctx, call.Key, call.N)
		case "settle":
			err = l.SettleContext(ctx, call.Key, call.Taken, call.N)
		case "block":
			err = l.BlockContext(ctx, call.Key, time.Duration(call.N))
		}
		if err != nil {
			log.Fatal(err)
		}
		if err := out.Encode(d); err != nil {
			log.Fatal(err)
		}
	}
}
