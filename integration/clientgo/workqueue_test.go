package clientgo

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/util/workqueue"

	"github.com/weir/weir"
)

// bucket stands in for workqueue.TypedBucketRateLimiter.
type bucket[T comparable] struct{ limiter *weir.Limiter }

func (b bucket[T]) When(T) time.Duration {
	r := b.limiter.Reserve("", 1, weir.Never)
	return r.Delay()
}
func (bucket[T]) Forget(T)          {}
func (bucket[T]) NumRequeues(T) int { return 0 }

// likeDefault returns what DefaultTypedControllerRateLimiter does, with weir's bucket.
func likeDefault(t *testing.T) workqueue.TypedRateLimiter[int] {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.PerSecond(10, 100)}})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, limiter.Close()) })
	return workqueue.NewTypedMaxOfRateLimiter(
		workqueue.NewTypedItemExponentialFailureRateLimiter[int](5*time.Millisecond, 1000*time.Second),
		bucket[int]{limiter},
	)
}

// A wave is a number of items that fail together, some time after the wave before.
type wave struct {
	after time.Duration
	items int
}

// delays runs waves through a workqueue in fake time, and returns how long each item
// took to reach the worker.
func delays(t *testing.T, newLimiter func(*testing.T) workqueue.TypedRateLimiter[int], waves []wave) (took []time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		queue := workqueue.NewTypedRateLimitingQueue(newLimiter(t))
		defer queue.ShutDown()
		arrived := map[int]time.Time{}
		go func() {
			for item, closed := queue.Get(); !closed; item, closed = queue.Get() {
				arrived[item] = time.Now()
				queue.Done(item)
			}
		}()
		var added []time.Time
		for _, w := range waves {
			time.Sleep(w.after)
			for range w.items {
				queue.AddRateLimited(len(added))
				added = append(added, time.Now())
			}
		}
		time.Sleep(time.Hour)
		synctest.Wait()
		require.Len(t, arrived, len(added))
		for item, at := range added {
			took = append(took, arrived[item].Sub(at))
		}
	})
	return took
}

func TestWorkqueueHasTheDefaultDelays(t *testing.T) {
	// The second wave joins the first one's queue, and the third finds the bucket part
	// full. The last finds it full.
	waves := []wave{{0, 1000}, {30*time.Second + 7*time.Millisecond, 200}, {85 * time.Second, 120}, {time.Minute, 101}}
	ours := delays(t, likeDefault, waves)
	theirs := delays(t, func(*testing.T) workqueue.TypedRateLimiter[int] {
		return workqueue.DefaultTypedControllerRateLimiter[int]()
	}, waves)

	require.Equal(t, 5*time.Millisecond, ours[99], "the burst waits only for its backoff")
	require.Equal(t, 100*time.Millisecond, ours[100])
	require.Equal(t, 90*time.Second, ours[999])
	for item := range theirs {
		require.InDelta(t, theirs[item], ours[item], float64(time.Microsecond), "item %d", item)
	}
}
