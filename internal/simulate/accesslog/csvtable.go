package accesslog

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const (
	separators = "\t;,|"
	maxTitle   = 20 // lines from what looks like a row to the header
)

// A table says where a CSV file keeps each want. A column that it lacks is -1.
type table struct {
	separator rune
	header    string   // empty if there is none
	names     []string // of the columns; empty strings without a header
	columns   []int    // for each want

	date       int // where the time's column holds a time of day
	likelyCost int // one that looks like a cost, which the report may suggest
}

func (p *plan) newTable(separator rune, header string, names []string) table {
	t := table{separator: separator, header: header, names: names, date: dateWant.find(names), likelyCost: -1}
	for _, w := range p.wants {
		column := w.find(names)
		if number, err := strconv.ParseUint(w.given, 10, 16); err == nil && column < 0 {
			column = int(number) - 1
		}
		t.columns = append(t.columns, column)
	}
	if !p.namesCost() {
		t.likelyCost = likelyCost.find(names)
	}
	if p.CostField == "" { // "time,key,cost" is the simulator's own form
		t.columns[slotCost] = slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, "cost") })
	}
	return t
}

// columnName returns a column's name, or else its number.
func (t *table) columnName(column int) string {
	if column < len(t.names) && t.names[column] != "" {
		return t.names[column]
	}
	return strconv.Itoa(column + 1)
}

// isCost reports whether a column is the cost, or looks like it.
func (t *table) isCost(column int) bool {
	return column == t.columns[slotCost] || column == t.likelyCost
}

// checkTable returns an error if a want has no column, or two.
func (p *plan) checkTable(t *table) error {
	for slot, column := range t.columns {
		w := &p.wants[slot]
		inLaterRows := slot == slotCost && t.header == "" && column == len(t.names)
		if column < 0 || column >= len(t.names) {
			if w.needed() && !inLaterRows {
				return p.lacks(w, formatCSV, cmp.Or(t.header, fmt.Sprintf("numbered 1 to %d, as there is no header", len(t.names))))
			}
			continue
		}
		byName := w.find(t.names) == column || slot == slotCost && w.given == ""
		sameName := func(other string) bool { return fold(other) == fold(t.names[column]) }
		if byName && slices.ContainsFunc(t.names[column+1:], sameName) {
			return fmt.Errorf("two columns are named %q; give the number of one, as in --time-field 1 or --key field:2", t.names[column])
		}
	}
	return nil
}

// useTable reads CSV if the queue has a header or a row, and takes the lines above that out of it.
func (r *Reader) useTable() error {
	p, sample := newCSVParser(r), r.lines.queue
	start := p.findTable(sample)
	onlyLikeCompose := p.separator == '|' && r.lines.depth > 0
	if start < 0 || onlyLikeCompose {
		return nil
	}
	for _, l := range sample[:start] {
		cells, _ := p.splitRow(l.text)
		isTitle := cells == nil && (p.header != "" || strings.HasPrefix(l.text, "sep="))
		if !isTitle {
			r.skip(l, errFormat)
		}
	}
	r.parse, r.sum.Format = p.parse, formatCSV
	r.line, r.lines.queue = sample[start], sample[start:]
	return r.checkTable(&p.table)
}

// findTable sets p.table, and returns the index of its header or first row in the sample, or -1.
// What looks like a first row may turn out to be a title, or the end of a line that was cut.
func (p *csvParser) findTable(sample []line) int {
	firstRow := p.findRow(sample, isTime)
	if firstRow < 0 {
		firstRow = p.findRow(sample, isFilled)
	}
	for i, l := range sample[:min(len(sample), max(firstRow, 0)+maxTitle)] {
		if p.useHeader(l.text) {
			return i
		}
	}
	if firstRow >= 0 {
		p.guessTable(sample[firstRow], sample[:firstRow])
	}
	return firstRow
}

// findRow returns the index of the first row with a cell that passes the test, or -1.
func (p *csvParser) findRow(sample []line, test func(cell string) bool) int {
	return slices.IndexFunc(sample, func(l line) bool {
		cells, _ := p.splitRow(l.text)
		return slices.ContainsFunc(cells, test)
	})
}

// splitRow splits a line if it has a time, trying each separator. In the first of
// two or three cells a number of any size will do.
func (p *csvParser) splitRow(text string) (cells []string, separator rune) {
	if text[0] == '#' {
		return nil, 0
	}
	for _, separator := range separators {
		cells, _ = p.split(text, separator)
		if cells = filled(cells); len(cells) < 2 {
			continue
		}
		if len(cells) <= 3 && isNumber(cells[0]) || slices.ContainsFunc(cells, isTime) {
			return cells, separator
		}
	}
	return nil, 0
}

// useHeader takes a line as the header if it names all that is wanted.
func (p *csvParser) useHeader(text string) bool {
	for _, separator := range separators {
		if t := p.newTable(separator, text, p.splitHeader(text, separator)); p.checkTable(&t) == nil {
			p.table = t
			return true
		}
	}
	return false
}

// splitHeader returns the cells of a line if they are two or more, and no number, time or address.
func (p *csvParser) splitHeader(text string, separator rune) []string {
	cells, _ := p.split(text, separator)
	isValue := func(cell string) bool { return isNumber(cell) || isTime(cell) || isAddress(cell) }
	if cells = filled(cells); len(cells) < 2 || text[0] == '{' || slices.ContainsFunc(cells, isValue) {
		return nil
	}
	return cells
}

func isFilled(cell string) bool { return cell != "" }
func isNumber(cell string) bool { return isNumeric(cell, ".,") }
