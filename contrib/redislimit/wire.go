package redislimit

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"
)

// The script takes one key for each call and two packed arguments, the rules and
// the calls, and returns one packed string. Numbers are 7 bytes, big-endian.

// The operations.
const (
	opTake = 1 + iota
	opPeek
	opCharge
	opRefund
	opBlock
	opReset
)

// The first byte of an answer.
const (
	statusUncharged = iota
	statusCharged
	statusLaterVersion
	statusForeign
)

const layoutVersion = 1

// A request is one operation on one stored key.
type request struct {
	key     string
	op      byte
	n       int64 // units, or the microseconds of a block
	charged int64 // the time of the charge that a refund corrects
}

func appendNumber(b []byte, n int64) []byte {
	return binary.BigEndian.AppendUint64(b, uint64(n)<<8)[:len(b)+7]
}

func appendFlag(b []byte, set bool) []byte {
	if set {
		return append(b, 1)
	}
	return append(b, 0)
}

// encode packs the time and the rules. The time at which a rule came into force
// is sent as an age, so that it is right even if the server's clock differs from
// ours.
func (s *ruleSet) encode(now time.Time, ownClock bool) string {
	b := appendNumber(make([]byte, 0, 256), now.UnixMicro())
	b = append(appendFlag(b, ownClock), byte(len(s.meters)))
	for i := range s.meters {
		m := &s.meters[i]
		b = append(append(append(b, m.kind), m.id[:]...), m.family[:]...)
		age := max(now.Sub(m.since).Microseconds(), 0)
		for _, n := range [...]int64{m.rule.Capacity(), m.span, m.rate, m.depth, m.depthPart, age} {
			b = appendNumber(b, n)
		}
		b = append(appendFlag(b, m.restored), byte(len(m.predecessors)*len(ruleID{})))
		for _, id := range m.predecessors {
			b = append(b, id[:]...)
		}
	}
	return string(b)
}

func (s *ruleSet) encodeCalls(batch []*call) (keys []string, calls string) {
	keys = make([]string, len(batch))
	b := make([]byte, 0, 15*len(batch)+1)
	for i, c := range batch {
		n := c.n
		if c.op <= opPeek && (n < 0 || n > s.maxCost) {
			n = 0 // an impossible cost is sent as a read, which charges nothing
		}
		keys[i], b = c.key, appendNumber(appendNumber(append(b, c.op), n), c.charged)
	}
	return keys, string(b)
}

// A reader consumes a reply. A read past the end returns zero and sets short.
type reader struct {
	rest  string
	short bool
}

func (r *reader) read(size int) (n int64) {
	if len(r.rest) < size {
		r.short = true
		return 0
	}
	for i := range size {
		n = n<<8 | int64(r.rest[i])
	}
	r.rest = r.rest[size:]
	return n
}

func (r *reader) number() int64 { return r.read(7) }

var errReply = errors.New("redislimit: the server's reply is not the script's; use Redis or Valkey")

// decode parses the script's reply, and sets each call's decision or error.
func (s *ruleSet) decode(reply string, batch []*call) error {
	in := reader{rest: reply}
	now := in.number()
	for _, c := range batch {
		switch status := in.read(1); {
		case status == statusLaterVersion:
			c.err = fmt.Errorf("%w: the key has version %d and this release reads version %d; upgrade, or use another Prefix",
				ErrLayout, in.read(1), layoutVersion)
		case status >= statusForeign:
			c.err = fmt.Errorf("%w: the key holds another program's data; use another Prefix", ErrLayout)
		case c.op <= opPeek:
			c.decision = s.decodeDecision(&in, now, c.n, status == statusCharged)
		}
	}
	if in.short || in.rest != "" {
		return errReply
	}
	return nil
}
