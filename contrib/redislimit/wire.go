package redislimit

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/replay"
)

// The script takes one key for each request, followed by the keys of layout 1 that they
// name. It has two packed arguments: the data, which is the time and whatever a request points
// to, and the requests. It returns one packed string. Numbers are 7 bytes, big-endian.

// The operations. Those up to opReserve ask for a decision. All but a block, a reset and an
// export are answered with each rule's state.
const (
	opTake = 1 + iota
	opPeek
	opUsage
	opReserve
	opCharge // settles by a positive delta
	opRefund
	opCancel // of a reservation
	opBlock
	opReset
	opExport // reads a key of layout 1
	opRenew  // makes units count from the time of the answer
	opUndo   // takes back the take or renewal with the id before its own
)

// The flags of a take or a peek.
const (
	waitersPart = 1 << iota // leave out the buckets, which a waiter has reserved; it stands alone
	paced                   // every leaky bucket must have drained
	repeated                // an earlier request of the call has the same key
)

// The first byte of an answer.
const (
	statusUncharged = iota
	statusCharged
	statusLaterVersion
	statusForeign
	statusNoMemory
	statusNoWindow
	statusNeedsOld
	statusWrittenSince
	statusForgotten
)

const (
	layoutVersion = 2
	requestSize   = 36
	maxSpread     = 32 // of a Decision
	// noBucketCharged takes the place of a bucket's number if every rule of a charge was unlimited.
	noBucketCharged = 255
)

// A request is one operation on one stored key, and then its answer.
type request struct {
	from  *Limiter
	key   string
	old   oldKey
	rules *ruleSet
	op    byte
	n     int64 // units, or for a block microseconds

	// Each of these belongs to the operations that it names. Times are in microseconds.
	leave     int64 // opTake, opPeek: how many more units must fit
	flags     int64 // opTake, opPeek
	maxDelay  int64 // opReserve
	maxCharge int64 // opCharge: the most units for a bucket whose limit has become 0
	chargedAt int64 // opRefund, opRenew, and the opUndo of a renewal: when the units were charged
	isUnused  bool  // opCancel: nobody has used the reservation, though its turn may have passed
	// details is a description of the charge for opRefund and opRenew, the receipt for opCancel,
	// and for an opCharge that is late, the charges that stand in for it.
	details string

	id id
	// These are by the server's clock, or 0: when a late request was made, and when one that
	// may have arrived already was first sent.
	at, sent int64
	// isRevocable says that a take is given back if its caller has left when the answer comes.
	isRevocable bool

	decision    weir.Decision
	usage       []weir.Decision // if not nil, it is filled in for each rule
	charged     bool
	needsOld    bool  // nothing was done, since what layout 1 holds must be fetched first
	asked, time int64 // when it was last sent and when it was decided, by the server's clock
	err         error
	kept        *kept // set if it failed, and will be sent again

	// These are for a reservation.
	turn    int64 // by the server's clock
	delay   time.Duration
	receipt string  // with which the script can undo it
	levels  []int64 // by rule, the units that it leaves in use at its turn
}

// anyOf is slices.ContainsFunc, without a copy of each request.
func anyOf(requests []request, is func(*request) bool) bool {
	for i := range requests {
		if is(&requests[i]) {
			return true
		}
	}
	return false
}

// then returns another request on r's key, under the rules that are now in force.
func (r request) then(op byte, n int64) request {
	return request{from: r.from, key: r.key, old: r.old, rules: r.from.ruleSet(), op: op, n: n}
}

// needed returns the units for which a request needs room.
func (r *request) needed() int64 {
	if r.op > opReserve {
		return 0
	}
	if r.op == opReserve || r.n < 0 {
		return r.n
	}
	return r.n + min(r.leave, math.MaxInt64-r.n)
}

