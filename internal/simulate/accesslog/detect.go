package accesslog

import (
	"bytes"
	"slices"
)

// The values of Summary.Format.
const (
	formatCombined = "combined"
	formatJSON     = "JSON"
	formatCSV      = "CSV"
)

const (
	lookAhead = 20 // lines that may overrule what looks like a first CSV row
	maxTitle  = 20 // lines above a header that are not counted as unreadable
)

// detect sets r.parser if line shows the format. It returns nil if the parser
// should then read that line.
func (r *Reader) detect(line []byte) error {
	switch formatOf(line) {
	case formatJSON:
		r.parser, r.sum.Format = newJSONParser(r.plan, &r.clock), formatJSON
		return nil
	case formatCombined:
		parser, err := newCombinedParser(r.plan, &r.clock)
		r.parser, r.sum.Format = parser, formatCombined
		return err
	}
	if isSeparatorHint(line) {
		return errNoRequest
	}
	if t := headerTable(r.plan, line); t != nil && !r.overruled(false, false) {
		r.useTable(t)
		return errNoRequest
	}
	cells, separator := firstRow(line, true)
	if cells == nil || line[0] == '#' {
		if slices.ContainsFunc([]byte(separators), func(s byte) bool { return isHeader(line, s) }) {
			r.header = append(r.header[:0], line...)
		}
		if line = trim(line); bytes.HasPrefix(line, []byte("{")) || bytes.HasPrefix(line, []byte("[{")) {
			return errJSON
		}
		return errFormat
	}
	if r.overruled(true, !slices.ContainsFunc(cells, isTime)) {
		r.sawRow = true
		return errFormat
	}
	var names row
	if names.split(r.header, separator); len(names.filled()) < len(cells) {
		r.header = nil
	}
	t, err := guessTable(r.plan, separator, r.header, cells)
	if err == nil {
		r.useTable(t)
	}
	return err
}

func (r *Reader) useTable(t *table) {
	r.parser, r.sum.Format = &csvParser{table: t, plan: r.plan, clock: &r.clock, lines: &r.lines}, formatCSV
	if t.header != nil && !r.sawRow && r.sum.Unreadable <= maxTitle && r.sum.TooLong == 0 {
		r.sum.Unreadable, r.sum.Examples = 0, nil
	}
}

// overruled reports whether the next lines show that this one, which looks
// like CSV, is a title or a fragment: they are in another format, or hold a
// header, or times that are beyond doubt.
func (r *Reader) overruled(byHeader, byTimes bool) bool {
	n, rows := 0, 0
	for line := range bytes.Lines(r.lines.ahead()) {
		if line = clean(line); len(line) == 0 {
			continue
		}
		if formatOf(line) != "" || byHeader && headerTable(r.plan, line) != nil {
			return true
		}
		if cells, _ := firstRow(line, false); cells != nil {
			if rows++; byTimes || !byHeader {
				return byTimes
			}
		}
		if n++; n == lookAhead || rows == 3 {
			break
		}
	}
	return false
}

// formatOf recognises a JSON or combined line.
func formatOf(line []byte) string {
	if line = skipSpace(line); len(line) > 0 && line[0] == '{' && bytes.HasPrefix(skipSpace(line[1:]), []byte(`"`)) {
		return formatJSON
	}
	front, stamp, _, err := splitAtTime(line)
	if err != nil || bytes.ContainsAny(front, `{;`) {
		return ""
	}
	_, client, _ := splitFront(front)
	if _, _, _, isDate := splitDate(stamp); client == nil || !isDate {
		return ""
	}
	return formatCombined
}

// isSeparatorHint recognises the line that Excel reads, such as "sep=;".
func isSeparatorHint(line []byte) bool {
	line = bytes.Trim(line, `"`)
	return len(line) >= 4 && len(line) <= 5 && bytes.EqualFold(line[:4], []byte("sep="))
}
