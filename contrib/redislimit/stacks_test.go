package redislimit_test

import (
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/internal/stacks"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

func TestEveryStackOnRedis(t *testing.T) {
	t.Parallel()
	open := clients["valkey-go"](t, startRedis(t).addr, false)
	store := func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
		return open.must(t, redislimit.Config{Rules: rules, Clock: clock, Prefix: newPrefix(), DisableMigration: true})
	}
	chosen := stacks.All()
	if testrig.SeedDivisor > 1 { // the race detector has time for only the stack that the manual recommends
		chosen = []stacks.Stack{{stacks.Monitor, stacks.Leases, stacks.Guard}}
	}
	t.Run("conforms", func(t *testing.T) {
		t.Parallel()
		stacks.Conform(t, store, chosen...)
	})
	t.Run("equals the bare store", func(t *testing.T) {
		t.Parallel()
		stacks.Compare(t, store, chosen...)
	})
}
