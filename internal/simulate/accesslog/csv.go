package accesslog

import (
	"bufio"
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	separators  = "\t;,|"
	maxTitle    = 20 // lines from what looks like a row to the header
	maxRowLines = 32 // of a row whose quoted cells hold line breaks

	errColumns problem = "more cells than the header has; quote cells that contain the separator"
	errQuote   problem = "a quoted cell is not closed, or has text after its closing quote"
)

// A csvParser reads rows of cells.
type csvParser struct {
	*Reader
	table
	buffer *bufio.Reader
	csv    *csv.Reader
}

// split returns the cells of a row, or if its quotes are wrong those before. It gives
// encoding/csv one row at a time, so that a quote which is never closed spoils only its own.
func (p *csvParser) split(text string, separator rune) (cells []string, whole bool) {
	p.csv.Comma, p.csv.TrimLeadingSpace, p.csv.FieldsPerRecord = separator, separator != '\t', -1
	err := csv.ErrBareQuote
	for p.csv.LazyQuotes = false; errors.Is(err, csv.ErrBareQuote); p.csv.LazyQuotes = true { // as in 5" disk
		p.buffer.Reset(strings.NewReader(strings.ReplaceAll(text, `" `+string(separator), `"`+string(separator))))
		cells, err = p.csv.Read()
	}
	for i := range cells {
		cells[i] = strings.TrimSpace(cells[i])
	}
	return cells, err == nil
}

// filled returns the cells up to the last that is not empty.
func filled(cells []string) []string {
	for len(cells) > 0 && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	return cells
}

func (p *csvParser) parseRow(l *line, values []value) error {
	cells, whole := p.split(l.text, p.separator)
	if !whole {
		cells, whole = p.split(p.joinLines(l.text), p.separator)
	}
	at, last := p.columns[slotTime], len(cells)-1
	timeless, hint := at > last || !strings.ContainsAny(cells[at], "0123456789"), strings.HasPrefix(strings.Trim(l.text, `"`), "sep=")
	if hint || timeless && (l.text == p.header || p.useHeader(l.text)) { // of a file joined to this one
		return errNoRequest
	}
	if p.header != "" && len(filled(cells)) > len(p.names) {
		return errColumns
	}
	for i, column := range p.columns {
		switch {
		case column > last && !whole:
			return errQuote
		case column < 0 || column > last && i == slotCost:
		case column > last || column == last && whole && !strings.HasSuffix(l.text, `"`) && p.isCut(l, i, cells):
			return errCut
		case column < len(p.names) && p.names[column] != "":
			values[i] = value{cells[column], p.names[column]}
		default:
			values[i] = value{cells[column], strconv.Itoa(column + 1)}
		}
	}
	if stamp := &values[slotTime].text; p.date >= 0 && p.date <= last && strings.Contains((*stamp + "   ")[:3], ":") { // a time of day
		*stamp = cells[p.date] + " " + *stamp
	}
	return nil
}

// isCut reports whether the last cell of a row may have lost its end.
func (p *csvParser) isCut(l *line, slot int, cells []string) bool {
	cell, missing := cells[len(cells)-1], len(p.names)-len(cells)
	if missing == 1 && p.columns[slotCost] == len(cells) && !l.open {
		missing = 0 // the cost is optional
	}
	detail := func(t string) int { return strings.Count(t, ":") + strings.Count(t, "Z") + strings.Count(t, "+") }
	switch role := p.wants[slot].role; {
	case role == roleTime && l.open && detail(cell) < detail(p.first[slot].text):
		return true
	case role == roleIP && isAddress(cell):
		return missing > 0 && isAddress(cell+"0")
	case role == roleIP && isAddress(p.first[slot].text) && (l.open || isNumeric(cell, ".,")):
		return true
	}
	return missing > 0
}

// joinLines completes a row whose quoted cell holds line breaks, unless it was cut short.
func (p *csvParser) joinLines(text string) string {
	for n, joined := 1, text; n < maxRowLines && len(joined) < maxLine && strings.Count(joined, `"`)%2 == 1 && p.lines.fill(n); n++ {
		joined += "\n" + p.lines.queue[n-1].text
		if cells, whole := p.split(joined, p.separator); whole && len(filled(cells)) <= len(p.names) {
			p.lines.queue = p.lines.queue[n:]
			return joined
		}
	}
	return text
}

// A table says where a CSV file keeps each want.
type table struct {
	separator rune
	header    string   // empty if there is none
	names     []string // of the columns; empty strings without a header
	columns   []int    // for each want, its column or -1
	date      int      // the column of the date, where the time's holds a time of day
}

func newTable(wants []want, separator rune, header string, names []string) table {
	t := table{separator, header, names, nil, (&want{names: []string{"date"}}).find(names)}
	for _, w := range wants {
		column := w.find(names)
		if n, err := strconv.ParseUint(w.given, 10, 16); err == nil && column < 0 {
			column = int(n) - 1
		}
		t.columns = append(t.columns, column)
	}
	return t
}

