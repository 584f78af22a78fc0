// Package accesslog reads requests from web servers' access logs: common and
// combined logs, JSON lines and CSV, plain or compressed with gzip.
package accesslog

import (
	"errors"
	"fmt"
	"io"
	"slices"
)

// An Event is one request.
type Event struct {
	UnixNano int64
	Key      []byte // valid until the next call of Next
	Cost     int64
}

// A value is what a line holds for one want.
type value struct {
	text  []byte
	state state
}

type state uint8

const (
	absent state = iota
	present
	cut // the line ends within or before it
)

// A record is what a parser finds in a line.
type record struct {
	unixNano int64
	values   [maxSlots]value
}

// A parser reads the lines of one format. It sets the time, and the value of
// every other want.
type parser interface {
	parse(line []byte, rec *record) error
}

// A Reader reads the requests of one log.
type Reader struct {
	*plan
	lines  lines
	clock  clock
	parser parser // nil until a line shows the format
	header []byte // until then, the last line that could be a header
	sawRow bool   // and whether one was passed over that could be a row
	rec    record // of the current line
	key    []byte // likewise
	seen   uint32 // bit i: some line had wants[i]
	sum    Summary
	err    error
}

// NewReader returns a Reader of r, which may be compressed with gzip. Errors
// and the Summary call it name.
func NewReader(r io.Reader, name string, o Options) (*Reader, error) {
	p, err := o.plan()
	if err != nil {
		return nil, err
	}
	text, err := decode(r)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return &Reader{
		plan:  p,
		lines: newLines(text),
		clock: clock{zone: p.zone, order: p.dateOrder},
		sum:   Summary{Name: name},
	}, nil
}

// Next returns the next request in the file's order, or io.EOF after the last.
// It counts and skips unreadable lines. It fails if no line was readable, if
// the input is damaged, or if a value could mean two things.
func (r *Reader) Next() (Event, error) {
	for r.err == nil {
		line, err := r.lines.next()
		if err == nil {
			if line = clean(line); len(line) == 0 {
				continue
			}
			var e Event
			if e, err = r.read(line); err == nil {
				r.sum.Events++
				return e, nil
			}
		}
		r.fail(line, err)
	}
	return Event{}, r.err
}

// Summary returns the counts so far.
func (r *Reader) Summary() Summary {
	s := r.sum
	s.Lines, s.Examples = r.lines.number, slices.Clone(s.Examples)
	return s
}

func (r *Reader) read(line []byte) (e Event, err error) {
	if r.parser == nil {
		if err = r.detect(line); err != nil {
			return e, err
		}
	}
	if err = r.parser.parse(line, &r.rec); err != nil {
		return e, err
	}
	if err = r.buildKey(); err != nil {
		return e, err
	}
	e = Event{UnixNano: r.rec.unixNano, Key: r.key, Cost: 1}
	if v := &r.rec.values[slotCost]; v.state == present {
		r.seen |= 1 << slotCost
		e.Cost, err = parseCost(v.text)
	}
	return e, err
}

func (r *Reader) fail(line []byte, err error) {
	var p problem
	ok := errors.As(err, &p)
	switch {
	case ok && p != errTooLong && (p == errNoRequest || isDecoration(line)):
	case ok:
		r.sum.note(r.lines.number, p, line)
	case errors.Is(err, io.EOF):
		r.err = io.EOF
		if err = r.verdict(); err != nil {
			r.err = fmt.Errorf("%s: %w", r.sum.Name, err)
		}
	default:
		r.err = fmt.Errorf("%s: line %d: %w", r.sum.Name, r.lines.number, err)
	}
}

// isDecoration reports whether an unreadable line is a comment, an empty row,
// a rule or a bracket around a JSON array.
func isDecoration(line []byte) bool {
	return line[0] == '#' || !slices.ContainsFunc(line, func(c byte) bool {
		return !slices.Contains([]byte(",;|\t \"-=[]"), c)
	})
}

// verdict says what is wrong with the file as a whole, if anything.
func (r *Reader) verdict() error {
	switch {
	case r.sum.Events > 0:
	case len(r.sum.Examples) > 0:
		p := r.sum.Examples[0]
		return fmt.Errorf("no readable line; line %d: %s: %q", p.Line, p.Reason, p.Text)
	case r.sum.Format == formatJSON:
		return fmt.Errorf("no readable line: all are a server's messages, with %s", string(r.wants[slotKey].missing()))
	case r.lines.number > 0:
		return errors.New("no readable line: there are only headers, comments or blank lines")
	default:
		return errors.New("no readable line: the file is empty")
	}
	for i, w := range r.wants {
		optional := w.role == roleAgent || w.role == roleHeader || w.role == roleCost && w.given != ""
		if optional && r.seen&(1<<i) == 0 {
			return fmt.Errorf("every line has %s", string(w.missing()))
		}
	}
	return nil
}
