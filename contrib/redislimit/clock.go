package redislimit

import (
	"sync/atomic"
	"time"
)

// Now returns the time by which l decides: that of [Config.Clock], or else the server's, as
// far as its answers have shown it. It does not talk to the server.
func (l *Limiter) Now() time.Time {
	if l.clock != nil {
		return l.clock.Now()
	}
	return time.UnixMicro(l.time.local() + l.time.lead.Load())
}

// A serverTime follows the server's clock by this process's monotonic one.
type serverTime struct {
	start time.Time
	lead  atomic.Int64 // of the server's clock over local, in microseconds
}

// local returns this process's time in Unix microseconds.
func (s *serverTime) local() int64 { return s.start.UnixMicro() + time.Since(s.start).Microseconds() }

// note learns from an answer that has just come. The server read its clock at some point since
// the call was sent, so the lead moves only if it cannot be right. A slow answer teaches nothing.
func (s *serverTime) note(answered, sent int64) {
	least, most := answered-s.local(), answered-sent
	for {
		old := s.lead.Load()
		if lead := min(max(old, least), most); lead == old || s.lead.CompareAndSwap(old, lead) {
			return
		}
	}
}
