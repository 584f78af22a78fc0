// Package weir limits rates per key, exactly and without locks.
//
// A [Limiter] applies one or more rules to each key separately. A key is any
// string, such as a user ID or an address.
//
//	limiter, err := weir.New(weir.Config{
//		Rules: []weir.Rule{weir.TokenBucket(10, time.Second, 20)},
//	})
//	if err != nil {
//		return err
//	}
//	defer limiter.Close()
//
//	if !limiter.Allow(userID) {
//		// Refuse the request.
//	}
//
// Decisions use integer arithmetic alone and, except on sliding logs, allocate
// nothing for a known key. This page is a tour of the package. The [tutorial] builds
// a service step by step, and the [manual] has a guide for each job.
//
// # Rules
//
// A [Rule] is a plain value. There is a constructor for each algorithm:
//
//   - [TokenBucket] refills continuously, and allows a burst.
//   - [LeakyBucket] decides alike, but releases waiting callers evenly.
//   - [FixedWindow] counts in periods aligned to the Unix epoch.
//   - [Calendar] counts in the days, weeks or months of a time zone.
//   - [SlidingWindow] also counts a share of the previous period.
//   - [SlidingLog] is exact over any span of one period, and remembers each call.
//   - [Concurrency] bounds the units in use at once, until their [Ticket] releases them.
//
// [ParseRule] reads a rule from text, for flags and configuration files:
//
//	rule, err := weir.ParseRule("daily=1000/day")
//
// A limit may also be [Unlimited], or 0 to deny every call.
//
// With several rules, a call passes only if all of them allow it, and a denied
// call is charged to none. [Limiter.SetRules] replaces the rules under live
// traffic, and keys keep their usage under the rules of the same name or period:
//
//	err := limiter.SetRules(
//		weir.TokenBucket(10, time.Second, 20).Named("burst"),
//		weir.Calendar(1000, weir.Day, nil).Named("daily"),
//	)
//
// # Plans
//
// [Limiter.WithRules] gives the same limiter with other numbers, for a tier or for
// one tenant. A plan gives only the rules that differ, and needs no Close.
//
//	pro, err := free.WithRules(weir.TokenBucket(100, time.Second, 200))
//
// Usage belongs to the key, not to the plan, so a change of plan forgives nothing. Plans
// follow SetRules on their parent, and [Limiter.Reshape] changes an algorithm beneath them.
//
// # Costs and decisions
//
// [Limiter.Allow] charges one unit and says yes or no. [Limiter.Take] charges
// any cost and returns a [Decision], which says what is left and when to retry:
//
//	d := limiter.Take(userID, 5)
//	if !d.Allowed {
//		return fmt.Errorf("%v: retry in %v", d.Reason, d.RetryAfter)
//	}
//
// [Limiter.Peek] decides without charging, and [Limiter.Usage] reports on every
// rule, with any debt.
//
// # Waiting
//
// [Limiter.Wait] sleeps until the cost fits. A bucket serves its waiters in
// order of arrival.
//
//	if err := limiter.Wait(ctx, host, 1); err != nil {
//		return err
//	}
//
// It fails at once, with a [*WaitError], if the cost can never fit or the
// context's deadline cannot be met. A wait that fails is not charged.
//
// [Limiter.Reserve] takes a turn in the same order, but leaves the waiting to its
// caller.
//
// # Several keys at once
//
// [TakeAll] charges every [Claim] or none, such as a user's limit and the
// ceiling of the user's tenant. [JoinKey] makes one key of several parts.
//
//	d, err := weir.TakeAll(ctx,
//		weir.Claim{Backend: users, Key: weir.JoinKey(tenant, user), N: 1},
//		weir.Claim{Backend: tenants, Key: tenant, N: 1},
//	)
//
// A denial is not an error: err is nil, and d.Claim is the index of the claim
// that was refused. [WaitAll] sleeps until all the claims fit. A claim's Leave gives it a
// lower priority, by having it leave some units for others.
//
// # Tickets
//
// [Acquire] and [Await] are like TakeAll and WaitAll, but return a [Ticket]. It replaces an
// estimate by the real cost, and holds a place under a concurrency rule until it is released:
//
//	ticket, err := weir.Acquire(ctx,
//		weir.Claim{Backend: tokens, Key: tenant, N: estimate},
//		weir.Claim{Backend: streams, Key: tenant, N: 1},
//	)
//	if err != nil || !ticket.Allowed {
//		return errBusy
//	}
//	defer ticket.Release()
//	return ticket.Settle(0, doWork()) // claim 0 is the tokens
//
// # Corrections
//
// On a single limiter, [Limiter.Settle] corrects an estimate with no ticket, and so with no
// allocation:
//
//	if d := limiter.Take(userID, estimate); d.Allowed {
//		actual := doWork()
//		limiter.Settle(userID, d, actual-estimate)
//	}
//
// [Limiter.Block] locks a key out for a time, [Limiter.Reset] forgets it,
// [Limiter.Move] transfers its usage to another limiter, and [Limiter.SetUsage] sets it.
//
// # Numbers and batches
//
// [Limiter.AllowID] and [Limiter.TakeID] take a key that is a number, such as the
// one that [AddrID] gives for a client's address. [Limiter.AllowBatch] decides many
// keys faster than a loop would, and each by itself.
//
// # Memory
//
// A limiter keeps only a secret 64-bit hash of each key, so a key's length does
// not matter. Two keys with one hash would share a budget; the chance of that is
// proven to be at most about 2^-63 for a pair. A limiter holds at most
// [Config.MaxKeys] keys, by default 2^20 or, with a quota, 2^24. It takes memory as they
// arrive. A background sweep drops the keys whose usage has run out.
//
// A full limiter forgets its least used keys, sparing those that it has refused
// or blocked for as long as it can; see [EvictLeastUsed]. With [DenyNewKeys] it
// denies newcomers instead. [Limiter.Stats] counts both.
//
// # Restarts
//
// [Limiter.Save] writes every key's usage and block without stopping callers, and
// [Restore] makes a limiter from that. Time that has passed meanwhile counts.
// Package statefile does both with a file.
//
// # Goroutines
//
// All methods of a Limiter are safe for concurrent use, and Allow, Take, Peek
// and Settle are lock-free. With one rule, calls on a key are linearizable.
// With several nothing is over-admitted, but a call may be refused while one that
// overlaps it undoes a partial charge.
//
// # Testing
//
// [Config.Clock] replaces the built-in clock. Package weirtest has a clock that
// advances only when told to:
//
//	clock := new(weirtest.Clock)
//	limiter, err := weir.New(weir.Config{
//		Rules: []weir.Rule{weir.TokenBucket(1, time.Minute, 1)},
//		Clock: clock,
//	})
//	...
//	limiter.Allow("alice") // true
//	limiter.Allow("alice") // false
//	clock.Advance(time.Minute)
//	limiter.Allow("alice") // true
//
// The built-in clock also follows the fake time of [testing/synctest], if the
// limiter is made inside the bubble.
//
// # Backends and other packages
//
// A [Backend] is a limiter wherever it lives: a *Limiter, a Redis server, or a
// wrapper round either, such as [Wrap] makes. Claims and tickets work on any backend,
// and so do these packages:
//
//   - [github.com/weir/weir/policy] makes all of a service's limiters from one file.
//   - [github.com/weir/weir/httplimit] limits the HTTP requests that a program serves or sends.
//   - [github.com/weir/weir/iolimit] limits bandwidth.
//   - [github.com/weir/weir/fair] shares one limit fairly among keys.
//   - [github.com/weir/weir/monitor] counts calls, and tries rules in shadow mode.
//   - [github.com/weir/weir/fleet] adds leases and outage handling to a shared backend.
//
// The modules under contrib add Redis, gRPC, Prometheus, OpenTelemetry and Caddy. The
// commands weir and weir-server apply limits for programs in any language.
//
// [tutorial]: https://github.com/weir/weir/blob/main/docs/tutorial.md
// [manual]: https://github.com/weir/weir#documentation
package weir
