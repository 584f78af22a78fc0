package accesslog

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"time"
)

const separators = "\t;,|"

// A table says where a CSV file keeps each want.
type table struct {
	separator byte
	header    []byte // nil if there is none
	width     int
	columns   []int // for each want, its column or -1
	date      int   // the column of the date, where the time's holds a time of day
}

// newTable finds the wants among the names of a header, which may be empty.
func newTable(p *plan, separator byte, header []byte) (t *table, twice error) {
	var r row
	r.split(header, separator)
	t = &table{separator: separator, header: bytes.Clone(header), width: len(r.filled()), date: -1}
	names := make([]string, t.width)
	for i := range names {
		name := r.cells[i]
		if j := bytes.IndexAny(name, "(["); j > 0 { // a unit, as in "time (UTC)"
			name = name[:j]
		}
		names[i] = fold(string(name))
	}
	t.date = slices.Index(names, "date")
	for _, w := range p.wants {
		column, best := -1, 0
		for i, name := range names {
			if rank := max(w.rank(name), w.rank(fold(string(r.cells[i])))); rank > best {
				column, best = i, rank
			}
		}
		if n, ok := number([]byte(w.given)); ok && n > 0 && n <= MaxLine && column < 0 {
			column = int(n - 1)
		} else if column >= 0 && slices.Contains(names[column+1:], names[column]) {
			twice = fmt.Errorf("two columns are named %q; give the number of one, as in --time-field 1 or --key field:2", r.cells[column])
		}
		t.columns = append(t.columns, column)
	}
	return t, twice
}

// lacks returns the first want that needs a column and has none, or nil.
func (t *table) lacks(p *plan) *want {
	for i, column := range t.columns {
		if w := &p.wants[i]; (column < 0 || column >= t.width) && (w.role != roleCost || w.given != "") {
			return w
		}
	}
	return nil
}

// headerTable returns the table of a header that names all that is wanted.
func headerTable(p *plan, line []byte) *table {
	for _, separator := range []byte(separators) {
		if isHeader(line, separator) {
			if t, err := newTable(p, separator, line); err == nil && t.lacks(p) == nil {
				return t
			}
		}
	}
	return nil
}

// isHeader reports whether line has two cells or more, and no time or address.
func isHeader(line []byte, separator byte) bool {
	if bytes.IndexByte(line, separator) < 0 || line[0] == '{' {
		return false
	}
	var r row
	r.split(line, separator)
	return len(r.filled()) >= 2 && !slices.ContainsFunc(r.cells, func(cell []byte) bool {
		return isTime(cell) || isAddress(cell) || len(cell) > 0 && !bytes.ContainsFunc(cell, isNotNumeric)
	})
}

func isNotNumeric(c rune) bool { return (c < '0' || c > '9') && c != '.' && c != ',' }

// isTime reports whether a cell is a date and time, or an epoch time after 2001.
func isTime(cell []byte) bool {
	t, ok := probeTime(cell)
	return ok && (t == 0 && len(cell) > 9 || t >= 1e18 || bytes.IndexByte(cell, ':') > 0)
}

// probeTime parses a cell without a file's state. An ambiguous time is 0.
func probeTime(cell []byte) (int64, bool) {
	c := clock{zone: time.UTC}
	t, err := c.parse(cell)
	var p problem
	return t, !errors.As(err, &p)
}

// firstRow splits line if it has a time, trying each separator. If small is
// set, a number of any size will do for a time in the first of two or three
// cells.
func firstRow(line []byte, small bool) (cells [][]byte, separator byte) {
	for _, separator := range []byte(separators) {
		var r row
		r.split(line, separator)
		if cells = r.filled(); len(cells) < 2 {
			continue
		}
		if _, ok := probeTime(cells[0]); ok && small && len(cells) <= 3 || slices.ContainsFunc(cells, isTime) {
			return cells, separator
		}
	}
	return nil, 0
}

// guessTable finds the wants that the header, if there is one, does not name:
// by what the first row holds, or else by the order time, key, cost.
func guessTable(p *plan, separator byte, header []byte, cells [][]byte) (*table, error) {
	t, err := newTable(p, separator, header)
	if err != nil {
		return nil, err
	}
	t.width = max(t.width, len(cells))
	free := func(test func([]byte) bool) (columns []int) {
		for i, cell := range cells {
			if !slices.Contains(t.columns, i) && test(cell) {
				columns = append(columns, i)
			}
		}
		return columns
	}
	anything := func(cell []byte) bool { return len(cell) > 0 }
	if t.columns[slotTime] < 0 && p.wants[slotTime].given == "" {
		if times := free(isTime); len(times) == 1 {
			t.columns[slotTime] = times[0]
		} else if header == nil && (len(times) == 0 || times[0] == 0) {
			t.columns[slotTime] = 0
		}
	}
	key := -1
	if addresses := free(isAddress); len(addresses) == 1 {
		key = addresses[0]
	} else if rest := free(anything); len(rest) == 1 || len(rest) == 2 && header == nil && len(addresses) == 0 {
		if key = rest[0]; len(rest) == 2 && !bytes.ContainsFunc(cells[key], isNotNumeric) && bytes.ContainsFunc(cells[rest[1]], isNotNumeric) {
			key = rest[1]
		}
	}
	for i, w := range p.wants {
		if w.role == roleIP && w.given == "" && t.columns[i] < 0 {
			t.columns[i] = key
		}
	}
	if cost := p.wants[slotCost]; header == nil && cost.given == "" && cost.names != nil {
		rest := free(anything)
		if len(cells) == 3 && len(rest) == 1 && !bytes.ContainsFunc(cells[rest[0]], isNotNumeric) {
			t.columns[slotCost] = rest[0]
		} else if len(cells) == 2 {
			t.columns[slotCost] = 2 // later rows may have one
		}
	}
	switch w := t.lacks(p); {
	case w == nil:
		return t, nil
	case header == nil:
		return nil, fmt.Errorf("%s (there is no header, so a column's name is its number, from 1)", string(w.missing()))
	default:
		return nil, fmt.Errorf("%s (the header is %.200q)", string(w.missing()), header)
	}
}
