package snapshot

import (
	"encoding/binary"
	"math"
)

// The most keys and rules in one section.
const (
	MaxKeys  = 2048
	MaxRules = 16
)

// A Section is the state of some keys at one time, under one list of rules. Times are
// in nanoseconds, and instants count from the Unix epoch.
type Section struct {
	At      int64
	Planned bool   // the limiter had plans, so the rules' numbers do not bound the usage
	Rates   []Rate // continues the list of the sections before
	Columns []Column

	Tags   []byte  // eight for each key; see Tag
	Marks  []byte  // one for each key: Refused and Blocked
	Blocks []int64 // for each key that is marked Blocked, when the block ends
}

// The bits of a key's mark.
const (
	Refused = 1 << iota
	Blocked
)

// A Rate is the numbers of a bucket. Levels at this rate count 1/Scale of a unit.
type Rate struct{ Limit, Period, Burst, Scale int64 }

// A Column is a rule, and every key's usage of it.
type Column struct {
	Name, Algorithm, Zone string
	Limit, Period, Burst  int64
	Start, End            int64 // of a calendar rule's window
	// Usage has a level, a count or a log for each key, or is empty if the rule's
	// usage was not saved.
	Usage []byte
}

// Len returns the number of keys.
func (s *Section) Len() int { return len(s.Marks) }

// Tag returns the hash of key i.
func (s *Section) Tag(i int) uint64 { return binary.LittleEndian.Uint64(s.Tags[8*i:]) }

// Add adds a key with that mark. If it is Blocked, the caller adds to Blocks.
func (s *Section) Add(tag uint64, mark byte) {
	s.Tags, s.Marks = binary.LittleEndian.AppendUint64(s.Tags, tag), append(s.Marks, mark)
}

// AppendLevel adds a bucket's usage: its level, and the index of its Rate.
func AppendLevel(usage []byte, level int64, rate int) []byte {
	return binary.AppendUvarint(binary.LittleEndian.AppendUint64(usage, uint64(level)), uint64(rate))
}

// AppendCount adds the count of one window.
func AppendCount(usage []byte, count int64) []byte { return appendNumber(usage, 2*count) }

// AppendCall adds a call to a log, which lists the oldest first. Units is not 0.
func AppendCall(usage []byte, units, age int64) []byte {
	return appendNumber(appendNumber(usage, units), age)
}

// EndLog ends a key's log.
func EndLog(usage []byte) []byte { return append(usage, 0) }

// appendNumber adds a number that is not negative.
func appendNumber(b []byte, n int64) []byte { return binary.AppendUvarint(b, uint64(n)) }

func appendTime(b []byte, t int64) []byte { return binary.LittleEndian.AppendUint64(b, uint64(t)) }

// encode returns the section's bytes, in parts.
func (s *Section) encode() [][]byte {
	head := append(appendTime(nil, s.At), 0)
	if s.Planned {
		head[len(head)-1] = 1
	}
	head = appendNumber(head, int64(len(s.Rates)))
	for _, r := range s.Rates {
		for _, n := range [...]int64{r.Limit, r.Period, r.Burst, r.Scale} {
			head = appendNumber(head, n)
		}
	}
	var blocks []byte
	for _, end := range s.Blocks {
		blocks = appendTime(blocks, end)
	}
	parts := [][]byte{appendNumber(head, int64(s.Len())), s.Tags, s.Marks, appendNumber(blocks, int64(len(s.Columns)))}
	for _, c := range s.Columns {
		var rule []byte
		for _, text := range [...]string{c.Name, c.Algorithm, c.Zone} {
			rule = append(appendNumber(rule, int64(len(text))), text...)
		}
		for _, n := range [...]int64{c.Limit, c.Period, c.Burst} {
			rule = appendNumber(rule, n)
		}
		rule = appendTime(appendTime(rule, c.Start), c.End)
		parts = append(parts, appendNumber(rule, int64(len(c.Usage))), c.Usage)
	}
	return parts
}

