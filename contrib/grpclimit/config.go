// Package grpclimit limits the calls that a gRPC server accepts, over any
// [weir.Backend].
//
// A refused call ends with RESOURCE_EXHAUSTED. It says when to return twice: in
// a google.rpc.RetryInfo detail for the application, and in the
// grpc-retry-pushback-ms trailer for a client's retry policy.
//
// The wait is rounded up to a millisecond. The pushback is -1, which forbids a retry, if
// the wait is above 24.8 days, the cost can never fit, or the refusal is of a stream's
// message. A client retries by itself if its service config lists the code:
//
//	{"methodConfig": [{"name": [{}], "retryPolicy": {
//	  "maxAttempts": 3, "initialBackoff": "0.1s", "maxBackoff": "1s", "backoffMultiplier": 2,
//	  "retryableStatusCodes": ["RESOURCE_EXHAUSTED"]
//	}}]}
//
// It does so only if the response had no headers, so an interceptor ahead of these must not
// set any. grpc-go sleeps through the pushback even if the call's deadline comes first, and
// then reports DEADLINE_EXCEEDED.
package grpclimit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/admit"
)

// A Call is what is about to be charged.
type Call struct {
	// Method is the full name, such as "/grpc.health.v1.Health/Check".
	Method string
	// Message is the request of a unary call or one message of a stream, as
	// gRPC decoded it. It is nil for the opening of a stream.
	Message any
}

// Config describes an interceptor. Set either Backend or Claims.
//
// An error from Key or Claims ends the call. If it is a gRPC status the client
// gets that; otherwise it gets INTERNAL, without the error's text.
type Config struct {
	// Backend is charged for each call, by Key and Cost.
	Backend weir.Backend
	// Key names the budget of a call; nil means [Peer].
	Key KeyFunc
	// Cost returns the units that a call spends; nil means 1.
	Cost func(context.Context, Call) int64
	// Claims replaces all three, for plans and ceilings. Up to 64 claims are
	// charged, all or none, and a call with no claims is exempt.
	// It is called for each charged message, so a change of plan reaches open streams.
	Claims func(context.Context, Call) ([]weir.Claim, error)

	// Ban returns how long to block the key of a claim that has exceeded a rule, or 0
	// not to. Calls during a ban do not lengthen it. It is not called for a denial by a
	// fallback, or for a key that clients evidently share: the empty key, "unknown", and
	// one made from the address of a local proxy.
	// Nor is there a ban for a cost that can never fit. Under MessagesWait, a message is banned
	// only for overflowing a leaky bucket's queue.
	Ban func(weir.Claim) time.Duration
	// Messages says whether the messages that a client streams are charged too.
	Messages MessagePolicy
	// FailOpen lets a call through, uncharged, when a backend fails. Otherwise
	// it ends with UNAVAILABLE.
	// It does not apply to a call that was cancelled or out of time, nor to invalid claims,
	// which end with INTERNAL. If a ban cannot be stored, the client gets the denial with the
	// rule's own wait.
	FailOpen bool
	// OnError, if set, is given the errors that clients are not shown: those of
	// a backend, bans and releases included, and those of Key and Claims that are not a status.
	OnError func(context.Context, Call, error)
}

// MessagePolicy says how the messages of a client-streaming or bidirectional
// call are limited. The opening of every stream is charged whatever the policy,
// and messages that the server sends never are.
type MessagePolicy uint8

const (
	// MessagesFree charges nothing after the opening.
	MessagesFree MessagePolicy = iota
	// MessagesRefuse charges each message, and ends the stream at the first
	// that is denied.
	MessagesRefuse
	// MessagesWait charges each message, and delays it until it fits, so that
	// flow control slows the client. It ends the stream only if the message can
	// never fit, or not by the deadline, or a leaky bucket's queue is full.
	MessagesWait
)

func (c *Config) validate() error {
	switch {
	case c.Claims == nil && admit.IsMissing(c.Backend):
		return errors.New("grpclimit: Config has neither Backend nor Claims; set one")
	case c.Claims != nil && (c.Backend != nil || c.Key != nil || c.Cost != nil):
		return errors.New("grpclimit: Config has Claims as well as Backend, Key or Cost; put those in the claims")
	case c.Messages > MessagesWait:
		return fmt.Errorf("grpclimit: Config.Messages is %d; use MessagesFree, MessagesRefuse or MessagesWait", c.Messages)
	}
	return nil
}
