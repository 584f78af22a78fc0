package grpclimit_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/grpclimit"
	"github.com/weir/weir/weirtest"
)

const (
	pushback = "grpc-retry-pushback-ms"
	// slowRetry backs off for an hour, so a retry within a test is the pushback's.
	slowRetry = `{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 2, "backoffMultiplier": 1,
		"initialBackoff": "3600s", "maxBackoff": "3600s", "retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}}]}`
	noRetry = `{}`
)

// service counts the calls and messages that reach it.
type service struct {
	pb.UnimplementedTestServiceServer
	seen atomic.Int32
}

func (s *service) UnaryCall(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	s.seen.Add(1)
	return &pb.SimpleResponse{}, nil
}

func (s *service) StreamingOutputCall(_ *pb.StreamingOutputCallRequest, stream pb.TestService_StreamingOutputCallServer) error {
	s.seen.Add(1)
	return stream.Send(&pb.StreamingOutputCallResponse{})
}

// StreamingInputCall is careless: it reads on past one error, and returns none.
func (s *service) StreamingInputCall(stream pb.TestService_StreamingInputCallServer) error {
	for failures := 0; failures < 2; {
		if _, err := stream.Recv(); err != nil {
			failures++
		} else {
			s.seen.Add(1)
		}
	}
	return stream.SendAndClose(&pb.StreamingInputCallResponse{})
}

// serve runs a limited server on loopback, and returns a client of it.
func serve(t *testing.T, c grpclimit.Config, serviceConfig string) (pb.TestServiceClient, *service) {
	unary, err := grpclimit.UnaryServerInterceptor(c)
	require.NoError(t, err)
	stream, err := grpclimit.StreamServerInterceptor(c)
	require.NoError(t, err)
	server, s := grpc.NewServer(grpc.UnaryInterceptor(unary), grpc.StreamInterceptor(stream)), &service{}
	pb.RegisterTestServiceServer(server, s)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithNoProxy(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultServiceConfig(serviceConfig))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return pb.NewTestServiceClient(conn), s
}

func newLimiter(t *testing.T, rule weir.Rule) (*weir.Limiter, *weirtest.Clock) {
	clock := weirtest.NewClock(time.Unix(1_800_000_000, 0))
	l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}, Clock: clock, SweepInterval: -1})
	require.NoError(t, err)
	return l, clock
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	t.Cleanup(cancel)
	return ctx
}

// retryDelay returns the delay in err's RetryInfo, or -1 if it has none.
func retryDelay(err error) time.Duration {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			return info.GetRetryDelay().AsDuration()
		}
	}
	return -1
}

// scripted is a backend whose answers a test chooses.
type scripted struct {
	weir.Backend
	take func(key string, n int64) (weir.Decision, error)
}

func (s scripted) TakeContext(_ context.Context, key string, n int64) (weir.Decision, error) {
	return s.take(key, n)
}

func (scripted) Rules() []weir.Rule { return nil }

// A caller makes one call to its end.
type caller func(context.Context, pb.TestServiceClient, ...grpc.CallOption) error

func callUnary(ctx context.Context, client pb.TestServiceClient, opts ...grpc.CallOption) error {
	_, err := client.UnaryCall(ctx, &pb.SimpleRequest{}, opts...)
	return err
}

func callStream(ctx context.Context, client pb.TestServiceClient, opts ...grpc.CallOption) error {
	stream, err := client.StreamingOutputCall(ctx, &pb.StreamingOutputCallRequest{}, opts...)
	if err == nil {
		_, err = stream.Recv()
	}
	return err
}

func upload(ctx context.Context, client pb.TestServiceClient, sizes []int, opts ...grpc.CallOption) error {
	stream, err := client.StreamingInputCall(ctx, opts...)
	if err != nil {
		return err
	}
	for _, size := range sizes {
		// CloseAndRecv reports why a Send failed.
		_ = stream.Send(&pb.StreamingInputCallRequest{Payload: &pb.Payload{Body: make([]byte, size)}})
	}
	_, err = stream.CloseAndRecv()
	return err
}

func bothKinds(t *testing.T, test func(*testing.T, caller)) {
	t.Run("unary", func(t *testing.T) { test(t, callUnary) })
	t.Run("stream", func(t *testing.T) { test(t, callStream) })
}
