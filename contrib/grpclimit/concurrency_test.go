package grpclimit_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/grpclimit"
	"github.com/weir/weir/monitor"
)

func unitsOut(l *weir.Limiter) int64 {
	d := l.Peek("127.0.0.1", 1)
	return d.Limit - d.Remaining
}

// A scriptedService runs a test's function in each call, and then ends a stream only when
// its client leaves.
type scriptedService struct {
	pb.UnimplementedTestServiceServer
	run func()
}

func (s scriptedService) UnaryCall(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	s.run()
	return &pb.SimpleResponse{}, nil
}

func (s scriptedService) StreamingOutputCall(_ *pb.StreamingOutputCallRequest, stream pb.TestService_StreamingOutputCallServer) error {
	s.run()
	err := stream.Send(&pb.StreamingOutputCallResponse{})
	<-stream.Context().Done()
	return err
}

// serveScripted is like serve, behind an interceptor that recovers from panics. The channel
// gets a value as each call ends.
func serveScripted(t *testing.T, c grpclimit.Config, run func()) (pb.TestServiceClient, <-chan struct{}) {
	unary, err := grpclimit.UnaryServerInterceptor(c)
	require.NoError(t, err)
	stream, err := grpclimit.StreamServerInterceptor(c)
	require.NoError(t, err)
	ended := make(chan struct{}, 100)
	end := func(err *error) {
		if recover() != nil {
			*err = status.Error(codes.Aborted, "panic")
		}
		ended <- struct{}{}
	}
	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (_ any, err error) {
			defer end(&err)
			return next(ctx, req)
		}, unary),
		grpc.ChainStreamInterceptor(func(srv any, ss grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) (err error) {
			defer end(&err)
			return next(srv, ss)
		}, stream))
	pb.RegisterTestServiceServer(server, scriptedService{run: run})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return pb.NewTestServiceClient(conn), ended
}

// heedful fails to settle once the context has ended, as a remote backend does.
type heedful struct {
	weir.Backend
	err error
}

func (b heedful) SettleContext(ctx context.Context, key string, d weir.Decision, delta int64) error {
	if ctx.Err() != nil {
		return ctx.Err()
	} else if b.err != nil {
		return b.err
	}
	return b.Backend.SettleContext(ctx, key, d, delta)
}

func TestTwentyOfFortyFiveStreamsAreServed(t *testing.T) {
	l, _ := newLimiter(t, weir.Concurrency(20, 10*time.Minute))
	client, ended := serveScripted(t, grpclimit.Config{Backend: heedful{Backend: l}}, func() {})
	open := func(n int) (hangUps []context.CancelFunc) {
		for range n {
			ctx, cancel := context.WithCancel(bounded(t))
			if err := callStream(ctx, client); err == nil {
				hangUps = append(hangUps, cancel)
			} else {
				cancel()
				require.Equal(t, codes.ResourceExhausted, status.Code(err))
				<-ended
			}
		}
		return hangUps
	}
	hangUps := open(45)
	require.Len(t, hangUps, 20)
	hangUps[0]()
	<-ended
	require.Len(t, open(5), 1)
}

func TestUnaryCallHoldsItsClaimsUntilItReturns(t *testing.T) {
	rate, _ := newLimiter(t, weir.FixedWindow(9, time.Minute))
	l, clock := newLimiter(t, weir.Concurrency(20, time.Minute))
	clock.Advance(time.Hour) // so that the rate's decision cannot release the units
	l.Take("127.0.0.1", 5)
	client, _ := serveScripted(t, grpclimit.Config{Claims: func(context.Context, grpclimit.Call) ([]weir.Claim, error) {
		return []weir.Claim{{Backend: rate, Key: "127.0.0.1", N: 1}, {Backend: l, Key: "127.0.0.1", N: 2}}, nil
	}}, func() { assert.EqualValues(t, 7, unitsOut(l)) })
	require.NoError(t, callUnary(bounded(t), client))
	assert.EqualValues(t, 5, unitsOut(l))
	assert.EqualValues(t, 1, unitsOut(rate))
}

func TestPanicReleases(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		l, _ := newLimiter(t, weir.Concurrency(1, time.Minute))
		client, _ := serveScripted(t, grpclimit.Config{Backend: l}, func() { panic("in the handler") })
		for range 2 {
			require.Equal(t, codes.Aborted, status.Code(call(bounded(t), client)))
		}
	})
}

func TestShadowModeReleasesOnlyWhatItTook(t *testing.T) {
	l, _ := newLimiter(t, weir.Concurrency(1, time.Minute))
	shadow, err := monitor.New(l, monitor.Config{Shadow: true})
	require.NoError(t, err)
	client, _ := serve(t, grpclimit.Config{Backend: shadow}, noRetry)
	require.NoError(t, callUnary(bounded(t), client))
	require.True(t, l.Allow("127.0.0.1"))
	require.NoError(t, callUnary(bounded(t), client))
	assert.EqualValues(t, 1, unitsOut(l))
}

func TestFailedReleaseIsReported(t *testing.T) {
	l, _ := newLimiter(t, weir.Concurrency(1, time.Minute))
	reported := make(chan error, 1)
	client, _ := serve(t, grpclimit.Config{
		Backend: heedful{l, errSecret},
		OnError: func(_ context.Context, _ grpclimit.Call, err error) { reported <- err },
	}, noRetry)
	require.NoError(t, callUnary(bounded(t), client))
	require.Len(t, reported, 1)
	assert.ErrorIs(t, <-reported, errSecret)
}

func TestMessagesNeedNoPlaceOfTheirOwn(t *testing.T) {
	for _, policy := range []grpclimit.MessagePolicy{grpclimit.MessagesRefuse, grpclimit.MessagesWait} {
		rate, _ := newLimiter(t, weir.FixedWindow(9, time.Minute))
		l, _ := newLimiter(t, weir.Concurrency(1, time.Minute))
		claims := []weir.Claim{{Backend: l, Key: "127.0.0.1", N: 1}, {Backend: rate, Key: "127.0.0.1", N: 1}}
		client, _ := serve(t, grpclimit.Config{
			Messages: policy,
			Claims:   func(context.Context, grpclimit.Call) ([]weir.Claim, error) { return claims, nil },
		}, noRetry)
		require.NoError(t, upload(bounded(t), client, []int{1, 1, 1}))
		assert.Zero(t, unitsOut(l))
		assert.EqualValues(t, 4, unitsOut(rate))
		assert.Same(t, l, claims[0].Backend, "the caller's claims are left as they were")
	}
}

func TestStreamKeepsItsPlaceBeyondTheHold(t *testing.T) {
	l, clock := newLimiter(t, weir.Concurrency(1, time.Minute))
	client, ended := serveScripted(t, grpclimit.Config{Backend: l}, func() {})
	ctx, hangUp := context.WithCancel(bounded(t))
	defer hangUp()
	require.NoError(t, callStream(ctx, client))
	for range 40 {
		clock.Advance(15 * time.Second)
	}
	require.Equal(t, codes.ResourceExhausted, status.Code(callStream(bounded(t), client)))
	hangUp()
	<-ended
	<-ended
	assert.Zero(t, unitsOut(l))
}
