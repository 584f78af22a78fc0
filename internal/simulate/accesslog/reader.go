// Package accesslog reads requests from the access logs of web servers and gateways.
//
// Bytes become lines (decode.go, lines.go), and what collectors put around them comes off
// (wrapper.go). A sample of the lines shows the format (detect.go). The format's parser
// (text.go, w3c.go, json.go, console.go, csv.go) finds in each line the values that are
// wanted (want.go), and those become the request's time, cost and key (time.go, number.go,
// key.go), and its attributes for a policy (attribute.go).
package accesslog

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/weir/weir/internal/simulate/replay"
)

// A problem is why one line cannot be read. Reading goes on; after an error of
// any other type it stops.
type problem string

func (p problem) Error() string { return string(p) }

const (
	errNoRequest problem = "not a request" // a header, comment or server's message
	errTooLong   problem = "longer than 64 KiB"
	errFormat    problem = "in no known format: describe it with --log-format, or give JSON lines or CSV with a time, in UTF-8 or with a byte order mark"
	errCut       problem = "cut short before the end of its time, key or cost"
)

// A value is what a line holds for one want. Its field is empty if it holds nothing.
type value struct{ text, field string }

// A parser sets the values that a line has. They are indexed as the wants are.
type parser func(l *line, values []value) error

// A Reader reads the requests of one log.
type Reader struct {
	*plan
	lines  *lines
	clock  clock
	parse  parser   // nil until a sample shows the format
	fields []string // the names of those that the log has

	line   line      // the current one
	values []value   // of that line, for each want
	hops   [2]string // room for its lines of X-Forwarded-For

	attributes replay.Values // of that line

	first []value // for each want, the first that was seen, or better one not empty or redacted
	clues clues
	sum   replay.Input
	err   error
}

// NewReader returns a Reader of r, which may be compressed with gzip. The Summary calls it name.
func NewReader(r io.Reader, name string, o Options) (*Reader, error) {
	p, err := o.plan()
	if err == nil {
		r, err = decode(r)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, explain(err))
	}
	return &Reader{
		plan:   p,
		lines:  newLines(r),
		clock:  clock{zone: p.zone, order: strings.ToLower(o.DateOrder)},
		values: make([]value, len(p.wants)),
		first:  make([]value, len(p.wants)),
		sum:    replay.Input{Name: name},
	}, nil
}

// Next returns the next request in the file's order, or io.EOF after the last.
// It counts and skips unreadable lines. It fails if the input is damaged, if no line
// has a field that is needed, or if a value could mean two things.
func (r *Reader) Next() (replay.Event, error) {
	for r.err == nil {
		e, err := r.read()
		if err == nil {
			r.sum.Requests++
			r.clues.addService(r.line.composePrefix)
			return e, nil
		}
		var p problem
		switch {
		case errors.As(err, &p):
			r.skip(r.line, p)
		case errors.Is(err, io.EOF):
			r.err = cmp.Or(r.checkFields(), io.EOF)
		default:
			r.err = fmt.Errorf("line %d: %w", r.line.number, err)
		}
	}
	return replay.Event{}, r.err
}

// read returns the request on the next line.
func (r *Reader) read() (e replay.Event, err error) {
	if err = r.nextLine(); err != nil {
		return e, err
	}
	if err = r.findValues(); err != nil {
		return e, err
	}
	if r.values[slotTime].field == "" {
		return e, r.wants[slotTime].missing()
	}
	if e.UnixNano, err = r.clock.parse(r.values[slotTime].text); err != nil {
		return e, err
	}
	if e.Key, err = r.key(); err != nil {
		return e, err
	}
	if len(r.files) > 0 {
		if e.Key, err = r.readAttributes(e.Key); err != nil {
			return e, err
		}
	}
	e.Cost, err = parseCost(r.values[slotCost].text)
	return e, err
}

// nextLine sets r.line. If it returns nil, r.parse is the one to read it.
func (r *Reader) nextLine() error {
	if r.parse == nil && r.takeSample() {
		r.line = r.lines.queue[0] // which an error names
		if err := r.detect(); err != nil {
			return err
		}
	}
	if !r.lines.fill(1) {
		return cmp.Or(explain(r.lines.Err()), io.EOF)
	}
	r.line = r.lines.pop()
	switch {
	case r.line.tooLong:
		return errTooLong
	case r.parse != nil:
		return nil
	case r.line.text[0] == '{' || strings.HasPrefix(r.line.text, "[{"):
		return errJSON
	}
	return errFormat
}

// findValues sets r.values from r.line.
func (r *Reader) findValues() error {
	clear(r.values)
	if err := r.parse(&r.line, r.values); err != nil {
		return err
	}
	for i := range r.values {
		v, first := &r.values[i], &r.first[i]
		if v.text == "-" { // how servers write an empty value
			v.text = ""
		}
		saysMore := v.text != "" && (first.text == "" || first.text == redacted)
		if v.field != "" && (first.field == "" || saysMore) {
			*first = *v
		}
	}
	return nil
}
