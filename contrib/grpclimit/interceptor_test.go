package grpclimit_test

import (
	"context"
	"errors"
	"math"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/grpclimit"
)

var (
	errSecret = errors.New("secret")
	broken    = scripted{take: func(string, int64) (weir.Decision, error) { return weir.Decision{}, errSecret }}
)

func TestClientRetriesAfterThePushback(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		// The limiter's time starts at the denial, however slow the machine,
		// and then keeps up with real time: an early retry is denied again.
		l, clock := newLimiter(t, weir.TokenBucket(7, time.Second, 1))
		var attempts atomic.Int32
		var deniedAt atomic.Pointer[time.Time]
		client, s := serve(t, grpclimit.Config{Backend: scripted{take: func(key string, n int64) (weir.Decision, error) {
			attempts.Add(1)
			if at := deniedAt.Load(); at != nil {
				clock.Advance(time.Since(*at))
			}
			d, now := l.Take(key, n), time.Now()
			if !d.Allowed {
				deniedAt.Store(&now)
			}
			return d, nil
		}}}, slowRetry)
		require.NoError(t, call(bounded(t), client))
		require.NoError(t, call(bounded(t), client))
		assert.EqualValues(t, 3, attempts.Load())
		assert.EqualValues(t, 2, s.seen.Load())
	})
}

func TestDenial(t *testing.T) {
	const most = math.MaxInt32 * time.Millisecond
	bothKinds(t, func(t *testing.T, call caller) {
		for _, c := range []struct {
			wait, info time.Duration
			pushback   string
		}{
			{1, time.Millisecond, "1"},
			{time.Second, time.Second, "1000"},
			{time.Second + 1, 1001 * time.Millisecond, "1001"},
			{most, most, "2147483647"},
			{most + 1, most + time.Millisecond, "-1"},
			{weir.Never, -1, "-1"},
			{math.MaxInt64, -1, "-1"},
		} {
			policy := noRetry
			if c.pushback == "-1" {
				policy = slowRetry
			}
			var attempts atomic.Int32
			client, s := serve(t, grpclimit.Config{Backend: scripted{take: func(string, int64) (weir.Decision, error) {
				attempts.Add(1)
				return weir.Decision{Reason: weir.ReasonLimited, Rule: "été", RetryAfter: c.wait}, nil
			}}}, policy)
			var header, trailer metadata.MD
			err := call(bounded(t), client, grpc.Header(&header), grpc.Trailer(&trailer))
			assert.Equal(t, codes.ResourceExhausted, status.Code(err))
			assert.ErrorContains(t, err, `"été"`)
			assert.Equal(t, c.info, retryDelay(err))
			assert.Equal(t, []string{c.pushback}, trailer.Get(pushback))
			assert.Empty(t, header)
			assert.EqualValues(t, 1, attempts.Load())
			assert.Zero(t, s.seen.Load())
		}
	})
}

func TestMissingMetadataIsLimited(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		l, _ := newLimiter(t, weir.TokenBucket(1, time.Hour, 1))
		// A stream's single request is not charged a second time.
		client, _ := serve(t, grpclimit.Config{Backend: l, Key: grpclimit.Metadata("k"), Messages: grpclimit.MessagesRefuse}, noRetry)
		for _, pairs := range [][]string{nil, {"k", "a"}, {"k", "127.0.0.1"}} {
			ctx := metadata.AppendToOutgoingContext(bounded(t), pairs...)
			assert.NoError(t, call(ctx, client))
			assert.Equal(t, codes.ResourceExhausted, status.Code(call(ctx, client)))
		}
		assert.False(t, l.Peek("127.0.0.1", 1).Allowed)
	})
}

func TestClaims(t *testing.T) {
	plan, _ := newLimiter(t, weir.TokenBucket(1, time.Hour, 10))
	ceiling, _ := newLimiter(t, weir.TokenBucket(1, time.Hour, 1).Named("ceiling"))
	client, _ := serve(t, grpclimit.Config{Claims: func(_ context.Context, call grpclimit.Call) ([]weir.Claim, error) {
		if call.Method != pb.TestService_UnaryCall_FullMethodName {
			return nil, nil
		}
		return []weir.Claim{{Backend: plan, Key: "a", N: 3}, {Backend: ceiling, N: 1}}, nil
	}}, noRetry)
	require.NoError(t, callUnary(bounded(t), client))
	assert.ErrorContains(t, callUnary(bounded(t), client), `"ceiling" exceeded`)
	assert.EqualValues(t, 7, plan.Peek("a", 1).Remaining)
	assert.NoError(t, callStream(bounded(t), client))
}

