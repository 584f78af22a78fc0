package grpclimit_test

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/grpclimit"
)

func TestEachCallerWaitsByItsOwnPlan(t *testing.T) {
	bothKinds(t, func(t *testing.T, call caller) {
		const tenants = 1000
		l, _ := newLimiter(t, weir.TokenBucket(1, time.Hour, 5).Named("api"))
		plans := map[string]*weir.Limiter{}
		for i := 1; i <= tenants; i++ {
			plan, err := l.WithRules(weir.TokenBucket(1, time.Duration(i)*time.Second, 1))
			require.NoError(t, err)
			plans["tenant="+strconv.Itoa(i)] = plan
		}
		tenant := grpclimit.Metadata("tenant")
		client, service := serve(t, grpclimit.Config{Claims: func(ctx context.Context, call grpclimit.Call) ([]weir.Claim, error) {
			key, err := tenant(ctx, call)
			return []weir.Claim{{Backend: plans[key], Key: key, N: 1}}, err
		}}, noRetry)

		for i := 1; i <= tenants; i++ {
			ctx := metadata.AppendToOutgoingContext(bounded(t), "tenant", strconv.Itoa(i))
			require.NoError(t, call(ctx, client))
			var trailer metadata.MD
			err := call(ctx, client, grpc.Trailer(&trailer))
			require.ErrorContains(t, err, `rate limit "api" exceeded`)
			require.Equal(t, time.Duration(i)*time.Second, retryDelay(err))
			require.Equal(t, []string{strconv.Itoa(i * 1000)}, trailer.Get(pushback))
		}
		require.Equal(t, codes.Internal, status.Code(call(bounded(t), client)), "a caller with no plan")
		require.EqualValues(t, tenants, service.seen.Load())
	})
}

func TestMonthlyQuotaSaysWhenTheMonthEnds(t *testing.T) {
	l, clock := newLimiter(t, weir.Calendar(100, weir.Month, nil))
	plan, err := l.WithRules(weir.Calendar(1, weir.Month, nil))
	require.NoError(t, err)
	client, _ := serve(t, grpclimit.Config{Backend: plan}, noRetry)
	end := time.Date(2030, time.February, 1, 0, 0, 0, 0, time.UTC)
	clock.Set(end.AddDate(0, -1, 0))
	require.NoError(t, callUnary(bounded(t), client))
	for _, step := range []struct {
		left     time.Duration
		pushback string
	}{{31 * 24 * time.Hour, "-1"}, {time.Second, "1000"}} {
		clock.Set(end.Add(-step.left))
		var trailer metadata.MD
		require.Equal(t, step.left, retryDelay(callUnary(bounded(t), client, grpc.Trailer(&trailer))))
		require.Equal(t, []string{step.pushback}, trailer.Get(pushback))
	}
	clock.Set(end)
	require.NoError(t, callUnary(bounded(t), client))
}