// operand returns the second of the three numbers that the script gets for a request, which it
// calls n, x and y. The third is the flags, or else where the details are.
func (r *request) operand() int64 {
	switch r.op {
	case opTake, opPeek:
		return r.leave
	case opReserve:
		return r.maxDelay
	case opCharge:
		return r.maxCharge
	case opRefund, opRenew, opUndo:
		return r.chargedAt
	case opCancel:
		if r.isUnused {
			return 1
		}
	}
	return 0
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

// appendAge packs a time as how long ago it was, so that it is right even if the server's
// clock differs from ours. It adds 1, so that 0 can stand for the zero time.
func appendAge(b []byte, t, now time.Time) []byte {
	if t.IsZero() {
		return appendNumber(b, 0)
	}
	return appendNumber(b, max(now.Sub(t).Microseconds(), 0)+1)
}

// append packs the rules, after a flag that says whether the short path handles them.
func (s *ruleSet) append(b []byte, now time.Time) []byte {
	first := s.meters[0].rule
	b = appendFlag(b, len(s.meters) == 1 && hasRate(first) && first.Algorithm != weir.AlgorithmSlidingLog && !s.isConcurrency())
	b = append(b, byte(len(s.meters)))
	for i := range s.meters {
		m, stored := &s.meters[i], &s.stored[i]
		b = appendNumber(append(b, stored.shape[:]...), min(m.rule.Capacity(), unlimitedCapacity))
		numbers := [...]int64{m.span, m.rate, m.depth, m.depthPart}
		if m.zone != nil {
			numbers = m.edges(now)
		}
		for _, n := range numbers {
			b = appendNumber(b, n)
		}
		for _, t := range [...]time.Time{stored.began, stored.renamed, stored.changed} {
			b = appendAge(b, t, now)
		}
		b = appendNumber(appendNumber(appendNumber(b, stored.span), stored.rate), stored.cut)
		for _, text := range [...]string{stored.formerNames, stored.layout1} {
			b = append(append(b, byte(len(text))), text...)
		}
	}
	return b
}

// describeCharge packs what a refund of n units needs to know of the Decision of its charge:
// whether it is a concurrency rule's, whether a fallback's, how far from its time the charge may
// lie, which of s's buckets it has the level of, counting from 1, and that level.
func (s *ruleSet) describeCharge(taken weir.Decision, n int64) string {
	var described byte
	var left level
	if i := int(taken.RuleIndex); taken.Level > 0 && i < len(s.meters) {
		// Among several rules, the position alone may be from before they were reordered.
		if m := &s.meters[i]; isBucket(m.rule) && m.rule.Name == taken.Rule && (len(s.meters) == 1 || m.rule.Burst == taken.Limit) {
			described = taken.RuleIndex + 1
			left = m.levelLeft(taken, n)
		}
	}
	if taken.Limit == weir.Unlimited {
		described = noBucketCharged
	}
	spread := (int64(1)<<min(taken.Spread, maxSpread) - 1) / 1000
	b := appendFlag(appendFlag(make([]byte, 0, 32), taken.Concurrent), taken.Fallback)
	b = append(appendNumber(b, spread), described)
	return string(appendNumber(appendNumber(appendNumber(b, left.units), left.time), left.life))
}

// describeLate packs the charges that stand in for those of a late request. A bucket for which
// there is no level gets what a Settle of n units would give it.
func (s *ruleSet) describeLate(late *replay.Late, n int64) string {
	b := binary.BigEndian.AppendUint16(appendNumber(nil, micros(late.LevelsAt)), uint16(len(late.Charges)))
	for i := range s.meters {
		level := n
		if r := s.meters[i].rule; hasRate(r) {
			level = min(n, 2*r.Capacity())
		}
		if len(late.Levels) == len(s.meters) {
			level = late.Levels[i]
		}
		b = appendNumber(b, min(level, maxOperand))
	}
	for _, c := range late.Charges {
		b = appendNumber(appendNumber(b, micros(c.At)), min(c.Units, maxOperand))
	}
	return string(b)
}

// micros converts a Unix time in nanoseconds to one of the script's.
func micros(t int64) int64 { return min(max(t/1000, 0), maxOperand) }

// edges returns those of a calendar rule's window at now, and of the windows on either
// side. The server knows no time zones, and picks the window that its own time is in.
func (m *meter) edges(now time.Time) [4]int64 {
	start, end := calendar.Window(m.rule.Period, m.zone, now.UnixNano())
	first, _ := calendar.Window(m.rule.Period, m.zone, start-1)
	_, last := calendar.Window(m.rule.Period, m.zone, end)
	return [4]int64{max(first, 0) / 1000, max(start, 0) / 1000, end / 1000, last / 1000}
}

// encode returns the script's keys and arguments for a batch. Sent is now by the server's clock.
func encode(batch []*call, now time.Time, sent int64, ownClock bool) (keys []string, data, requests string) {
	count := 0
	for _, c := range batch {
		count += len(c.requests)
	}
	e := encoder{now: now, keys: make([]string, count, 2*count), offsets: map[*ruleSet]uint32{}}
	e.data = appendFlag(appendNumber(make([]byte, 0, 256), sent), ownClock)
	e.requests = make([]byte, 0, requestSize*count)
	for _, c := range batch {
		for i := range c.requests {
			e.add(&c.requests[i], len(c.requests)-1-i)
		}
	}
	return e.keys, string(e.data), string(e.requests)
}

// An encoder gathers the requests of a batch. Its offsets count from 1, as Lua's do.
type encoder struct {
	now            time.Time
	keys           []string
	data, requests []byte
	offsets        map[*ruleSet]uint32
}

func (e *encoder) offset() uint32 { return uint32(len(e.data)) + 1 }

// add packs a request that has so many more after it in its call.
func (e *encoder) add(r *request, more int) {
	set, ok := e.offsets[r.rules]
	if !ok {
		set = e.offset()
		e.offsets[r.rules], e.data = set, r.rules.append(e.data, e.now)
	}
	op, n, x, y := r.op, r.n, r.operand(), r.flags
	switch {
	case op <= opReserve && op != opUsage && !r.rules.canHold(r.needed()):
		op, n, x = opPeek, 0, 0
	case op <= opPeek: // only unlimited rules hold more, and they cannot count it
		n, x = min(n, maxOperand), min(x, maxOperand)
	case op != opBlock:
		n = min(n, maxOperand)
	}
	if op != opTake {
		more = 0
	}
	if r.details != "" {
		y, e.data = int64(e.offset()), append(e.data, r.details...)
	}
	var oldAt uint32
	switch r.old.place {
	case oldInKeys:
		e.keys = append(e.keys, r.old.name)
		oldAt = uint32(len(e.keys))
	case oldInData:
		oldAt, e.data = e.offset(), append(e.data, r.old.exported...)
	}
	var idAt uint32
	if r.id.number != 0 {
		idAt = e.offset()
		e.data = appendNumber(appendNumber(r.id.append(e.data), r.at), r.sent)
	}
	e.keys[len(e.requests)/requestSize] = r.key
	b := binary.BigEndian.AppendUint32(append(e.requests, op, byte(more)), set)
	b = appendNumber(appendNumber(appendNumber(b, n), x), y)
	e.requests = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(append(b, r.old.place), oldAt), idAt)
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

// counted returns a length of that size together with the bytes that it counts, as the script
// wants them back, or "" if there are none.
func (r *reader) counted(size int) string {
	whole := r.rest
	length := r.read(size)
	if r.short = r.short || length > int64(len(r.rest)); r.short || length == 0 {
		return ""
	}
	r.rest = r.rest[length:]
	return strings.Clone(whole[:size+int(length)])
}

var (
	errReply    = errors.New("redislimit: the server's reply is not the script's; use Redis or Valkey")
	errNoMemory = errors.New("redislimit: OOM: the server is out of memory, and refuses to write; raise its maxmemory")
	errNoWindow = errors.New("redislimit: the server's time is over a calendar window away from this process's; correct the clocks")

	errWrittenSince = fmt.Errorf("redislimit: a Reset was not made, as %w: the key has been written since; reset it again if need be", replay.ErrTooLate)
	errForgotten    = fmt.Errorf("redislimit: a correction was not sent again, as %w to tell whether it had been made", replay.ErrTooLate)
)

// decode parses the script's reply, and gives each request its answer. It returns the server's time.
func decode(reply string, batch []*call) (now int64, _ error) {
	in, place := reader{rest: reply}, int64(0)
	now = in.number()
	for _, c := range batch {
		for i := range c.requests {
			place++
			switch r, status := &c.requests[i], in.read(1); {
			case status == statusLaterVersion:
				r.err = fmt.Errorf("%w: the key has version %d and this release reads version %d; upgrade, or use another Prefix",
					ErrLayout, in.read(1), layoutVersion)
			case status == statusNoMemory:
				r.err = errNoMemory
			case status == statusNoWindow:
				r.err = errNoWindow
			case status == statusNeedsOld:
				r.needsOld = true
			case status == statusWrittenSince:
				r.err = errWrittenSince
			case status == statusForgotten:
				r.err = errForgotten
			case status >= statusForeign:
				r.err = fmt.Errorf("%w: the key holds another program's data; use another Prefix", ErrLayout)
			case r.op == opExport:
				r.old.exported = in.counted(4)
			case r.op != opBlock && r.op != opReset:
				r.charged = status == statusCharged
				r.decodeDecision(&in, now, place)
			}
		}
	}
	if in.short || in.rest != "" {
		return 0, errReply
	}
	return now, nil
}
