// Package fleet has wrappers for a [weir.Backend] that many nodes share, such
// as Redis. [Leases] decides most calls in memory. [Guard] says what happens
// when the backend cannot be reached. To use both, put Leases outside. Each can do all
// that its backend can.
//
// # How exact leases are
//
// A batch is at most B units: a sixteenth of the smallest [weir.Rule.Capacity],
// or [LeaseConfig].MaxBatch if that is less. A node holds at most two batches
// of a key, so N nodes hold at most H = 2×N×B. Every unit is charged before it
// is admitted, and no lease outlives the window it was charged in. So:
//
//   - Fixed and sliding windows never over-admit.
//   - Buckets and sliding logs admit at most H more than the rule allows in
//     any span of time. The excess does not add up.
//   - The backend refuses a cost of n only if an exact limiter that had seen
//     just the admitted calls would have less than n + H left. The node repeats
//     that refusal until its RetryAfter, for at most [LeaseConfig].Recheck.
//
// For a key that is called under several plans, B is that of the largest.
//
// The nodes' clocks need not agree with the backend's, only run at its rate.
// Units that a node cannot give back, because it has died or its refund was lost,
// stay charged like any others. So may those of a bucket that refills within about
// a TTL, if it is beside a window or a log.
package fleet
