package weir_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/netip"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

func ExampleLimiter_Allow() {
	limiter, err := weir.New(weir.Config{
		Rules: []weir.Rule{weir.TokenBucket(10, time.Hour, 2)}, // 10 an hour, 2 at once
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	for _, user := range []string{"alice", "alice", "alice", "bob"} {
		fmt.Println(user, limiter.Allow(user))
	}
	// Output:
	// alice true
	// alice true
	// alice false
	// bob true
}

func ExampleLimiter_Take() {
	limiter, err := weir.New(weir.Config{
		Rules: []weir.Rule{
			weir.TokenBucket(1, time.Second, 100).Named("burst"),
			weir.FixedWindow(1000, time.Hour).Named("hourly"),
		},
		Clock: new(weirtest.Clock), // stands still, for steady output; leave it out in real use
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	for _, cost := range []int64{70, 70, 500} {
		switch d := limiter.Take("alice", cost); {
		case d.Allowed:
			fmt.Printf("%d of %d left\n", d.Remaining, d.Limit)
		case d.RetryAfter == weir.Never:
			fmt.Printf("%s never holds %d\n", d.Rule, cost)
		default:
			fmt.Printf("%s refuses; retry in %v\n", d.Rule, d.RetryAfter)
		}
	}
	// Output:
	// 30 of 100 left
	// burst refuses; retry in 40s
	// burst never holds 500
}

// Reserve charges at once and says when to act, so the caller need not block.
func ExampleLimiter_AllowID() {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, 1)}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	for _, client := range []string{"2001:db8::1", "2001:db8::2", "192.0.2.1"} {
		fmt.Println(client, limiter.AllowID(weir.AddrID(netip.MustParseAddr(client))))
	}
	// Output:
	// 2001:db8::1 true
	// 2001:db8::2 false
	// 192.0.2.1 true
}

// A UDP server gathers packets, and limits each batch by address.
func ExampleLimiter_AllowBatch() {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(10, time.Hour, 2)}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	server, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	// The server is its own client here.
	for _, text := range []string{"one", "two", "three"} {
		if _, err := server.WriteTo([]byte(text), server.LocalAddr()); err != nil {
			log.Fatal(err)
		}
	}

	// A busy server would fill a batch with one system call, by the ReadBatch method of
	// golang.org/x/net/ipv4.
	const size = 3
	var (
		packets [size][]byte
		keys    [size]string
		allowed [size]bool
	)
	for i := range size {
		buffer := make([]byte, 1500)
		n, from, err := server.ReadFromUDPAddrPort(buffer)
		if err != nil {
			log.Fatal(err)
		}
		packets[i], keys[i] = buffer[:n], weir.IDKey(weir.AddrID(from.Addr()))
	}
	limiter.AllowBatch(allowed[:], keys[:])
	for i, packet := range packets {
		fmt.Printf("%s %t\n", packet, allowed[i])
	}
	// Output:
	// one true
	// two true
	// three false
}

func ExampleLimiter_Reserve() {
	limiter, err := weir.New(weir.Config{
		Rules: []weir.Rule{weir.PerSecond(0.5, 2)}, // one every 2 s, 2 at once
		Clock: new(weirtest.Clock),                 // stands still, for steady output; leave it out in real use
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	schedule := func(job string) weir.Reservation {
		r := limiter.Reserve("alice", 1, 5*time.Second)
		if r.OK() {
			fmt.Println(job, "may start in", r.Delay())
		} else {
			fmt.Println(job, "would wait too long, and is not charged")
		}
		return r
	}
	schedule("a")
	schedule("b")
	schedule("c")
	d := schedule("d")
	schedule("e")
	d.Cancel() // its turn is free again
	schedule("f")
	// Output:
	// a may start in 0s
	// b may start in 0s
	// c may start in 2s
	// d may start in 4s
	// e would wait too long, and is not charged
	// f may start in 4s
}

// A ticket holds a unit until it is released, and renews it meanwhile.
func ExampleConcurrency() {
	uploads, err := weir.New(weir.Config{Rules: []weir.Rule{weir.Concurrency(2, time.Minute)}})
	if err != nil {
		log.Fatal(err)
	}
	defer uploads.Close()

	begin := func(user string) *weir.Ticket {
		ticket, err := weir.Acquire(context.Background(), weir.Claim{Backend: uploads, Key: user, N: 1})
		if err != nil {
			log.Fatal(err)
		}
		return ticket
	}
	end := func(ticket *weir.Ticket) {
		if err := ticket.Release(); err != nil {
			log.Print(err)
		}
	}
	first, second, third := begin("alice"), begin("alice"), begin("alice")
	defer end(second)
	fmt.Println("a third at once:", third.Allowed)

	end(first)
	fourth := begin("alice")
	defer end(fourth)
	fmt.Println("after a release:", fourth.Allowed)
	// Output:
	// a third at once: false
	// after a release: true
}

func ExampleLimiter_SetRules() {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.SlidingLog(100, time.Hour)}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	fmt.Println(limiter.Take("alice", 80).Remaining)

	// The limit rises, and the 80 units stay in use.
	if err := limiter.SetRules(weir.SlidingLog(500, time.Hour)); err != nil {
		log.Fatal(err)
	}
	fmt.Println(limiter.Peek("alice", 1).Remaining)
	// Output:
	// 20
	// 420
}

func ExampleLimiter_WithRules() {
	free, err := weir.New(weir.Config{Rules: []weir.Rule{weir.SlidingLog(100, time.Hour)}})
	if err != nil {
		log.Fatal(err)
	}
	defer free.Close()
	pro, err := free.WithRules(weir.SlidingLog(5000, time.Hour))
	if err != nil {
		log.Fatal(err)
	}

	free.Take("alice", 100)
	fmt.Println(pro.Take("alice", 30).Remaining, "left after an upgrade")
	fmt.Println(free.Usage("alice")[0].Debt, "over after a downgrade")
	// Output:
	// 4870 left after an upgrade
	// 30 over after a downgrade
}

func ExampleCalendar() {
	paris, err := time.LoadLocation("Europe/Paris")
	if err != nil {
		log.Fatal(err)
	}
	clock := new(weirtest.Clock)
	clock.Set(time.Date(2027, time.March, 20, 12, 0, 0, 0, paris))
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.Calendar(1000, weir.Month, paris)}, Clock: clock})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	d := limiter.Take("acme", 400)
	fmt.Println(d.Remaining, "left until", d.Time().Add(d.ResetAfter).In(paris))
	// Output: 600 left until 2027-04-01 00:00:00 +0200 CEST
}