// decodeSection returns the section that b holds, which shares b's memory.
func decodeSection(b []byte) (s Section, ok bool) {
	d := NewDecoder(b)
	s.At, s.Planned = d.time(), d.number(1) == 1
	for n := d.number(math.MaxInt64); n > 0 && !d.failed; n-- {
		s.Rates = append(s.Rates, Rate{d.number(math.MaxInt64), d.number(math.MaxInt64), d.number(math.MaxInt64), d.number(math.MaxInt64)})
	}
	keys := d.number(MaxKeys)
	s.Tags, s.Marks = d.bytes(8*keys), d.bytes(keys)
	for i, mark := range s.Marks {
		d.Require(mark <= Refused|Blocked && s.Tag(i) != 0)
		if mark&Blocked != 0 {
			s.Blocks = append(s.Blocks, d.time())
		}
	}
	for n := d.number(MaxRules); n > 0 && !d.failed; n-- {
		s.Columns = append(s.Columns, Column{
			Name: string(d.field()), Algorithm: string(d.field()), Zone: string(d.field()),
			Limit: d.number(math.MaxInt64), Period: d.number(math.MaxInt64), Burst: d.number(math.MaxInt64),
			Start: d.time(), End: d.time(), Usage: d.field(),
		})
	}
	return s, d.Done() && keys > 0 && len(s.Columns) > 0
}

// A Decoder reads a column's usage. Once a value is missing or out of range, it gives
// only zeros, and Done reports false.
type Decoder struct {
	b      []byte
	next   int
	failed bool
}

// NewDecoder returns a Decoder for b.
func NewDecoder(b []byte) *Decoder { return &Decoder{b: b} }

// Done reports whether every value was good, and none is left.
func (d *Decoder) Done() bool { return !d.failed && d.next == len(d.b) }

// Require makes d fail unless ok is set, and returns ok.
func (d *Decoder) Require(ok bool) bool {
	if !ok {
		d.next, d.failed = len(d.b), true
	}
	return ok
}

// number reads a number from 0 to most.
func (d *Decoder) number(most int64) int64 {
	n, size := binary.Uvarint(d.b[d.next:])
	if !d.Require(size > 0 && most >= 0 && n <= uint64(most)) {
		return 0
	}
	d.next += size
	return int64(n)
}

// Level reads what AppendLevel wrote, given that many rates.
func (d *Decoder) Level(rates int) (level int64, rate int) {
	if b := d.b[d.next:]; len(b) > 8 && b[7]|b[8] < 0x80 && int(b[8]) < rates { // an index of one byte
		d.next += 9
		return int64(binary.LittleEndian.Uint64(b)), int(b[8])
	}
	level, rate = d.time(), int(d.number(int64(rates)-1))
	if !d.Require(level >= 0 && !d.failed) {
		return 0, 0
	}
	return level, rate
}

// Count reads what AppendCount wrote, which must be at most most. The format also has a
// mark for a count that weighs no more than its limit in the next window.
func (d *Decoder) Count(most int64) (count int64, capped bool) {
	n := d.number(2*most + 1)
	return n >> 1, n&1 != 0
}

// Call reads what AppendCall wrote, or returns no units at the end of the log.
func (d *Decoder) Call(mostUnits, mostAge int64) (units, age int64) {
	if units = d.number(mostUnits); units > 0 {
		age = d.number(mostAge)
	}
	return units, age
}

func (d *Decoder) time() int64 {
	if !d.Require(len(d.b)-d.next >= 8) {
		return 0
	}
	d.next += 8
	return int64(binary.LittleEndian.Uint64(d.b[d.next-8:]))
}

func (d *Decoder) bytes(n int64) []byte {
	if !d.Require(n <= int64(len(d.b)-d.next)) {
		return nil
	}
	d.next += int(n)
	return d.b[d.next-int(n) : d.next]
}

// field reads a length, and that many bytes.
func (d *Decoder) field() []byte { return d.bytes(d.number(math.MaxInt64)) }
