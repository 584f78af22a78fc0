package redislimit

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestNowFollowsTheServerAndNotItsSlowAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &Limiter{family: &family{hub: &hub{time: serverTime{start: time.Now()}}}}
		call := func(lead, there, back time.Duration) {
			sent := l.time.local()
			time.Sleep(there)
			answered := time.Now().Add(lead).UnixMicro()
			time.Sleep(back)
			l.time.note(answered, sent)
		}
		for _, lead := range []time.Duration{0, time.Hour, -time.Minute} {
			call(lead, time.Millisecond, time.Millisecond)
			call(lead, 0, time.Second)
			call(lead, time.Second, 0)
			assert.WithinDuration(t, time.Now().Add(lead), l.Now(), time.Millisecond)
		}
	})
}