func TestFailures(t *testing.T) {
	claiming := func(err error, claims ...weir.Claim) grpclimit.Config {
		return grpclimit.Config{FailOpen: true, Claims: func(context.Context, grpclimit.Call) ([]weir.Claim, error) { return claims, err }}
	}
	bothKinds(t, func(t *testing.T, call caller) {
		for i, c := range []struct {
			config  grpclimit.Config
			want    codes.Code
			reports int32
		}{
			{grpclimit.Config{Backend: broken}, codes.Unavailable, 1},
			{grpclimit.Config{Backend: broken, FailOpen: true}, codes.OK, 1},
			{claiming(errSecret), codes.Internal, 1},
			{claiming(status.Error(codes.Unauthenticated, "who?")), codes.Unauthenticated, 0},
			{claiming(nil, weir.Claim{}), codes.Internal, 1},
			{claiming(nil, make([]weir.Claim, 65)...), codes.Internal, 1},
		} {
			var reports atomic.Int32
			c.config.OnError = func(context.Context, grpclimit.Call, error) { reports.Add(1) }
			client, _ := serve(t, c.config, noRetry)
			s := status.Convert(call(bounded(t), client))
			assert.Equal(t, c.want, s.Code(), i)
			assert.NotContains(t, s.Message(), "secret", i)
			assert.Equal(t, c.reports, reports.Load(), i)
		}
	})
}

func TestAnEndedCallDoesNotFailOpen(t *testing.T) {
	intercept, err := grpclimit.UnaryServerInterceptor(grpclimit.Config{Backend: broken, FailOpen: true})
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = intercept(ctx, nil, &grpc.UnaryServerInfo{}, func(context.Context, any) (any, error) { return nil, nil })
	assert.Equal(t, codes.Canceled, status.Code(err))
}

// bySize charges a message its length, and an opening 1.
func bySize(_ context.Context, call grpclimit.Call) int64 {
	if m, ok := call.Message.(*pb.StreamingInputCallRequest); ok {
		return int64(len(m.GetPayload().GetBody()))
	}
	return 1
}

func TestMessagesFree(t *testing.T) {
	l, _ := newLimiter(t, weir.TokenBucket(1, time.Hour, 1))
	client, s := serve(t, grpclimit.Config{Backend: l}, noRetry)
	assert.NoError(t, upload(bounded(t), client, []int{1, 1, 1}))
	assert.EqualValues(t, 3, s.seen.Load())
}

func TestARefusedMessageEndsTheStream(t *testing.T) {
	// Waiting is no use either, as the deadline comes first.
	for _, policy := range []grpclimit.MessagePolicy{grpclimit.MessagesRefuse, grpclimit.MessagesWait} {
		l, _ := newLimiter(t, weir.TokenBucket(1, time.Hour, 10))
		client, s := serve(t, grpclimit.Config{Backend: l, Cost: bySize, Messages: policy}, noRetry)
		var trailer metadata.MD
		err := upload(bounded(t), client, []int{4, 4, 3, 1}, grpc.Trailer(&trailer))
		assert.Equal(t, codes.ResourceExhausted, status.Code(err))
		assert.Equal(t, 2*time.Hour, retryDelay(err))
		assert.Equal(t, []string{"-1"}, trailer.Get(pushback))
		assert.EqualValues(t, 2, s.seen.Load(), "the last message would fit, but follows a gap")
	}
}

func TestMessagesWait(t *testing.T) {
	l, clock := newLimiter(t, weir.TokenBucket(1, time.Second, 2))
	client, s := serve(t, grpclimit.Config{Backend: l, Messages: grpclimit.MessagesWait}, noRetry)
	ctx, done := bounded(t), make(chan error, 1)
	go func() { done <- upload(ctx, client, []int{1, 1, 1}) }()
	for seen := int32(1); seen < 3; seen++ {
		require.Eventually(t, func() bool { return s.seen.Load() >= seen && clock.Sleepers() > 0 }, 20*time.Second, time.Millisecond)
		assert.Equal(t, seen, s.seen.Load())
		clock.Advance(time.Second)
	}
	assert.NoError(t, <-done)
	assert.EqualValues(t, 3, s.seen.Load())
}

func TestBadConfig(t *testing.T) {
	none := func(context.Context, grpclimit.Call) ([]weir.Claim, error) { return nil, nil }
	for _, c := range []grpclimit.Config{
		{}, {Backend: (*weir.Limiter)(nil)}, {Backend: broken, Claims: none}, {Cost: bySize, Claims: none}, {Backend: broken, Messages: 3},
	} {
		_, err := grpclimit.UnaryServerInterceptor(c)
		assert.ErrorContains(t, err, "Config")
		_, err = grpclimit.StreamServerInterceptor(c)
		assert.ErrorContains(t, err, "Config")
	}
}

func TestMessageWithInvalidClaimsDoesNotFailOpen(t *testing.T) {
	for _, policy := range []grpclimit.MessagePolicy{grpclimit.MessagesRefuse, grpclimit.MessagesWait} {
		client, s := serve(t, grpclimit.Config{
			Messages: policy, FailOpen: true,
			Claims: func(_ context.Context, call grpclimit.Call) ([]weir.Claim, error) {
				if call.Message == nil {
					return nil, nil
				}
				return []weir.Claim{{N: 1}}, nil
			},
		}, noRetry)
		assert.Equal(t, codes.Internal, status.Code(upload(bounded(t), client, []int{1})))
		assert.Zero(t, s.seen.Load())
	}
}
