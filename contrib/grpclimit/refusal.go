package grpclimit

import (
	"fmt"
	"math"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/weir/weir"
)

const (
	// pushbackTrailer holds milliseconds, as a signed 32-bit integer (gRFC A6).
	pushbackTrailer = "grpc-retry-pushback-ms"
	noRetry         = "-1"
)

// A refusal is the status and trailer that end a refused call. It has no header
// metadata, because a client that has received headers does not retry.
type refusal struct {
	err     error
	trailer metadata.MD
}

// undetermined is the refusal for a mistake in the program, which clients are not shown.
func undetermined() *refusal {
	return &refusal{err: status.Error(codes.Internal, "the rate limit for this call could not be determined")}
}

func denied(d weir.Decision) *refusal {
	what := "rate limit"
	if d.Rule != "" {
		what = fmt.Sprintf("rate limit %q", d.Rule)
	}
	if d.RetryAfter >= weir.Never {
		return &refusal{
			err:     status.Errorf(codes.ResourceExhausted, "%s can never admit this call; do not retry", what),
			trailer: metadata.Pairs(pushbackTrailer, noRetry),
		}
	}
	wait := (max(d.RetryAfter, 1) + time.Millisecond - 1).Truncate(time.Millisecond)
	s := status.Newf(codes.ResourceExhausted, "%s exceeded; retry after %v", what, wait)
	if detailed, err := s.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(wait)}); err == nil {
		s = detailed
	}
	pushback := noRetry
	if ms := wait.Milliseconds(); ms <= math.MaxInt32 {
		pushback = strconv.FormatInt(ms, 10)
	}
	return &refusal{err: s.Err(), trailer: metadata.Pairs(pushbackTrailer, pushback)}
}
