package redislimit_test

import (
	"context"
	"flag"
	"fmt"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/internal/mixed"
	"github.com/weir/weir/internal/testrig"
)

var (
	firstMixedSeed = flag.Uint64("mixed.seed", 0, "the first seed of the mixed tests")
	mixedSeeds     = flag.Uint64("mixed.seeds", max(300/testrig.SeedDivisor, 120), "how many seeds to play in fake time")
)

func mixedSubject(t *testing.T) mixed.Subject {
	open := clients["valkey-go"](t, startRedis(t).addr, false)
	return mixed.Subject{
		Open: func(rules []weir.Rule, clock weir.Clock) (weir.Backend, error) {
			return open(redislimit.Config{Prefix: newPrefix(), Rules: rules, Clock: clock})
		},
		Reserve: func(ctx context.Context, b weir.Backend, key string, n int64, maxDelay time.Duration) (time.Duration, func() error, error) {
			l, ok := b.(*redislimit.Limiter)
			if !ok {
				return 0, nil, fmt.Errorf("the backend is a %T; want a *redislimit.Limiter", b)
			}
			r, err := l.ReserveContext(ctx, key, n, maxDelay)
			if err != nil {
				return 0, nil, err
			}
			return r.Delay(), func() error { return r.CancelContext(ctx) }, nil
		},
		Precision:    time.Microsecond,
		ReportsTurns: true,
	}
}

func TestMixedCallsKeepToRateAndBurstInFakeTime(t *testing.T) {
	t.Parallel()
	mixed.InFakeTime(t, mixedSubject(t), *firstMixedSeed, *mixedSeeds)
}

func TestMixedCallsKeepToRateAndBurstOnThreads(t *testing.T) {
	t.Parallel()
	for name, plans := range map[string]mixed.Plans{"no plan": mixed.NoPlan, "unused plan": mixed.UnusedPlan, "changing rules": mixed.Changing} {
		t.Run(name, func(t *testing.T) { mixed.OnThreads(t, mixedSubject(t), plans, *firstMixedSeed, 30) })
	}
}
