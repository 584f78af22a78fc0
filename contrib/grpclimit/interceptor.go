package grpclimit

import (
	"context"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// UnaryServerInterceptor returns an interceptor that charges each unary call
// before its handler runs, or an error that names what is wrong with c. The units
// of a [weir.Concurrency] rule are released when the handler returns or panics.
func UnaryServerInterceptor(c Config) (grpc.UnaryServerInterceptor, error) {
	if err := c.validate(); err != nil {
		return nil, err
	}
	limit := &interceptor{Config: c}
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		call := Call{Method: info.FullMethod, Message: req}
		ticket, r := limit.begin(ctx, call)
		if r != nil {
			_ = grpc.SetTrailer(ctx, r.trailer) // fails only if there is no client to tell
			return nil, r.err
		}
		defer limit.release(ctx, call, ticket)
		return handler(ctx, req)
	}, nil
}

// StreamServerInterceptor returns an interceptor that charges each stream as it
// opens, and its messages as [Config.Messages] says, or an error that names what
// is wrong with c.
//
// A stream holds the units of a [weir.Concurrency] rule from its opening until its
// handler returns or panics, however long that is. Its messages are not charged to such a rule.
//
// Once a message is refused, every RecvMsg fails and the stream ends with that
// status, whatever the handler returns. The pushback then forbids an automatic
// retry, which would replay messages that the handler has already seen.
func StreamServerInterceptor(c Config) (grpc.StreamServerInterceptor, error) {
	if err := c.validate(); err != nil {
		return nil, err
	}
	limit := &interceptor{Config: c}
	return func(srv any, ss grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		opening := Call{Method: info.FullMethod}
		ticket, r := limit.begin(ss.Context(), opening)
		if r != nil {
			ss.SetTrailer(r.trailer)
			return r.err
		}
		defer limit.release(ss.Context(), opening, ticket)
		if c.Messages == MessagesFree || !info.IsClientStream {
			return handler(srv, ss)
		}
		s := &chargedStream{ServerStream: ss, limit: limit, method: info.FullMethod}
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
	limit  *interceptor
	method string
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
	if r := s.limit.chargeMessage(s.Context(), Call{Method: s.method, Message: m}); r != nil {
		s.refused.Store(r)
		return r.err
	}
	return nil
}
