package accesslog

import (
	"slices"
	"strings"
)

// spareTries is how many ends of fields may be tried in vain for one line and one template.
const spareTries = 256

// A matcher fits lines to templates. Each field takes as little of the line as it can.
type matcher struct {
	whole  bool     // templates must fit whole lines
	values []string // of the fields that were fitted
	tries  int      // left for this line, which bounds the work

	// If list is set, that field must be longer than listLength and end in an address.
	list       *field
	listLength int
}

// match fits t to a line, or unless m.whole is set only its first n fields to the beginning.
func (m *matcher) match(t *template, text string, n int) bool {
	if m.whole {
		n = len(t.fields)
	}
	m.values, m.tries = slices.Grow(m.values[:0], n)[:n], n+spareTries
	rest, ok := strings.CutPrefix(text, t.before)
	return ok && m.fit(t.fields[:n], m.values, rest)
}

// fit reports whether s begins with the fields, and if so sets their values.
func (m *matcher) fit(fields []field, values []string, s string) bool {
	if len(fields) == 0 {
		return !m.whole || s == ""
	}
	f := &fields[0]
	for end := f.end(s, 0); end >= 0 && m.tries > 0; end = f.end(s, end+1) {
		m.tries--
		values[0] = s[:end]
		rest, followed := strings.CutPrefix(s[end:], f.after)
		cutAfterLast := !followed && len(fields) == 1 && !m.whole && strings.HasPrefix(f.after, s[end:])
		if (followed || cutAfterLast) && m.accepts(f, values[0]) && m.fit(fields[1:], values[1:], rest) {
			return true
		}
		if !f.stretches || end == len(s) {
			break
		}
	}
	return false
}

// accepts reports whether a field may have this value.
func (m *matcher) accepts(f *field, value string) bool {
	switch {
	case f == m.list:
		return len(value) > m.listLength && isAddress(value)
	case f.list && f.quoted && !m.whole:
		return true // Clients write anything there, so its shape only helps to tell formats apart.
	}
	return f.fits == nil || f.fits(value)
}

// end returns where the field that begins s might end, at from or later, or -1.
func (f *field) end(s string, from int) int {
	last := f.after == ""
	if last && (f.stretches || f.list && isAddress(s)) {
		return len(s)
	}
	for i := from; ; i++ {
		n := strings.Index(s[i:], f.until)
		if n < 0 && last {
			return len(s)
		}
		if n < 0 {
			return -1
		}
		if i += n; f.canEndAt(s, i) {
			return i
		}
	}
}

// canEndAt reports whether the field ends at s[i], where the text that follows it seems to begin.
func (f *field) canEndAt(s string, i int) bool {
	if !f.quoted {
		listGoesOn := f.until == " " && i > 0 && s[i-1] == ','
		return !listGoesOn
	}
	// Some servers do not escape quotes, so the byte after the quote must agree too.
	next := byte(' ')
	if len(f.after) > 1 {
		next = f.after[1]
	}
	return !isEscaped(s, i) && (i+1 == len(s) || s[i+1] == next)
}
