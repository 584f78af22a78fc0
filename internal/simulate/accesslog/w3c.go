package accesslog

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

const fieldsDirective = "#Fields:"

// A w3cParser reads the W3C extended format of IIS and CloudFront, in which a directive
// names the fields of the lines after it.
type w3cParser struct {
	*Reader
	names   []string // of the columns
	columns []int    // for each want, its column or -1
	date    int      // the column of the date, or -1
	lists   []bool   // for each column, whether it holds X-Forwarded-For
	cells   []string // of the current line

	tabbed bool // a line has had a tab between each two values
	quoted bool // a line has had quotes around a value with spaces
}

// declaresW3C reports whether a line is the directive, and not a comment above CSV.
func declaresW3C(l line) bool {
	return strings.HasPrefix(l.text, fieldsDirective) && !strings.Contains(l.text, ",")
}

// useW3C reads the lines by the fields of a directive, until the next one.
func (r *Reader) useW3C(directive string) error {
	p := &w3cParser{Reader: r}
	r.parse, r.sum.Format = p.parse, formatW3C
	r.clock.zone = time.UTC // by the format's definition
	if err := p.useFields(directive); err != nil {
		return err
	}
	for _, l := range r.lines.queue { // so that the first lines are split as the later ones are
		if l.text[0] != '#' {
			p.split(l.text)
		} else if declaresW3C(l) && l.text != directive {
			break
		}
	}
	return nil
}

func (p *w3cParser) useFields(directive string) error {
	p.names = strings.Fields(strings.TrimPrefix(directive, fieldsDirective))
	p.fields, p.date, p.columns, p.lists = p.names, dateWant.find(p.names), nil, nil
	for _, name := range p.names {
		p.lists = append(p.lists, isForwardedName(name))
	}
	for slot := range p.wants {
		w, _, err := p.wantAmongFields(slot)
		if err != nil {
			return err
		}
		p.columns = append(p.columns, w.find(p.names))
	}
	return nil
}

func (p *w3cParser) parse(l *line, values []value) error {
	switch {
	case strings.HasPrefix(l.text, fieldsDirective):
		return cmp.Or(p.useFields(l.text), error(errNoRequest))
	case l.text[0] == '#':
		return errNoRequest
	case !p.split(l.text):
		return misfit(formatW3C)
	}
	for slot, column := range p.columns {
		if column < 0 {
			continue
		}
		values[slot] = value{p.cells[column], p.names[column]}
		if isNoBytes(p.names[column], p.cells[column]) {
			values[slot].text = "0"
		}
	}
	if p.date >= 0 && isTimeOfDay(values[slotTime].text) {
		values[slotTime] = value{p.joinTime(p.cells[p.date], values[slotTime].text), "date time"}
	}
	return nil
}

// joinTime returns a date and a time of day as one text. It reuses the clock's if it can,
// as most lines share their second with the one before.
func (p *w3cParser) joinTime(date, timeOfDay string) string {
	if d, t, _ := strings.Cut(p.clock.text, " "); d == date && t == timeOfDay {
		return p.clock.text
	}
	return date + " " + timeOfDay
}

// split sets p.cells, and reports whether there is one for each column. IIS parts values with
// spaces, and leaves none in them. CloudFront parts them with tabs. Others quote a value that
// has spaces, or leave the space after a comma as it is.
func (p *w3cParser) split(text string) bool {
	if strings.Contains(text, "\t") {
		if p.splitAtTabs(text) {
			p.tabbed = true
			return true
		}
		if p.tabbed && strings.Contains(text, " ") {
			return false
		}
		text = squeeze(text)
	}
	hasQuotes := strings.Contains(text, `"`)
	surelyQuoted := p.quoted && hasQuotes
	if !surelyQuoted && p.splitAtSpaces(text, w3cSyntax{}) {
		return true
	}
	if hasQuotes && p.splitAtSpaces(text, w3cSyntax{quotes: true}) {
		p.quoted = true
		return true
	}
	return p.splitAtSpaces(text, w3cSyntax{quotes: p.quoted, spacedCommas: true})
}

func (p *w3cParser) splitAtTabs(text string) bool {
	p.cells = slices.AppendSeq(p.cells[:0], strings.SplitSeq(text, "\t"))
	for i, cell := range p.cells {
		p.cells[i] = strings.TrimSpace(cell)
	}
	return p.cells[0] != "" && len(filled(p.cells)) <= len(p.names) && len(p.cells) >= len(p.names)
}

// A w3cSyntax says when a space is part of a value.
type w3cSyntax struct {
	quotes       bool // inside quotes
	spacedCommas bool // after a comma, as it always is in X-Forwarded-For
}

func (p *w3cParser) splitAtSpaces(text string, syntax w3cSyntax) bool {
	p.cells = p.cells[:0]
	for text != "" && len(p.cells) < len(p.names) {
		var cell string
		if end := closingQuote(text); syntax.quotes && end > 0 {
			cell, text = strings.ReplaceAll(text[1:end], `""`, `"`), text[end+1:]
		} else {
			cell, text = cutWord(text, syntax.spacedCommas || p.lists[len(p.cells)])
		}
		p.cells = append(p.cells, cell)
		text = skipSpace(text)
	}
	return text == "" && len(p.cells) == len(p.names)
}

// closingQuote returns where the quoted value that begins s ends, or -1 if there is none.
// A quote within it is doubled.
func closingQuote(s string) int {
	if s[0] != '"' {
		return -1
	}
	for i := 1; i < len(s); i++ {
		switch {
		case s[i] != '"':
		case i+1 == len(s) || s[i+1] == ' ':
			return i
		case s[i+1] == '"':
			i++
		}
	}
	return -1
}

// cutWord cuts s at its first space or, in a list, at the first that follows no comma.
func cutWord(s string, list bool) (word, rest string) {
	afterComma := false
	for i := range len(s) {
		if s[i] != ' ' {
			afterComma = s[i] == ','
		} else if !list || !afterComma {
			return s[:i], s[i:]
		}
	}
	return s, ""
}
