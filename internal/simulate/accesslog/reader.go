// Package accesslog reads requests from the access logs of web servers and gateways.
//
// Bytes become lines, and what collectors put around them comes off. A sample of
// the lines shows the format, whose parser finds the fields that an Event needs.
package accesslog

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/weir/weir/internal/simulate/replay"
)

// A problem is why one line cannot be read. Reading goes on; after an error of
// any other type it stops.
type problem string

func (p problem) Error() string { return string(p) }

const (
	maxExamples, maxExampleText = 5, 200

	errNoRequest problem = "not a request" // a header, comment or server's message
	errTooLong   problem = "longer than 64 KiB"
	errFormat    problem = "in no known format: describe it with --log-format, or give JSON lines or CSV with a time, in UTF-8 or with a byte order mark"
	errCut       problem = "cut short before the end of its time, key or cost"
)

// A value is what a line holds for one want. Its field is empty if it holds nothing.
type value struct{ text, field string }

// A Reader reads the requests of one log.
type Reader struct {
	*plan
	lines  *lines
	clock  clock
	parse  func(l *line, values []value) error // sets those that l has; nil until a sample shows the format
	fields []string                            // the names of those that the log has
	line   line                                // the current one
	values []value                             // of that line, for each want
	first  []value                             // for each want, the first that was seen, or better one not empty or redacted
	hops   [2]string                           // room for the lines of X-Forwarded-For
	sum    replay.Input
	err    error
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
		plan: p, lines: newLines(r), clock: clock{zone: p.zone, order: strings.ToLower(o.DateOrder)},
		values: make([]value, len(p.wants)), first: make([]value, len(p.wants)), sum: replay.Input{Name: name},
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
			return e, nil
		}
		switch p := problem(""); {
		case errors.As(err, &p):
			r.note(r.line, p)
		case errors.Is(err, io.EOF):
			r.err = cmp.Or(r.verdict(), io.EOF)
		default:
			r.err = fmt.Errorf("line %d: %w", r.line.number, err)
		}
	}
	return replay.Event{}, r.err
}

// Summary returns the counts so far. Lines that are blank, headers, titles,
// comments or a server's own messages count only in Lines.
func (r *Reader) Summary() replay.Input {
	s := r.sum
	s.Lines, s.Wrappers, s.TimeField, s.CostField = r.lines.count, r.lines.wrappers, r.first[slotTime].field, r.first[slotCost].field
	for _, v := range slices.Concat(r.first[slotKey:], r.first[slotForwarded:slotKey]) {
		if v.field != "" && !slices.Contains(s.KeyFields, v.field) {
			s.KeyFields = append(s.KeyFields, v.field)
		}
	}
	return s
}

func (r *Reader) read() (e replay.Event, err error) {
	if err = r.nextLine(); err != nil {
		return e, err
	}
	clear(r.values)
	if err = r.parse(&r.line, r.values); err != nil {
		return e, err
	}
	for i, v := range r.values {
		if v.text == "-" {
			v.text, r.values[i].text = "", ""
		}
		if first := &r.first[i]; v.field != "" && (first.field == "" || (first.text == redacted || first.text == "") && v.text != "") {
			*first = v
		}
	}
	if r.values[slotTime].field == "" {
		return e, r.wants[slotTime].missing()
	}
	if e.UnixNano, err = r.clock.parse(r.values[slotTime].text); err != nil {
		return e, err
	}
	if e.Key, err = r.key(); err == nil {
		e.Cost, err = parseCost(r.values[slotCost].text)
	}
	return e, err
}

// note counts an unreadable line, unless it is a comment, a remark of
// journalctl's, an empty row, a rule or a bracket around a JSON array.
func (r *Reader) note(l line, p problem) {
	switch {
	case p == errTooLong:
		r.sum.TooLong++
	case p == errNoRequest || l.text[0] == '#' || strings.HasPrefix(l.text, "-- ") || strings.Trim(l.text, ",;|\t \"-=[]") == "":
		return
	}
	if r.sum.Unreadable++; len(r.sum.Problems) < maxExamples {
		r.sum.Problems = append(r.sum.Problems, replay.Problem{Line: l.number, Reason: string(p), Text: l.text[:min(len(l.text), maxExampleText)]})
	}
}

// verdict returns an error if no line had a value that is needed.
func (r *Reader) verdict() error {
	parsed := slices.ContainsFunc(r.first, func(v value) bool { return v.field != "" })
	onlyMessages := r.sum.Format == formatJSON && r.sum.Unreadable == 0 // which may well be requests without a known key
	for i, w := range r.wants {
		if standsIn := i > slotKey && r.wants[i-1].role == roleHeader; r.first[i].text == redacted {
			return errRedacted
		} else if r.first[i].field == "" && w.needed() && !standsIn && (parsed || onlyMessages && i >= slotKey) {
			return w.lackedBy(r.sum.Format, r.fields)
		}
	}
	return nil
}
