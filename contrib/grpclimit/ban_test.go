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
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/grpclimit"
)

func aDay(weir.Claim) time.Duration { return 24 * time.Hour }

func TestBanOutlastsTheRuleAndIsNotRenewed(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		l, clock := newLimiter(t, weir.TokenBucket(1, time.Minute, 1))
		client, _ := serve(t, grpclimit.Config{Backend: l, Ban: aDay}, noRetry)
		require.NoError(t, call(bounded(t), client))
		var trailer metadata.MD
		assert.Equal(t, 24*time.Hour, retryDelay(call(bounded(t), client, grpc.Trailer(&trailer))))
		assert.Equal(t, []string{"86400000"}, trailer.Get(pushback))

		clock.Advance(23 * time.Hour)
		assert.Equal(t, time.Hour, retryDelay(call(bounded(t), client)))
		clock.Advance(time.Hour)
		assert.NoError(t, call(bounded(t), client))
	})
}

// Under MessagesWait the message would only have waited, but for the call's deadline.
func TestOnlyAMessageThatMayNotWaitIsBanned(t *testing.T) {
	for policy, want := range map[grpclimit.MessagePolicy]weir.Reason{
		grpclimit.MessagesRefuse: weir.ReasonBlocked, grpclimit.MessagesWait: weir.ReasonLimited,
	} {
		l, _ := newLimiter(t, weir.TokenBucket(1, time.Hour, 1))
		client, _ := serve(t, grpclimit.Config{Backend: l, Ban: aDay, Messages: policy}, noRetry)
		assert.Equal(t, codes.ResourceExhausted, status.Code(upload(bounded(t), client, []int{1})))
		assert.Equal(t, want, l.Peek("127.0.0.1", 1).Reason)
	}
}

type unableToBlock struct{ weir.Backend }

func (unableToBlock) BlockContext(context.Context, string, time.Duration) error { return errSecret }

func TestBanThatFailsIsReportedAndNotAnnounced(t *testing.T) {
	l, _ := newLimiter(t, weir.TokenBucket(1, time.Minute, 1))
	require.True(t, l.Allow("127.0.0.1"))
	reported := make(chan error, 1)
	client, _ := serve(t, grpclimit.Config{
		Backend: unableToBlock{l}, Ban: aDay,
		OnError: func(_ context.Context, _ grpclimit.Call, err error) { reported <- err },
	}, noRetry)
	assert.Equal(t, time.Minute, retryDelay(callUnary(bounded(t), client)))
	require.Len(t, reported, 1)
	assert.ErrorIs(t, <-reported, errSecret)
}

func TestProxyIsNotBannedForOneOfItsClients(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		l, _ := newLimiter(t, weir.TokenBucket(1, time.Minute, 1))
		client, _ := serve(t, grpclimit.Config{Backend: l, Ban: aDay}, noRetry)
		ctx := metadata.AppendToOutgoingContext(bounded(t), "x-forwarded-for", "192.0.2.1")
		require.NoError(t, call(ctx, client))
		assert.Equal(t, time.Minute, retryDelay(call(ctx, client)))
	})
}

func TestKeyOfPeersWithoutAnAddressIsNotBanned(t *testing.T) {
	l, _ := newLimiter(t, weir.TokenBucket(1, time.Minute, 1))
	require.True(t, l.Allow("unknown"))
	limit, err := grpclimit.UnaryServerInterceptor(grpclimit.Config{Backend: l, Ban: aDay})
	require.NoError(t, err)
	ctx := peer.NewContext(t.Context(), &peer.Peer{Addr: &net.UnixAddr{Net: "unix", Name: "192.0.2.1:1"}})
	_, err = limit(ctx, nil, new(grpc.UnaryServerInfo), nil)
	assert.Equal(t, time.Minute, retryDelay(err))
}
