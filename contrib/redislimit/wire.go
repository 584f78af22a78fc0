package redislimit

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/calendar"
)

// The script takes one key for each request and two packed arguments, the rule sets
// and the requests, and returns one packed string. Numbers are 7 bytes, big-endian.

// The operations, with what a request's n, x and y mean to them. Those up to opReserve
// are answered with a decision.
const (
	opTake    = 1 + iota // units; in a joint take, the units to check and 1 if the key is repeated
	opPeek               // units
	opReserve            // units, and the longest delay
	opCharge             // units
	opRefund             // units, and the time of the charge
	opCancel             // units, their turn, and the key's last turn before that
	opBlock              // microseconds
	opReset
)

// What the y of a request can ask for.
const (
	// waitersPart makes a lone take leave out the buckets, which a waiter has reserved, and
	// a refund the other rules.
	waitersPart = 1 + iota
	lookOnly    // makes a reservation charge nothing
)

// The first byte of an answer.
const (
	statusUncharged = iota
	statusCharged
	statusLaterVersion
	statusForeign
	statusNoMemory
	statusNoWindow
)

const layoutVersion = 1

// A request is one operation on one stored key, and then its answer.
type request struct {
	key     string
	rules   *ruleSet
	op      byte
	n, x, y int64

	decision     weir.Decision
	usage        []weir.Decision // if not nil, it is filled in for each rule
	charged      bool
	turn, before int64 // of a reservation, by the server's clock
	delay        time.Duration
	err          error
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

// append packs the rules. The time at which a rule came into force is sent as an age,
// so that it is right even if the server's clock differs from ours.
func (s *ruleSet) append(b []byte, now time.Time) []byte {
	var shape byte // the kind of record, if the short path handles the set
	if m := &s.meters[0]; len(s.meters) == 1 && m.arithmetic <= meterWindow {
		shape = m.kind
	}
	b = append(b, shape, byte(len(s.meters)))
	for i := range s.meters {
		m := &s.meters[i]
		b = appendNumber(append(append(append(b, m.kind), m.id[:]...), m.family[:]...), m.rule.Capacity())
		numbers := [...]int64{m.span, m.rate, m.depth, m.depthPart}
		if m.zone != nil {
			numbers = m.edges(now)
		}
		for _, n := range numbers {
			b = appendNumber(b, n)
		}
		b = append(appendNumber(b, max(now.Sub(m.since).Microseconds(), 0)), m.arithmetic)
		b = appendFlag(appendFlag(b, m.rule.Algorithm == weir.AlgorithmLeakyBucket), m.restored)
		b = append(b, byte(len(m.predecessors)*len(ruleID{})))
		for _, id := range m.predecessors {
			b = append(b, id[:]...)
		}
	}
	return b
}

// edges returns those of a calendar rule's window at now, and of the windows on either
// side. The server knows no time zones, and picks the window that its own time is in.
func (m *meter) edges(now time.Time) [4]int64 {
	start, end := calendar.Window(m.rule.Period, m.zone, now.UnixNano())
	first, _ := calendar.Window(m.rule.Period, m.zone, start-1)
	_, last := calendar.Window(m.rule.Period, m.zone, end)
	return [4]int64{max(first, 0) / 1000, max(start, 0) / 1000, end / 1000, last / 1000}
}

// encode returns the script's keys and arguments for a batch.
func encode(batch []*call, now time.Time, ownClock bool) (keys []string, sets, requests string) {
	keys = make([]string, 0, len(batch))
	s, b := appendFlag(appendNumber(make([]byte, 0, 256), now.UnixMicro()), ownClock), make([]byte, 0, 27*len(batch)+1)
	offsets := map[*ruleSet]uint32{}
	for _, c := range batch {
		for i := range c.requests {
			r := &c.requests[i]
			at, ok := offsets[r.rules]
			if !ok {
				at = uint32(len(s)) + 1
				offsets[r.rules], s = at, r.rules.append(s, now)
			}
			op, n, more := r.op, r.n, 0
			if op <= opReserve && !r.rules.canHold(n) {
				op, n = opPeek, 0
			}
			if op == opTake {
				more = len(c.requests) - 1 - i
			}
			b = binary.BigEndian.AppendUint32(append(b, op, byte(more)), at)
			keys, b = append(keys, r.key), appendNumber(appendNumber(appendNumber(b, n), r.x), r.y)
		}
	}
	return keys, string(s), string(b)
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

var (
	errReply    = errors.New("redislimit: the server's reply is not the script's; use Redis or Valkey")
	errNoMemory = errors.New("redislimit: OOM: the server is out of memory, and refuses to write; raise its maxmemory")
	errNoWindow = errors.New("redislimit: the server's time is over a calendar window away from this process's; correct the clocks")
)

// decode parses the script's reply, and gives each request its answer.
func decode(reply string, batch []*call) error {
	in := reader{rest: reply}
	now := in.number()
	for _, c := range batch {
		for i := range c.requests {
			switch r, status := &c.requests[i], in.read(1); {
			case status == statusLaterVersion:
				r.err = fmt.Errorf("%w: the key has version %d and this release reads version %d; upgrade, or use another Prefix",
					ErrLayout, in.read(1), layoutVersion)
			case status == statusNoMemory:
				r.err = errNoMemory
			case status == statusNoWindow:
				r.err = errNoWindow
			case status >= statusForeign:
				r.err = fmt.Errorf("%w: the key holds another program's data; use another Prefix", ErrLayout)
			case r.op <= opReserve:
				r.charged = status == statusCharged
				r.decodeDecision(&in, now, len(c.requests) > 1 && r.op == opTake)
			}
		}
	}
	if in.short || in.rest != "" {
		return errReply
	}
	return nil
}
