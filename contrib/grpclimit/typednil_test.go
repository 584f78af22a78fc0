package grpclimit_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/grpclimit"
)

type wrappedBackend struct{ weir.Backend }

func TestInterceptorsRefuseATypedNilBackend(t *testing.T) {
	const want = "Config.Backend is a nil *grpclimit_test.wrappedBackend; give a limiter"
	c := grpclimit.Config{Backend: (*wrappedBackend)(nil)}
	_, err := grpclimit.UnaryServerInterceptor(c)
	assert.ErrorContains(t, err, want)
	_, err = grpclimit.StreamServerInterceptor(c)
	assert.ErrorContains(t, err, want)
}

func TestClaimOnATypedNilBackendDoesNotFailOpen(t *testing.T) {
	var reported error
	intercept, err := grpclimit.UnaryServerInterceptor(grpclimit.Config{
		Claims: func(context.Context, grpclimit.Call) ([]weir.Claim, error) {
			return []weir.Claim{{Backend: (*wrappedBackend)(nil), Key: "k", N: 1}}, nil
		},
		FailOpen: true,
		OnError:  func(_ context.Context, _ grpclimit.Call, err error) { reported = err },
	})
	require.NoError(t, err)
	_, err = intercept(t.Context(), nil, &grpc.UnaryServerInfo{FullMethod: "/s/m"}, nil)
	assert.Equal(t, codes.Internal, status.Code(err))
	assert.ErrorContains(t, reported, "claim 0 has a nil Backend (*grpclimit_test.wrappedBackend); give it one")
}
