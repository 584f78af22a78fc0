package monitor_test

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/monitor"
)

func TestLogIsBoundedAndSaysWhatItSkipped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		l := limiter(t, daily(1).Named("api"))
		c := monitor.Config{Logger: slog.New(slog.NewTextHandler(&out, nil)), Redact: func(key string) string { return key[:3] }}
		m := watch(t, l, c)
		for range 101 {
			take(t, m, "k\x1b-secret", 1)
		}
		require.Equal(t, 10, strings.Count(out.String(), "\n"))
		out.Reset()
		time.Sleep(time.Second)
		take(t, m, "k\x1b-secret", 1)
		require.Contains(t, out.String(),
			`level=INFO msg="rate limit denial" limiter=default key=k\x1b- rule=api reason=limited cost=1 retry_after=23h59m59s shadow=false skipped=90`)
		require.Equal(t, `k\x1b-`, m.Snapshot().Top.Keys[0].Key)

		out.Reset()
		c.LogLimit, c.Shadow = daily(2), true
		m = watch(t, broken{plain{l}}, c)
		for range 9 {
			take(t, m, "key", 1)
		}
		require.Equal(t, 2, strings.Count(out.String(), `level=ERROR msg="rate limit backend failed" limiter=default op=take error=down`))
	})
}
