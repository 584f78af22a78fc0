// Package weir limits rates per key, exactly, on the hot path of a service.
//
//	limiter, err := weir.New(weir.Config{
//		Rules: []weir.Rule{weir.TokenBucket(10, time.Second, 20)},
//	})
//	...
//	if !limiter.Allow(userID) {
//		// refuse
//	}
//
// A [Limiter] applies one or more [Rule] values to each key. [Limiter.Allow]
// says yes or no; [Limiter.Take] charges any cost and explains itself in a
// [Decision]; [Limiter.Wait] sleeps until the cost fits. [Limiter.Settle]
// corrects a charge afterwards, and [Limiter.Block] locks a key out. [TakeAll]
// charges several keys at once, on any [Backend].
//
// Decisions are lock-free, use integer arithmetic alone and, except on sliding
// logs, allocate nothing for a known key. Memory is bounded by
// [Config.MaxKeys], whatever the keys' length: a key is known only by a secret
// 64-bit hash. State lasts as long as the process.
//
// Other packages build on [Backend]: httplimit and iolimit limit HTTP requests
// and bandwidth, monitor shows what a limiter does, and fleet adds leases and
// outage handling to a shared one. The modules under contrib add Redis, gRPC,
// Prometheus and OpenTelemetry.
package weir
