package redislimit_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/weirtest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	for name, launch := range map[string]func(*testing.T) []*server{
		"Redis":   func(t *testing.T) []*server { return []*server{startRedis(t)} },
		"Valkey":  func(t *testing.T) []*server { return []*server{start(t, "valkey-server")} },
		"Cluster": func(t *testing.T) []*server { return startCluster(t, 3, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nodes := launch(t)
			for client, connect := range clients {
				t.Run(client, func(t *testing.T) {
					open := connect(t, nodes[0].addr, len(nodes) > 1)
					backend := func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
						return open.must(t, redislimit.Config{Rules: rules, Clock: clock, Prefix: newPrefix()})
					}
					weirtest.TestBackend(t, backend)
					weirtest.TestPlans(t, backend)
					weirtest.TestCalendar(t, backend)
					weirtest.TestConcurrency(t, backend)
					weirtest.TestReservations(t, backend, func(b weir.Backend, key string, n int64, maxDelay time.Duration) (time.Duration, func()) {
						l, _ := b.(*redislimit.Limiter)
						r, err := l.ReserveContext(t.Context(), key, n, maxDelay)
						if !assert.NoError(t, err) {
							return -1, func() {}
						}
						return r.Delay(), func() { assert.NoError(t, r.CancelContext(t.Context())) }
					})
				})
			}
			for _, node := range nodes {
				require.Positive(t, node.stat(t, "db0:keys="))
				require.Equal(t, node.stat(t, "db0:keys="), node.stat(t, ",expires="), "every key has an expiry")
			}
		})
	}
}
