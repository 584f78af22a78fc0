package fleet_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/weirtest"
)

func ExampleLeases() {
	// In production the shared backend is on a server, such as Redis.
	shared, err := weir.New(weir.Config{
		Rules: []weir.Rule{weir.FixedWindow(1_000_000, 24*time.Hour)},
		Clock: new(weirtest.Clock),
	})
	if err != nil {
		log.Fatal(err)
	}
	defer shared.Close()

	leases, err := fleet.NewLeases(shared, fleet.LeaseConfig{})
	if err != nil {
		log.Fatal(err)
	}
	admitted := 0
	for range 10_000 { // all but a few dozen are decided in memory
		if d, err := leases.TakeContext(context.Background(), "tenant-1", 1); err == nil && d.Allowed {
			admitted++
		}
	}
	if err := leases.Close(); err != nil { // gives back what was not spent
		log.Print(err)
	}
	fmt.Println(admitted, "admitted,", shared.Peek("tenant-1", 0).Remaining, "left")
	// Output: 10000 admitted, 990000 left
}
