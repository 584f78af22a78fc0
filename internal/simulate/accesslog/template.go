package accesslog

import (
	"regexp"
	"slices"
	"strings"
)

// A template is a line in the syntax of nginx's log_format: fields, written as
// $name, and the text around them.
type template struct {
	before string
	fields []field
	names  []string // of those
}

type field struct {
	name         string
	after, until string // the text up to the next field, and as much of it as ends this one
	quoted       bool
	stretches    bool              // it may hold the text that comes after it
	fits         func(string) bool // nil if any value does
}

// variable matches a field. Those with nothing between them are one.
var variable = regexp.MustCompile(`(?:\$\w+|\$\{[^}]+\})+`)

func compile(text string) *template {
	around := append(variable.Split(text, -1), "")
	t := &template{before: around[0]}
	for i, name := range variable.FindAllString(text, -1) {
		f := field{name: strings.Trim(name, "${}"), after: around[i+1]}
		f.fits, f.quoted = shapes[f.name], strings.HasSuffix(around[i], `"`) && strings.HasPrefix(f.after, `"`)
		f.stretches = !f.quoted && (spaced.MatchString(f.name) || f.after == ":") // IPv6, before a port
		if f.until = (f.after + " ")[:1]; f.stretches {
			f.until = f.after
		}
		t.fields, t.names = append(t.fields, f), append(t.names, f.name)
	}
	return t
}

// end returns where the field that begins s might end, at from or later, or -1.
func (f *field) end(s string, from int) int {
	for i := from; ; i++ {
		n := strings.Index(s[i:], f.until)
		switch i += n; {
		case f.after == "" && (n < 0 || f.stretches):
			return len(s)
		case n < 0:
			return -1
		case f.quoted: // some servers do not escape quotes, so the next byte must agree too
			if !isEscaped(s, i) && (i+1 == len(s) || s[i+1] == (f.after + " ")[1]) {
				return i
			}
		case f.until != " " || i == 0 || s[i-1] != ',': // else a list goes on
			return i
		}
	}
}

// isEscaped reports whether an odd number of backslashes precedes s[i].
func isEscaped(s string, i int) bool { return (i-len(strings.TrimRight(s[:i], `\`)))%2 == 1 }

// A matcher fits lines to templates.
type matcher struct {
	values []string // of the fields that were fitted
	whole  bool     // templates must fit whole lines
	tries  int      // left for this line, which bounds the work
}

// match fits t to a line, or unless m.whole is set only its first n fields to the beginning.
func (m *matcher) match(t *template, text string, n int) bool {
	if m.whole {
		n = len(t.fields)
	}
	m.values, m.tries = slices.Grow(m.values[:0], n)[:n], n+256
	rest, ok := strings.CutPrefix(text, t.before)
	return ok && m.fit(t.fields[:n], m.values, rest)
}

func (m *matcher) fit(fields []field, values []string, s string) bool {
	if len(fields) == 0 {
		return !m.whole || s == ""
	}
	f := &fields[0]
	for end := f.end(s, 0); end >= 0 && m.tries > 0; end = f.end(s, end+1) {
		values[0], m.tries = s[:end], m.tries-1
		rest, ok := strings.CutPrefix(s[end:], f.after)
		ok = ok || len(fields) == 1 && !m.whole && strings.HasPrefix(f.after, s[end:]) // the line is cut there
		// Clients write anything in X-Forwarded-For, so its shape only helps to tell formats apart.
		ok = ok && (f.fits == nil || f.fits(values[0]) || !m.whole && f.quoted && f.name == "x_forwarded_for")
		if ok && m.fit(fields[1:], values[1:], rest) {
			return true
		}
		if !f.stretches || end == len(s) {
			break
		}
	}
	return false
}

// squeeze turns each run of spaces and tabs into one space.
func squeeze(text string) string { return strings.Join(strings.Fields(text), " ") }

// A textParser reads the lines of a format that templates describe.
type textParser struct {
	matcher
	misfit   problem
	readings []reading
	method   int // the slot that takes the first word of the request line, or -1
}

// A reading says where a template has each want.
type reading struct {
	*template
	sources []int // for each want, its field or -1
	length  int   // how many fields must fit
}

// useTemplates reads the lines as f. The log has the fields of the templates in met.
func (r *Reader) useTemplates(f *format, met []*template) error {
	p := &textParser{matcher: matcher{whole: f.name == formatCustom || f.name == formatW3C}, misfit: problem("cut short, or not in the format " + f.name), method: -1}
	r.parse, r.sum.Format, r.fields = p.parse, f.name, nil
	for _, t := range met {
		for _, name := range t.names {
			if name != "prefix" && name != "more" && !slices.Contains(r.fields, name) {
				r.fields = append(r.fields, name)
			}
		}
	}
	for _, t := range f.templates {
		p.readings = append(p.readings, reading{template: t, length: slices.Index(t.names, f.through) + 1})
	}
	for slot, w := range r.wants {
		switch group := slices.IndexFunc(synonyms, func(group []string) bool { return slices.Contains(group, fold(w.given)) }); {
		case group >= 0:
			w.names = slices.Concat(w.names, synonyms[group])
		case w.role == roleIP && w.given == "":
			w.names = slices.Concat(addressNames, usualNames[roleForwarded])
		case w.find(r.fields) >= 0:
		case w.role == roleTime && r.Several: // the name is meant for another file
			w.names = usualNames[roleTime]
		case fold(w.given) == "method":
			w.names, p.method = []string{"request"}, slot
		}
		had := w.find(r.fields) >= 0
		if !had && w.needed() {
			return w.lackedBy(f.name, r.fields)
		}
		p.readings = slices.DeleteFunc(p.readings, func(in reading) bool { return had && w.find(in.names) < 0 })
		for i, in := range p.readings {
			p.readings[i] = reading{in.template, append(in.sources, w.find(in.names)), max(in.length, w.find(in.names)+1)}
		}
	}
	return nil
}

func (p *textParser) parse(l *line, values []value) error {
	r := p.reading(l.text)
	if r == nil {
		return p.misfit
	}
	for slot, source := range r.sources {
		switch v, f := p.values[max(source, 0)], &r.fields[max(source, 0)]; {
		case source < 0:
		case slot == p.method:
			values[slot] = value{v[:strings.IndexByte(v+" ", ' ')], "method"}
		case v == "-" && strings.Contains(f.name, "bytes"):
			values[slot] = value{"0", f.name}
		case f.quoted:
			values[slot] = value{unescape(v), f.name}
		default:
			values[slot] = value{v, f.name}
		}
	}
	return nil
}

func (p *textParser) reading(text string) *reading {
	if i := slices.IndexFunc(p.readings, func(r reading) bool { return p.match(r.template, text, r.length) }); i >= 0 {
		return &p.readings[i]
	} else if squeezed := squeeze(text); squeezed != text {
		return p.reading(squeezed)
	}
	return nil
}