func ExampleLimiter_Move() {
	free, err := weir.New(weir.Config{Rules: []weir.Rule{weir.SlidingLog(100, time.Hour)}})
	if err != nil {
		log.Fatal(err)
	}
	defer free.Close()
	pro, err := weir.New(weir.Config{Rules: []weir.Rule{weir.SlidingLog(5000, time.Hour)}})
	if err != nil {
		log.Fatal(err)
	}
	defer pro.Close()

	free.Take("alice", 100)
	free.Move("alice", pro) // she upgrades
	fmt.Println(pro.Peek("alice", 1).Remaining)
	// Output: 4900
}

// The plans share one limiter, and each ceiling has its own. A request is charged to
// its user, its tenant and the whole service, or to none of them.
func Example_plans() {
	clock := new(weirtest.Clock) // stands still, for steady output; leave it out in real use
	perMinute := func(name string, limit int64) *weir.Limiter {
		limiter, err := weir.New(weir.Config{
			Rules: []weir.Rule{weir.FixedWindow(limit, time.Minute).Named(name)},
			Clock: clock,
		})
		if err != nil {
			log.Fatal(err)
		}
		return limiter
	}
	free := perMinute("free", 10)
	pro, err := free.WithRules(weir.FixedWindow(100, time.Minute).Named("pro"))
	if err != nil {
		log.Fatal(err)
	}
	plans := map[string]*weir.Limiter{"free": free, "pro": pro}
	tenants, global := perMinute("tenant", 150), perMinute("global", 200)

	request := func(tenant, user, plan string, cost int64) {
		d, err := weir.TakeAll(context.Background(),
			weir.Claim{Backend: plans[plan], Key: weir.JoinKey(tenant, user), N: cost},
			weir.Claim{Backend: tenants, Key: tenant, N: cost},
			weir.Claim{Backend: global, N: cost},
		)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%s asks for %d: allowed=%t, %s has %d left\n", user, cost, d.Allowed, d.Rule, d.Remaining)
	}
	request("acme", "alice", "pro", 100)
	request("acme", "bob", "pro", 60)
	request("acme", "bob", "pro", 45) // the denial cost him nothing
	request("zenith", "carol", "free", 8)
	request("zenith", "carol", "free", 8)
	request("zenith", "dave", "pro", 60)
	// Output:
	// alice asks for 100: allowed=true, pro has 0 left
	// bob asks for 60: allowed=false, tenant has 50 left
	// bob asks for 45: allowed=true, tenant has 5 left
	// carol asks for 8: allowed=true, free has 2 left
	// carol asks for 8: allowed=false, free has 2 left
	// dave asks for 60: allowed=false, global has 47 left
}

