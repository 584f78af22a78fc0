//go:build unix

package fleet_test

import (
	"fmt"
	"runtime/debug"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

// BenchmarkIdleLeases reports the process's CPU time, as a share of one core, after a
// thousand keys have come and gone.
func BenchmarkIdleLeases(b *testing.B) {
	cpu := func() time.Duration {
		var used syscall.Rusage
		require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &used))
		return time.Duration(used.Utime.Nano() + used.Stime.Nano())
	}
	for _, keys := range []int{1 << 16, 1 << 24} {
		b.Run(fmt.Sprint("MaxKeys=", keys), func(b *testing.B) {
			l, err := fleet.NewLeases(leaseLimiter(b, nil, weir.PerSecond(1, 1)), fleet.LeaseConfig{MaxKeys: keys})
			require.NoError(b, err)
			defer l.Close()
			for i := range 1000 {
				_, err := l.TakeContext(b.Context(), fmt.Sprint(i), 1)
				require.NoError(b, err)
			}
			debug.FreeOSMemory() // so that collecting the setup's garbage is not counted
			time.Sleep(1500 * time.Millisecond)
			before := cpu()
			for b.Loop() {
				time.Sleep(time.Second)
			}
			b.ReportMetric(100*float64(cpu()-before)/float64(b.Elapsed()), "%core")
		})
	}
}
