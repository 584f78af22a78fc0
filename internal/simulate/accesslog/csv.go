package accesslog

import (
	"bufio"
	"encoding/csv"
	"errors"
	"strings"
)

const (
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

func newCSVParser(r *Reader) *csvParser {
	buffer := bufio.NewReader(nil)
	return &csvParser{Reader: r, buffer: buffer, csv: csv.NewReader(buffer)}
}

// A row is the cells of one line, or of several if a quoted cell holds line breaks.
type row struct {
	*line
	cells []string
	whole bool // if not, the quotes are wrong, and cells has those before the fault
}

func (r *row) has(column int) bool { return column >= 0 && column < len(r.cells) }

func (p *csvParser) parse(l *line, values []value) error {
	r := row{line: l}
	if r.cells, r.whole = p.split(l.text, p.separator); !r.whole {
		r.cells, r.whole = p.split(p.joinLines(l.text), p.separator)
	}
	if p.beginsTable(&r) {
		return errNoRequest
	}
	if p.header != "" && len(filled(r.cells)) > len(p.names) {
		return errColumns
	}
	for slot, column := range p.columns {
		switch {
		case column < 0:
		case !r.has(column) && !r.whole:
			return errQuote
		case !r.has(column) && slot == slotCost:
		case !r.has(column) || p.isCut(&r, slot):
			return errCut
		default:
			values[slot] = value{r.cells[column], p.columnName(column)}
		}
	}
	if stamp := &values[slotTime].text; r.has(p.date) && isTimeOfDay(*stamp) {
		*stamp = r.cells[p.date] + " " + *stamp
	}
	if p.clues.costColumn == "" && r.has(p.likelyCost) && r.cells[p.likelyCost] != "" {
		p.clues.costColumn = p.columnName(p.likelyCost)
	}
	return nil
}

// beginsTable reports whether a row is a header, or Excel's line above one, as where
// files have been joined. A new header takes the old one's place.
func (p *csvParser) beginsTable(r *row) bool {
	if strings.HasPrefix(strings.Trim(r.text, `"`), "sep=") {
		return true
	}
	column := p.columns[slotTime]
	hasTime := r.has(column) && strings.ContainsAny(r.cells[column], "0123456789")
	return !hasTime && (r.text == p.header || p.useHeader(r.text))
}

// isCut reports whether the cell of a want is a row's last, and may have lost its end.
func (p *csvParser) isCut(r *row, slot int) bool {
	last := len(r.cells) - 1
	if p.columns[slot] != last || !r.whole || strings.HasSuffix(r.text, `"`) {
		return false
	}
	cell, missing := r.cells[last], len(p.names)-len(r.cells)
	if missing == 1 && p.isCost(last+1) && !r.open {
		missing = 0 // the cost is optional
	}
	earlier := p.first[slot].text
	switch role := p.wants[slot].role; {
	case role == roleTime && r.open && timeDetail(cell) < timeDetail(earlier):
		return true
	case role == roleIP && isAddress(cell):
		couldBeLonger := isAddress(cell + "0")
		return missing > 0 && couldBeLonger
	case role == roleIP && isAddress(earlier) && (r.open || isNumeric(cell, ".,")):
		return true
	}
	return missing > 0
}

// timeDetail counts the marks that a time loses when its seconds or its zone are cut off.
func timeDetail(t string) int {
	return strings.Count(t, ":") + strings.Count(t, "Z") + strings.Count(t, "+")
}

// split returns the cells of a row, or if its quotes are wrong those before. It gives
// encoding/csv one row at a time, so that a quote which is never closed spoils only its own.
func (p *csvParser) split(text string, separator rune) (cells []string, whole bool) {
	text = strings.ReplaceAll(text, `" `+string(separator), `"`+string(separator))
	p.csv.Comma, p.csv.TrimLeadingSpace, p.csv.FieldsPerRecord = separator, separator != '\t', -1
	cells, err := p.readRow(text, false)
	if errors.Is(err, csv.ErrBareQuote) { // as in 5" disk
		cells, err = p.readRow(text, true)
	}
	for i := range cells {
		cells[i] = strings.TrimSpace(cells[i])
	}
	return cells, err == nil
}

func (p *csvParser) readRow(text string, lazyQuotes bool) ([]string, error) {
	p.csv.LazyQuotes = lazyQuotes
	p.buffer.Reset(strings.NewReader(text))
	return p.csv.Read()
}

// joinLines completes a row whose quoted cell holds line breaks, unless it was cut short.
func (p *csvParser) joinLines(text string) string {
	joined := text
	for n := 1; n < maxRowLines && len(joined) < maxLine; n++ {
		if inQuotes := strings.Count(joined, `"`)%2 == 1; !inQuotes || !p.lines.fill(n) {
			break
		}
		joined += "\n" + p.lines.queue[n-1].text
		if cells, whole := p.split(joined, p.separator); whole && len(filled(cells)) <= len(p.names) {
			p.lines.queue = p.lines.queue[n:]
			return joined
		}
	}
	return text
}

// filled returns the cells up to the last that is not empty.
func filled(cells []string) []string {
	for len(cells) > 0 && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	return cells
}