// A language model's cost is known only afterwards, so charge an estimate and
// settle the real cost. Requests and tokens are different units, so each has a
// limiter of its own.
func Example_tokenBudget() {
	clock := new(weirtest.Clock) // stands still, for steady output; leave it out in real use
	requests, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(60, time.Minute, 60).Named("requests")}, Clock: clock})
	if err != nil {
		log.Fatal(err)
	}
	defer requests.Close()
	tokens, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(6000, time.Minute, 6000).Named("tokens")}, Clock: clock})
	if err != nil {
		log.Fatal(err)
	}
	defer tokens.Close()

	complete := func(user string, estimate int64, callModel func() (used int64)) {
		ticket, err := weir.Acquire(context.Background(),
			weir.Claim{Backend: requests, Key: user, N: 1},
			weir.Claim{Backend: tokens, Key: user, N: estimate},
		)
		if err != nil {
			log.Fatal(err)
		}
		if !ticket.Allowed {
			fmt.Printf("out of %s; retry in %v\n", ticket.Rule, ticket.RetryAfter)
			return
		}
		used := callModel()
		if err := ticket.Settle(1, used); err != nil { // claim 1 is the tokens
			log.Print(err)
		}
		fmt.Printf("used %d, %d left\n", used, tokens.Peek(user, 0).Remaining)
	}
	complete("alice", 4000, func() int64 { return 1500 }) // 2,500 are given back
	complete("alice", 4000, func() int64 { return 5500 }) // 1,000 are owed
	complete("alice", 1000, func() int64 { return 1000 })
	// Output:
	// used 1500, 4500 left
	// used 5500, 0 left
	// out of tokens; retry in 20s
}

// Only failures count, and the third in ten minutes locks the account for an
// hour. The attempt is charged before the password is checked, so guesses made
// in parallel cannot slip past the limit.
func Example_loginGuard() {
	clock := new(weirtest.Clock) // leave it out in real use
	failures, err := weir.New(weir.Config{Rules: []weir.Rule{weir.SlidingLog(3, 10*time.Minute)}, Clock: clock})
	if err != nil {
		log.Fatal(err)
	}
	defer failures.Close()

	login := func(account string, passwordIsRight func() bool) string {
		ticket, err := weir.Acquire(context.Background(), weir.Claim{Backend: failures, Key: account, N: 1})
		if err != nil {
			log.Fatal(err)
		}
		if !ticket.Allowed {
			return fmt.Sprint("locked for ", ticket.RetryAfter)
		}
		if passwordIsRight() {
			if err := ticket.Cancel(); err != nil {
				log.Print(err)
			}
			return "welcome"
		}
		if ticket.Remaining == 0 {
			if err := failures.Block(account, time.Hour); err != nil {
				log.Print(err)
			}
		}
		return fmt.Sprint("wrong password; tries left: ", ticket.Remaining)
	}
	right, wrong := func() bool { return true }, func() bool { return false }
	for _, attempt := range []func() bool{wrong, right, wrong, wrong, right} {
		fmt.Println(login("alice", attempt))
	}
	clock.Advance(time.Hour)
	fmt.Println(login("alice", right))
	// Output:
	// wrong password; tries left: 2
	// welcome
	// wrong password; tries left: 1
	// wrong password; tries left: 0
	// locked for 1h0m0s
	// welcome
}

