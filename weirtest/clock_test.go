package weirtest_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir/weirtest"
)

func wantTime(t *testing.T, got, want time.Time) {
	t.Helper()
	if !got.Equal(want) {
		t.Fatalf("time is %v, want %v", got, want)
	}
}

func wantSleepers(t *testing.T, c *weirtest.Clock, want int) {
	t.Helper()
	if got := c.Sleepers(); got != want {
		t.Fatalf("%d sleepers, want %d", got, want)
	}
}

// fired returns what is waiting in ch, or the zero time.
func fired(ch <-chan time.Time) time.Time {
	select {
	case at := <-ch:
		return at
	default:
		return time.Time{}
	}
}

func TestClockStart(t *testing.T) {
	start := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	wantTime(t, new(weirtest.Clock).Now(), start)
	wantTime(t, weirtest.NewClock(time.Time{}).Now(), start)
	wantTime(t, weirtest.NewClock(time.Unix(5, 7)).Now(), time.Unix(5, 7))
}

func TestAfterFiresWhenDueAndNoSooner(t *testing.T) {
	var c weirtest.Clock
	start := c.Now()
	wantTime(t, fired(c.After(0)), start)
	wantTime(t, fired(c.After(-1)), start)

	late, early := c.After(time.Minute), c.After(time.Second)
	c.Advance(time.Second - 1)
	wantTime(t, fired(early), time.Time{})
	wantSleepers(t, &c, 2)
	c.Advance(1)
	wantTime(t, fired(early), start.Add(time.Second))
	wantSleepers(t, &c, 1)

	c.Set(start.Add(-time.Hour))
	c.Advance(time.Hour)
	wantTime(t, c.Now(), start)
	wantTime(t, fired(late), time.Time{})
	c.Set(start.Add(time.Hour))
	wantTime(t, fired(late), start.Add(time.Hour))
	wantSleepers(t, &c, 0)
}

func TestConcurrentUse(t *testing.T) {
	const n = 100
	var c weirtest.Clock
	var wg sync.WaitGroup
	start := c.Now()
	for range n {
		wg.Go(func() {
			if at := <-c.After(time.Second); c.Now().Before(at) {
				t.Error("woke before the clock had moved")
			}
			c.Advance(time.Second)
		})
	}
	if err := c.WaitForSleepers(t.Context(), n); err != nil {
		t.Fatal(err)
	}
	c.Advance(time.Second)
	wg.Wait()
	wantTime(t, c.Now(), start.Add((n+1)*time.Second))
}

func TestWaitForSleepersEndsWithContext(t *testing.T) {
	var c weirtest.Clock
	c.After(time.Second)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := c.WaitForSleepers(ctx, 2); !errors.Is(err, context.Canceled) {
		t.Fatalf("error is %v, want context.Canceled", err)
	}
}

func TestNowDoesNotAllocate(t *testing.T) {
	for _, c := range []*weirtest.Clock{{}, weirtest.NewClock(time.Now())} {
		if n := testing.AllocsPerRun(100, func() { c.Now() }); n != 0 {
			t.Errorf("%v allocations", n)
		}
	}
}