// check returns an error if a want has no column, or two.
func (t *table) check(wants []want) error {
	for i, column := range t.columns {
		switch w, none := &wants[i], column < 0 || column >= len(t.names); {
		case none && w.needed():
			return w.lackedBy(formatCSV, []string{cmp.Or(t.header, fmt.Sprintf("numbered 1 to %d, as there is no header", len(t.names)))})
		case !none && w.find(t.names) == column && slices.ContainsFunc(t.names[column+1:], func(name string) bool { return fold(name) == fold(t.names[column]) }):
			return fmt.Errorf("two columns are named %q; give the number of one, as in --time-field 1 or --key field:2", t.names[column])
		}
	}
	return nil
}

// headerNames returns the cells of a line if they are two or more, and no time or address.
func (p *csvParser) headerNames(text string, separator rune) []string {
	cells, _ := p.split(text, separator)
	isValue := func(cell string) bool { return isNumeric(cell, ".,") || isTime(cell) || isAddress(cell) }
	if cells = filled(cells); len(cells) < 2 || text[0] == '{' || slices.ContainsFunc(cells, isValue) {
		return nil
	}
	return cells
}

// useHeader takes a line as the header if it names all that is wanted.
func (p *csvParser) useHeader(text string) bool {
	for _, separator := range separators {
		if t := newTable(p.wants, separator, text, p.headerNames(text, separator)); t.check(p.wants) == nil {
			p.table = t
			return true
		}
	}
	return false
}

// useTable reads CSV if the queue has a header or a row, and takes the lines above that out of it.
// What looks like a first row may turn out to be a title, or the end of a line that was cut.
func (r *Reader) useTable() error {
	p := &csvParser{Reader: r, buffer: bufio.NewReader(nil)}
	p.csv = csv.NewReader(p.buffer)
	sample := r.lines.queue
	find := func(test func(string) bool) int { // returns one more than the index of a row with such a cell
		return 1 + slices.IndexFunc(sample, func(l line) bool { cells, _ := p.splitRow(l.text); return slices.ContainsFunc(cells, test) })
	}
	row := cmp.Or(find(isTime), find(isFilled)) - 1
	first := slices.IndexFunc(sample[:min(len(sample), max(row, 0)+maxTitle)], func(l line) bool { return p.useHeader(l.text) })
	if first < 0 && row >= 0 {
		first = row
		p.guess(sample[row], sample[:row])
	}
	if first < 0 || p.separator == '|' && r.lines.depth > 0 { // such rows only look like lines from Compose
		return nil
	}
	for _, l := range sample[:first] {
		if cells, _ := p.splitRow(l.text); cells != nil || p.header == "" && !strings.HasPrefix(l.text, "sep=") {
			r.note(l, errFormat)
		}
	}
	r.parse, r.sum.Format, r.line, r.lines.queue = p.parseRow, formatCSV, sample[first], sample[first:]
	return p.check(r.wants)
}

// splitRow splits a line if it has a time, trying each separator. In the first of
// two or three cells a number of any size will do.
func (p *csvParser) splitRow(text string) (cells []string, separator rune) {
	for _, separator := range separators {
		cells, _ = p.split(text, separator)
		if cells = filled(cells); len(cells) >= 2 && text[0] != '#' && (len(cells) <= 3 && isNumeric(cells[0], ".,") || slices.ContainsFunc(cells, isTime)) {
			return cells, separator
		}
	}
	return nil, 0
}

// guess finds the wants that no header above the first row names: by what the
// row holds, or else by the order time, key, cost.
func (p *csvParser) guess(first line, above []line) {
	row, separator := p.splitRow(first.text)
	p.table = newTable(p.wants, separator, "", make([]string, len(row)))
	for _, l := range above {
		if names := p.headerNames(l.text, p.separator); len(names) >= len(row) {
			p.table = newTable(p.wants, p.separator, l.text, names)
		}
	}
	free := func(test func(string) bool) (columns []int) {
		for i, cell := range row {
			if !slices.Contains(p.columns, i) && test(cell) {
				columns = append(columns, i)
			}
		}
		return columns
	}
	set := func(role role, column int) {
		for i, w := range p.wants {
			if w.role == role && w.given == "" && w.names != nil && p.columns[i] < 0 {
				p.columns[i] = column
			}
		}
	}
	bare := p.header == ""
	if times := free(isTime); len(times) == 1 {
		set(roleTime, times[0])
	} else if bare && (len(times) == 0 || times[0] == 0) {
		set(roleTime, 0)
	}
	switch addresses, rest := free(isAddress), free(isFilled); {
	case len(addresses) == 1:
		set(roleIP, addresses[0])
	case len(rest) == 2 && bare && len(addresses) == 0 && isNumeric(row[rest[0]], ".,") && !isNumeric(row[rest[1]], ".,"):
		set(roleIP, rest[1])
	case len(rest) == 1 || len(rest) == 2 && bare && len(addresses) == 0:
		set(roleIP, rest[0])
	}
	if rest := free(isFilled); bare && len(row) == 3 && len(rest) == 1 && isNumeric(row[rest[0]], ".,") {
		set(roleCost, rest[0])
	} else if bare && len(row) == 2 {
		set(roleCost, 2) // later rows may have one
	}
}

func isFilled(cell string) bool { return cell != "" }

// isTime reports whether a cell is a date and time, even an ambiguous one, or an epoch time after 2001.
func isTime(cell string) bool {
	t, err := (&clock{zone: time.UTC}).parse(cell)
	return !errors.As(err, new(problem)) && (t >= 1e18 || strings.Contains(cell, ":"))
}
