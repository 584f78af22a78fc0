// Package claimlimit holds the limit on claims in one call. Package weir
// enforces it, and the HTTP and gRPC middlewares check it first, so that they
// can tell a program's mistake from a backend's failure.
package claimlimit

// Max is the most claims that weir.TakeAll and its variants accept.
const Max = 64
