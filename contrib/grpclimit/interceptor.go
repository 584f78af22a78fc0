package grpclimit

import (
	"context"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/weir/weir"
)

// UnaryServerInterceptor returns an interceptor that charges each unary call
// before its handler runs, or an error that names what is wrong with c.
func UnaryServerInterceptor(c Config) (grpc.UnaryServerInterceptor, error) {
	if err := c.validate(); err != nil {
		return nil, err
	}
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		if r := c.charge(ctx, Call{Method: info.FullMethod, Message: req}, weir.TakeAll); r != nil {
			_ = grpc.SetTrailer(ctx, r.trailer) // fails only if there is no client to tell
			return nil, r.err
		}
		return handler(ctx, req)
	}, nil
}

// StreamServerInterceptor returns an interceptor that charges each stream as it
// opens, and its messages as [Config.Messages] says, or an error that names what
// is wrong with c.
//
// Once a message is refused, every RecvMsg fails and the stream ends with that
// status, whatever the handler returns. The pushback then forbids an automatic
// retry, which would replay messages that the handler has already seen.
func StreamServerInterceptor(c Config) (grpc.StreamServerInterceptor, error) {
	if err := c.validate(); err != nil {
		return nil, err
	}
	decide := weir.TakeAll
	if c.Messages == MessagesWait {
		decide = weir.WaitAll
	}
	return func(srv any, ss grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		if r := c.charge(ss.Context(), Call{Method: info.FullMethod}, weir.TakeAll); r != nil {
			ss.SetTrailer(r.trailer)
			return r.err
		}
		if c.Messages == MessagesFree || !info.IsClientStream {
			return handler(srv, ss)
		}
		s := &chargedStream{ServerStream: ss, config: &c, method: info.FullMethod, decide: decide}
		err := handler(srv, s)
		if r := s.refused.Load(); r != nil {
			ss.SetTrailer(metadata.Pairs(pushbackTrailer, noRetry))
			return r.err
		}
		return err
	}, nil
}

// A chargedStream charges each message that it receives.
type chargedStream struct {
	grpc.ServerStream
	config *Config
	method string
	decide decider
	// refused is set once. It is atomic because a handler may return while
	// another goroutine is still receiving.
	refused atomic.Pointer[refusal]
}

func (s *chargedStream) RecvMsg(m any) error {
	if r := s.refused.Load(); r != nil {
		return r.err
	}
	if err := s.ServerStream.RecvMsg(m); err != nil {
		return err
	}
	if r := s.config.charge(s.Context(), Call{Method: s.method, Message: m}, s.decide); r != nil {
		s.refused.Store(r)
		return r.err
	}
	return nil
}
