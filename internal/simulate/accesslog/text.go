package accesslog

import (
	"slices"
	"strings"
)

// A textParser reads the lines of a format that templates describe.
type textParser struct {
	matcher
	format   *format
	readings []reading
	methods  []int // the slots that take the first word of the request line

	layout    listLayout // nil unless lines begin with forwarded lists
	hasList   bool       // the layout has a list apart from the address
	listSlots []int      // those that take that list
	rival     matcher    // looks for a second way to fit a line
}

// A reading says where a template has each want.
type reading struct {
	*template
	sources []int // for each want, its field or -1
	length  int   // how many fields must fit
	list    int   // the field of X-Forwarded-For, or -1
}

// useTemplates reads the lines as f. The log has the fields of the templates in met.
func (r *Reader) useTemplates(f *format, met []*template) error {
	p := &textParser{matcher: matcher{whole: f.name == formatCustom}, format: f}
	r.parse, r.sum.Format, r.fields = p.parse, f.name, fieldNames(met)
	if f.ncsa {
		if err := p.findList(r); err != nil {
			return err
		}
	}
	for _, t := range f.templates {
		p.readings = append(p.readings, reading{
			template: t,
			length:   slices.Index(t.names, f.through) + 1,
			list:     slices.IndexFunc(t.names, isForwardedName),
		})
	}
	for slot := range r.wants {
		w, isMethod, err := r.wantAmongFields(slot)
		if err != nil {
			return err
		}
		if isMethod {
			p.methods = append(p.methods, slot)
		}
		p.addWant(slot, &w, r.fields)
	}
	return nil
}

// fieldNames returns the names of the templates' fields, except those that stand for unknown text.
func fieldNames(templates []*template) (names []string) {
	for _, t := range templates {
		for _, name := range t.names {
			if name != "prefix" && name != "more" && !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	return names
}

// findList sets p.layout if the sample shows a forwarded list beside the address, where the
// templates would take it for a host's name or an ident.
func (p *textParser) findList(r *Reader) (err error) {
	wantsHost := slices.ContainsFunc(r.wants, func(w want) bool { return slices.Contains(synonymsOf("host"), fold(w.given)) })
	if wantsHost {
		return nil
	}
	if p.layout, p.hasList, err = r.findListLayout(); p.hasList {
		r.fields = slices.DeleteFunc(r.fields, func(name string) bool { return name == "host" || name == "ident" || name == forwardedField })
		r.fields = append(r.fields, forwardedField)
	}
	return err
}

// wantAmongFields returns a want with the names that it has in a log whose fields are all
// known beforehand, or an error if it is needed and r.fields lacks it. If isMethod is set,
// the value is the first word of the field.
func (r *Reader) wantAmongFields(slot int) (w want, isMethod bool, err error) {
	w = r.wants[slot]
	switch others := synonymsOf(fold(w.given)); {
	case others != nil:
		w.names = slices.Concat(w.names, others)
	case w.role == roleHost && w.given == "" && (r.sum.Format == "alb" || r.sum.Format == "elb"):
		w.names = []string{"request"} // which has a whole URL
	case w.role == roleIP && w.given == "":
		w.names = slices.Concat(addressNames, usualNames[roleForwarded])
	case w.find(r.fields) >= 0:
	case w.role == roleTime && r.Several: // the name is meant for another file
		w.names = usualNames[roleTime]
	case fold(w.given) == "method":
		w.names, isMethod = []string{"request"}, true
	}
	if w.needed() && w.find(r.fields) < 0 {
		err = r.lacks(&w, r.sum.Format, strings.Join(r.fields, ", "))
	}
	return w, isMethod, err
}

// addWant finds the next want in each template. If the log has it, templates that lack it are dropped.
func (p *textParser) addWant(slot int, w *want, fields []string) {
	found := w.find(fields)
	fromList := p.hasList && found >= 0 && fields[found] == forwardedField
	if fromList {
		p.listSlots = append(p.listSlots, slot)
	} else if found >= 0 {
		p.readings = slices.DeleteFunc(p.readings, func(r reading) bool { return w.find(r.names) < 0 })
	}
	for i := range p.readings {
		r, source := &p.readings[i], -1
		if !fromList {
			source = w.find(r.names)
		}
		r.sources, r.length = append(r.sources, source), max(r.length, source+1)
	}
}

func (p *textParser) parse(l *line, values []value) error {
	text := l.text
	if p.layout != nil {
		s, ways := p.layout(text)
		if ways > 1 {
			return errTwoReadings
		}
		if ways == 0 && len(p.listSlots) > 0 && !beginsWithPeer(text) {
			return misfit(p.format.name)
		}
		text = s.rest
		for _, slot := range p.listSlots {
			values[slot] = value{s.list, forwardedField}
		}
	}
	r := p.fitAny(text)
	if r == nil {
		text = squeeze(text)
		if r = p.fitAny(text); r == nil {
			return misfit(p.format.name)
		}
	}
	if p.hasSecondReading(r, text) {
		return errTwoReadings
	}
	for slot, source := range r.sources {
		if source >= 0 {
			values[slot] = p.value(slot, &r.fields[source], p.values[source])
		}
	}
	return nil
}

func misfit(format string) problem { return problem("cut short, or not in the format " + format) }

// fitAny returns the first reading that a line fits, or nil.
func (p *textParser) fitAny(text string) *reading {
	for i := range p.readings {
		if r := &p.readings[i]; p.match(r.template, text, r.length) {
			return r
		}
	}
	return nil
}

// value returns what a slot takes from a field's text.
func (p *textParser) value(slot int, f *field, text string) value {
	switch {
	case slices.Contains(p.methods, slot):
		method, _, _ := strings.Cut(text, " ")
		return value{method, "method"}
	case isNoBytes(f.name, text):
		text = "0"
	case f.quoted:
		text = unescape(text)
	}
	return value{text, f.name}
}

// isNoBytes reports whether a value is the dash that servers write for a size of 0.
func isNoBytes(field, text string) bool { return text == "-" && strings.Contains(field, "bytes") }
