package redislimit

import (
	"context"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func TestStalledServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var sent [][]string
		resume := make(chan struct{})
		l := newLimiter(conn{eval: func(_ context.Context, _, _ string, keys []string, _, _ string) (string, error) {
			<-resume
			mu.Lock()
			defer mu.Unlock()
			sent = append(sent, keys)
			return "not the script's", nil
		}}, Config{Prefix: "weir", DisableMigration: true, Rules: []weir.Rule{weir.FixedWindow(1, time.Hour)}})

		buffer := []byte("lent")
		for range 1000 {
			ctx, cancel := context.WithTimeout(t.Context(), 2*patience+1)
			_, err := l.TakeContext(ctx, unsafe.String(&buffer[0], len(buffer)), 1)
			cancel()
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
		copy(buffer, "gone")
		require.Less(t, len(l.queue.waiting), 4*maxBatch, "abandoned calls pile up")
		for range 3 {
			go func() { assert.ErrorIs(t, l.ResetContext(t.Context(), "live"), errReply) }()
		}
		synctest.Wait()
		close(resume)
		synctest.Wait()
		lent, live := StoredName(l.prefix, "lent"), StoredName(l.prefix, "live")
		require.ElementsMatch(t, append(slices.Repeat([][]string{{lent}}, maxSenders), []string{live, live, live}), sent)
	})
}

func TestDistantServerCostsOneRoundTrip(t *testing.T) {
	const roundTrip = 20 * time.Millisecond
	for _, gap := range []time.Duration{0, 10 * time.Microsecond, time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			q := queue{send: func(context.Context, []*call) error {
				time.Sleep(roundTrip)
				return nil
			}}
			var wg sync.WaitGroup
			for range 1000 {
				time.Sleep(gap)
				wg.Go(func() {
					start := time.Now()
					assert.NoError(t, q.do(t.Context(), make([]request, 1)))
					assert.LessOrEqual(t, time.Since(start), roundTrip+2*patience)
				})
			}
			wg.Wait()
		})
	}
}
