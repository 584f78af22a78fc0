package accesslog

import "bytes"

// maxRowLines bounds a row whose quoted cells hold line breaks.
const maxRowLines = 32

// A row is a line split into cells.
type row struct {
	cells   [][]byte
	open    bool // the last cell lacks its closing quote
	quoted  bool // the last cell has it
	scratch []byte
}

func (r *row) split(b []byte, separator byte) {
	r.cells, r.scratch, r.open = r.cells[:0], r.scratch[:0], false
	for more := true; more; {
		for len(b) > 0 && b[0] == ' ' {
			b = b[1:]
		}
		var cell []byte
		if r.quoted = len(b) > 0 && b[0] == '"'; r.quoted {
			cell, b = r.unquote(b[1:])
		}
		end := bytes.IndexByte(b, separator)
		if more = end >= 0; !more {
			end = len(b)
		}
		if !r.quoted {
			cell = b[:end]
		} else if end > 0 { // text after the closing quote
			cell = append(cell[:len(cell):len(cell)], b[:end]...)
		}
		r.cells = append(r.cells, trim(cell))
		b = b[min(end+1, len(b)):]
	}
}

// unquote reads up to a cell's closing quote.
func (r *row) unquote(b []byte) (cell, rest []byte) {
	for start := len(r.scratch); ; {
		i := bytes.IndexByte(b, '"')
		switch {
		case i < 0:
			r.open = true
			return b, nil
		case i+1 < len(b) && b[i+1] == '"':
			r.scratch, b = append(r.scratch, b[:i+1]...), b[i+2:]
		case len(r.scratch) == start:
			return b[:i], b[i+1:]
		default:
			r.scratch = append(r.scratch, b[:i]...)
			return r.scratch[start:], b[i+1:]
		}
	}
}

// filled returns the cells up to the last that is not empty.
func (r *row) filled() [][]byte {
	n := len(r.cells)
	for n > 0 && len(r.cells[n-1]) == 0 {
		n--
	}
	return r.cells[:n]
}

// A csvParser reads rows of cells.
type csvParser struct {
	*table
	plan       *plan
	clock      *clock
	lines      *lines
	row, probe row
	stamp      []byte
	addresses  bool // the first key was an IP address
	begun      bool
}

func (p *csvParser) parse(line []byte, rec *record) error {
	if p.row.split(line, p.separator); p.row.open {
		p.joinLines()
	}
	err := p.parseRow(rec)
	if err != nil {
		if t := headerTable(p.plan, line); t != nil { // of another file, joined to this one
			p.table = t
			return errNoRequest
		}
		if bytes.Equal(line, p.header) || isSeparatorHint(line) {
			return errNoRequest
		}
	}
	return err
}

func (p *csvParser) parseRow(rec *record) (err error) {
	cells := p.row.cells
	last := len(cells) - 1
	if p.header != nil && last >= p.width && len(p.row.filled()) > p.width {
		return errColumns
	}
	for i, column := range p.columns {
		switch {
		case column < 0:
			rec.values[i] = value{}
		case column > last || column == last && p.isCut(i, cells[last]):
			rec.values[i] = value{state: cut}
		default:
			rec.values[i] = value{cells[column], present}
		}
	}
	stamp := rec.values[slotTime].text
	if rec.values[slotTime].state == cut {
		return errTimeCut
	}
	if p.date >= 0 && p.date <= last && isTimeOfDay(stamp) {
		p.stamp = append(append(append(p.stamp[:0], cells[p.date]...), ' '), stamp...)
		stamp = p.stamp
	}
	detail := p.clock.detail
	if rec.unixNano, err = p.clock.parse(stamp); err != nil {
		return err
	}
	if p.lines.open && p.columns[slotTime] == last && !p.row.quoted && p.clock.detail < detail {
		return errTimeCut
	}
	if !p.begun {
		p.begun, p.addresses = true, isAddress(rec.values[slotKey].text)
	}
	return nil
}

func isTimeOfDay(b []byte) bool { return len(b) > 3 && (b[1] == ':' || b[2] == ':') }

// isCut reports whether the last cell of a row may have lost its end.
func (p *csvParser) isCut(slot int, cell []byte) bool {
	if p.row.quoted {
		return p.row.open
	}
	missing := p.width - len(p.row.cells)
	if missing == 1 && p.columns[slotCost] == p.width-1 && !p.lines.open {
		missing = 0 // the cost is optional
	}
	if p.plan.wants[slot].role == roleIP {
		if addr, n := scanIPv4(cell); n > 0 && n == len(cell) {
			return missing > 0 && addr[3] >= 1 && addr[3] <= 25 // another digit would fit
		}
		if p.addresses && !isAddress(cell) && (p.lines.open || len(bytes.Trim(cell, "0123456789.")) == 0) {
			return true
		}
	}
	return missing > 0
}

// joinLines completes a row whose quoted cell holds line breaks. If a row of
// its own comes before the closing quote, this one was cut short instead.
func (p *csvParser) joinLines() {
	size, count, quotes := 0, 0, 1
	for line := range bytes.Lines(p.lines.ahead()) {
		p.probe.split(clean(line), p.separator)
		at := p.columns[slotTime]
		ownRow := at < len(p.probe.cells) && isTime(p.probe.cells[at]) && bytes.Count(line, []byte(`"`))%2 == 0
		if count++; ownRow || count == maxRowLines {
			return
		}
		size += len(line)
		if quotes += bytes.Count(line, []byte(`"`)); quotes%2 == 0 {
			if p.probe.split(clean(p.lines.buf[p.lines.start:p.lines.pos+size]), p.separator); !p.probe.open && len(p.probe.filled()) <= p.width {
				p.row.split(clean(p.lines.extend(size, count)), p.separator)
			}
			return
		}
	}
}
