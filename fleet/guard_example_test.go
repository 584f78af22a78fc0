package fleet_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

// unreachable stands for a shared backend whose server is down.
type unreachable struct{ weir.Backend }

func (unreachable) Rules() []weir.Rule { return []weir.Rule{weir.SlidingLog(30, time.Hour)} }

func (unreachable) TakeContext(context.Context, string, int64) (weir.Decision, error) {
	return weir.Decision{}, errors.New("connection refused")
}

// While the server is down, each of three nodes admits a third of the limit.
func ExampleNewGuard() {
	guard, err := fleet.NewGuard(unreachable{}, fleet.GuardConfig{Fallback: fleet.FallbackLocal, Nodes: 3})
	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close()

	passed := 0
	for range 100 {
		if d, err := guard.TakeContext(context.Background(), "alice", 1); err == nil && d.Allowed {
			passed++
		}
	}
	active, _, fallbacks := guard.Outage()
	fmt.Printf("outage: %v; passed %d of %d\n", active, passed, fallbacks)
	// Output: outage: true; passed 10 of 100
}
