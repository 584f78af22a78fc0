package monitor_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

// Try a rule in shadow mode, see whom it would deny, and then enforce it.
func Example() {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(2, time.Hour, 2).Named("login")}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	m, err := monitor.New(limiter, monitor.Config{Shadow: true, ShowKeys: true})
	if err != nil {
		log.Fatal(err)
	}

	for range 3 {
		d, _ := m.TakeContext(context.Background(), "alice", 1)
		fmt.Println(d.Allowed, d.Reason)
	}
	s := m.Snapshot()
	fmt.Println(s.Rules[0].Rule, s.Rules[0].Allowed, s.Rules[0].Shadowed.Total(), s.Top.Keys)

	m.SetShadow(false)
	d, _ := m.TakeContext(context.Background(), "alice", 1)
	fmt.Println(d.Allowed, d.Reason)
	// Output:
	// true none
	// true none
	// true limited
	// login 2 1 [{alice 1}]
	// false limited
}

func ExampleHandler() {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.FixedWindow(1000, time.Hour)}})
	if err != nil {
		log.Fatal(err)
	}
	m, err := monitor.New(limiter, monitor.Config{Name: "api", Logger: slog.Default()})
	if err != nil {
		log.Fatal(err)
	}
	// Make calls through m, and keep its page away from the public.
	log.Fatal(http.ListenAndServe("127.0.0.1:6060", monitor.Handler(m)))
}
