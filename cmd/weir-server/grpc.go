package main

import (
	"context"
	"net"
	"net/http"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	grpccredentials "google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	maxMessageBytes = 1 << 20
	maxStreams      = 4096 // on each connection
)

// rateLimitService returns Envoy's service, for callers that have the token. It is nil if there is none.
func (s *server) rateLimitService() rls.RateLimitServiceServer {
	if s.envoy == nil {
		return nil
	}
	return grpcService{server: s}
}

type grpcService struct {
	rls.UnimplementedRateLimitServiceServer
	*server
}

func (s grpcService) ShouldRateLimit(ctx context.Context, call *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	if c := s.credentials.Load(); c.token != nil && !c.isCaller(http.Header{
		"Authorization": metadata.ValueFromIncomingContext(ctx, "authorization"), tokenHeader: metadata.ValueFromIncomingContext(ctx, "weir-token"),
	}) {
		s.metrics.badRequests.Inc()
		return nil, status.Error(codes.Unauthenticated, errNoToken.Error())
	}
	answer, err := s.envoy.ShouldRateLimit(ctx, call)
	if status.Code(err) == codes.InvalidArgument {
		s.metrics.badRequests.Inc()
	}
	if err != nil { // Envoy only counts it, and lets the request pass
		s.report(err)
	}
	return answer, err
}

// serveGRPC serves health, and a service unless that is nil.
func (s *server) serveGRPC(stopping, hurrying context.Context, listener net.Listener, service rls.RateLimitServiceServer) error {
	options := []grpc.ServerOption{
		grpc.MaxRecvMsgSize(maxMessageBytes), grpc.MaxConcurrentStreams(maxStreams), grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.ConnectionTimeout(readTimeout), grpc.WaitForHandlers(true), grpc.ForceServerCodecV2(lenientCodec{encoding.GetCodecV2(proto.Name)}),
		// By default a caller that pings more often than every five minutes is cut off.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second / 2, PermitWithoutStream: true}),
	}
	if c := s.tlsConfig(); c != nil {
		options = append(options, grpc.Creds(grpccredentials.NewTLS(c)))
	}
	rpc, healthy := grpc.NewServer(options...), health.NewServer()
	healthpb.RegisterHealthServer(rpc, healthy)
	if service != nil {
		rls.RegisterRateLimitServiceServer(rpc, service)
		// The first is the name that envoyproxy/ratelimit's probes ask for.
		for _, name := range []string{"ratelimit", rls.RateLimitService_ServiceDesc.ServiceName} {
			healthy.SetServingStatus(name, healthpb.HealthCheckResponse_SERVING)
		}
	}
	return s.serveAndDrain(stopping, hurrying, lifecycle{
		serve: func() error { return rpc.Serve(listener) },
		drain: func(ctx context.Context) {
			defer context.AfterFunc(ctx, rpc.Stop)()
			healthy.Shutdown()
			rpc.GracefulStop()
		},
		close: rpc.Stop,
	})
}
