package redislimit

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

// Limiters that are made one by one on a client each have their own lines of waiters.
func TestJointReleaseWakesEachLimitersWaiter(t *testing.T) {
	shared := conn{client: 1, eval: func(_ context.Context, _, _ string, keys []string, _, _ string) (string, error) {
		return strings.Repeat("\x00", 7+(1+5*7)*len(keys)), nil
	}}
	var claims []weir.Claim
	var waiting []*line
	for _, prefix := range []string{"a", "b"} {
		l := newLimiter(shared, Config{Prefix: prefix, DisableMigration: true, Rules: []weir.Rule{weir.Concurrency(1, time.Hour)}})
		ln, _ := l.lines.join(t.Context(), StoredName(l.prefix, "k"))
		claims, waiting = append(claims, weir.Claim{Backend: l, Key: "k", N: -1}), append(waiting, ln)
	}
	require.NoError(t, weir.SettleEach(t.Context(), []weir.Decision{{Allowed: true}, {Allowed: true}}, claims...))
	for _, ln := range waiting {
		require.Len(t, ln.wake, 1)
	}
}
