package callctx

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestBoundedEndsAsATimeoutDoes(t *testing.T) {
	for name, tc := range map[string]struct {
		end  func(b *Bounded, cancelParent func())
		want error
	}{
		"timeout":   {func(*Bounded, func()) { time.Sleep(time.Second) }, context.DeadlineExceeded},
		"parent":    {func(_ *Bounded, cancelParent func()) { cancelParent() }, context.Canceled},
		"cancelled": {func(b *Bounded, _ func()) { b.Cancel() }, context.Canceled},
	} {
		for _, isArmed := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				parent, cancel := context.WithCancel(Paced(t.Context()))
				defer cancel()
				b := WithTimeout(parent, time.Second)
				defer b.Cancel()
				if isArmed {
					b.Done()
				}
				_, _, isSplit := Split(b)
				assert.NotEqual(t, isArmed, isSplit)
				assert.NoError(t, b.Err())
				assert.True(t, IsPaced(b))

				tc.end(b, cancel)
				synctest.Wait()
				assert.Equal(t, tc.want, b.Err(), name)
				<-b.Done()
			})
		}
	}
}