// A leaky bucket lets calls to a third party out evenly, and Block passes its
// Retry-After on to every caller.
func Example_pacing() {
	start := time.Now()
	limiter, err := weir.New(weir.Config{
		Rules: []weir.Rule{weir.LeakyBucket(100, time.Second, 50)}, // 10 ms apart, at most 50 queued
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	for range 4 {
		if err := limiter.Wait(ctx, "api.example.com", 1); err != nil {
			log.Fatal(err)
		}
		// Make the call here.
	}
	fmt.Println("four calls took 30 ms or more:", time.Since(start) >= 30*time.Millisecond)

	// The server answers 429, with Retry-After: 3600.
	if err := limiter.Block("api.example.com", time.Hour); err != nil {
		log.Fatal(err)
	}
	// That is past the deadline, so Wait fails at once.
	var failed *weir.WaitError
	if errors.As(limiter.Wait(ctx, "api.example.com", 1), &failed) {
		fmt.Printf("%v: %v\n", failed.Decision.Reason, failed.Err)
	}
	// Output:
	// four calls took 30 ms or more: true
	// blocked: context deadline exceeded
}

// With a manual clock, a test of a daily quota takes no time.
func Example_fakeTime() {
	clock := weirtest.NewClock(time.Date(2030, time.March, 1, 18, 0, 0, 0, time.UTC))
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.FixedWindow(1000, 24*time.Hour)}, Clock: clock})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	limiter.Take("alice", 1000)
	d := limiter.Take("alice", 1)
	fmt.Println(d.Allowed, d.RetryAfter)

	// Wait sleeps on the same clock. Let it fall asleep before moving the time.
	ctx := context.Background()
	done := make(chan error)
	go func() { done <- limiter.Wait(ctx, "alice", 1) }()
	if err := clock.WaitForSleepers(ctx, 1); err != nil {
		log.Fatal(err)
	}
	clock.Advance(d.RetryAfter)
	fmt.Println(<-done, clock.Now())
	// Output:
	// false 6h0m0s
	// <nil> 2030-03-02 00:00:00 +0000 UTC
}

func ExampleParseRule() {
	for _, text := range []string{"100 requests per minute", "10r/s burst=20", "api = 1_000/1h sliding window", "0.5/s", "500 per month", "500/year"} {
		rule, err := weir.ParseRule(text)
		if err != nil {
			fmt.Println(err)
			continue
		}
		fmt.Println(rule)
	}
	// Output:
	// 100/min
	// 10/s burst 20
	// api=1000/hour sliding
	// 1/2s
	// 500/month
	// weir: rule "500/year": unit "year" varies in length; write days, as in 90d or 365d, or one calendar month, as in 1000/month
}

func ExampleRestore() {
	clock := weirtest.NewClock(time.Date(2030, time.March, 1, 9, 0, 0, 0, time.UTC))
	config := weir.Config{Rules: []weir.Rule{weir.Calendar(1000, weir.Month, nil), weir.TokenBucket(10, time.Minute, 100)}, Clock: clock}
	limiter, err := weir.New(config)
	if err != nil {
		log.Fatal(err)
	}
	limiter.Take("acme", 100)
	var snapshot bytes.Buffer
	if err := limiter.Save(&snapshot); err != nil {
		log.Fatal(err)
	}
	limiter.Close()

	clock.Advance(3 * time.Minute) // the program is down
	limiter, err = weir.Restore(config, &snapshot)
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	for _, d := range limiter.Usage("acme") {
		fmt.Println(d.Remaining, "of", d.Limit)
	}
	// Output:
	// 900 of 1000
	// 30 of 100
}
