package weirtest

import (
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/weir/weir"
)

// together runs call(0) to call(n-1) at once, while the clock stands still.
func (s *subject) together(n int, call func(i int) error) {
	s.t.Helper()
	var wg sync.WaitGroup
	start, errs := make(chan struct{}), make([]error, n)
	for i := range n {
		wg.Go(func() {
			<-start
			errs[i] = call(i)
		})
	}
	close(start)
	wg.Wait()
	for _, err := range errs {
		s.must("a concurrent call", err)
	}
}

// rush has 64 callers take one unit each, and returns the Remaining of those
// that passed, in rising order.
func (s *subject) rush() (remaining []int64) {
	s.t.Helper()
	decisions := make([]weir.Decision, 64)
	s.together(len(decisions), func(i int) (err error) {
		decisions[i], err = s.backend.TakeContext(s.t.Context(), s.key, 1)
		return err
	})
	for _, d := range decisions {
		if d.Allowed {
			remaining = append(remaining, d.Remaining)
		}
	}
	slices.Sort(remaining)
	return remaining
}

// rushRounds is how many new keys are raced for, as a race may be missed once.
const rushRounds = 8

func concurrentTakes(s *subject) {
	for round := range rushRounds {
		s := s.on(strconv.Itoa(round))
		if got, want := s.rush(), []int64{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}; !slices.Equal(got, want) {
			s.fail("the calls that passed had Remaining %v; want %v", got, want)
		}
	}
}

// With several rules a call may be refused while another undoes its charge, but
// no unit is lost or admitted twice. The tightest rule holds 10.
func concurrentStack(s *subject) {
	for round := range rushRounds {
		s := s.on(strconv.Itoa(round))
		passed := len(s.rush())
		for passed <= 10 && s.try(1).Allowed {
			passed++
		}
		if passed != 10 {
			s.fail("%d calls passed; want 10", passed)
		}
		s.clock.Advance(time.Hour)
	}
}

// Eight callers never hold more than eight units, so all their calls pass.
func (p profile) concurrentSettles(s *subject) {
	s.take(2, p.using(2))
	s.together(8, func(int) error {
		for range 20 {
			d, err := s.backend.TakeContext(s.t.Context(), s.key, 1)
			if err != nil {
				return err
			}
			if !d.Allowed {
				s.t.Errorf("denied with room to spare: %+v", d)
				break
			}
			if err := s.backend.SettleContext(s.t.Context(), s.key, d, -1); err != nil {
				return err
			}
		}
		return nil
	})
	s.take(0, p.using(2))
}
