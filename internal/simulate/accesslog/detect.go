package accesslog

import "slices"

// A format is chosen from so many lines. If they show none the next are tried, up to a limit.
const sampleLines, maxSampled = 100, 10_000

// takeSample queues new lines from which to choose a format, and reports whether it did.
func (r *Reader) takeSample() bool {
	if len(r.lines.queue) > 0 || r.lines.count >= maxSampled {
		return false
	}
	r.lines.fill(sampleLines)
	return len(r.lines.queue) > 0
}

// detect sets r.parse if the queue shows the format. A format that the user named is taken
// even if no line fits it, so that the report can say why each does not.
func (r *Reader) detect() error {
	sample := r.lines.queue
	if err := r.detectUnderWrappers(sample, false); err != nil || r.parse != nil || len(r.candidates) > 1 {
		return err
	}
	return r.detectUnderWrappers(sample, true)
}

// detectUnderWrappers takes off as many wrappers as leave something that can be read,
// since a log's own first field may look like one.
func (r *Reader) detectUnderWrappers(sample []line, forced bool) error {
	for depth := maxWrappers; depth >= 0; depth-- {
		fewest, most := r.requeue(sample, depth)
		if most < depth {
			continue
		}
		if err := r.choose(forced, fewest == depth); err != nil || r.parse != nil {
			return err
		}
	}
	return nil
}

// requeue makes the sample the queue, with up to depth wrappers taken off each line.
// It returns the fewest and the most that came off one.
func (r *Reader) requeue(sample []line, depth int) (fewest, most int) {
	r.lines.queue, r.lines.wrappers, r.lines.depth, r.fields = nil, nil, depth, nil
	fewest = depth
	for _, l := range sample {
		n := r.lines.push(l)
		fewest, most = min(fewest, n), max(most, n)
	}
	return fewest, most
}

// allows reports whether the flags leave the format of this name as a candidate.
func (r *Reader) allows(name string) bool {
	return len(r.candidates) > 1 || r.candidates[0].name == name
}

// choose takes the format that most lines of the queue fit whole. CSV, which nearly
// anything fits, comes last, and needs all lines wrapped alike.
func (r *Reader) choose(forced, wrappedAlike bool) error {
	if i := slices.IndexFunc(r.lines.queue, declaresW3C); i >= 0 && r.allows(formatW3C) {
		return r.useW3C(r.lines.queue[i].text)
	}
	json := newJSONParser(r)
	v := r.vote(json)
	best := v.bestFormat(r.candidates)
	fits := len(v.fitted[best])
	switch {
	case v.console.requests > max(fits, v.json.requests):
		r.useConsole()
	case v.json.requests > fits || v.json.lines > 0 && best == nil:
		r.parse, r.sum.Format = json.parse, formatJSON
	case best != nil:
		return r.useTemplates(best, v.fitted[best])
	case v.console.lines > 0:
		r.useConsole()
	case forced && r.candidates[0].templates != nil:
		return r.useTemplates(r.candidates[0], r.candidates[0].templates)
	case r.allows(formatCSV) && wrappedAlike:
		return r.useTable()
	}
	return nil
}

// votes count the lines of a sample that each format can read.
type votes struct {
	json, console tally
	fitted        map[*format][]*template // for each line that a format fits, the template
}

// A tally counts the lines of a format in which a server also writes its own messages.
type tally struct{ lines, requests int }

func (t *tally) add(isRequest bool) {
	t.lines++
	if isRequest {
		t.requests++
	}
}

// vote counts each line of the queue for the first format that it fits.
func (r *Reader) vote(json *jsonParser) votes {
	v := votes{fitted: map[*format][]*template{}}
	for _, l := range r.lines.queue {
		if r.allows(formatJSON) && beginsObject(l.text) {
			v.json.add(json.parse(&l, r.values) != errNoRequest) //nolint:errorlint // never wrapped
		} else if f, t := r.firstFit(l.text); f != nil {
			v.fitted[f] = append(v.fitted[f], t)
		} else if entry, ok := cutConsole(l.text); ok && entry.isCaddys() && r.allows(formatConsole) {
			v.console.add(entry.isRequest())
		}
	}
	return v
}

// bestFormat returns the format with templates that fitted the most lines, or nil.
func (v *votes) bestFormat(candidates []*format) (best *format) {
	for _, f := range candidates {
		if len(v.fitted[f]) > len(v.fitted[best]) && (best == nil || !f.lastResort) {
			best = f
		}
	}
	return best
}

// firstFit returns the first candidate with a template that the whole line fits, or nil.
func (r *Reader) firstFit(text string) (*format, *template) {
	m := matcher{whole: true}
	spacings := slices.Compact([]string{text, squeeze(text)})
	for _, f := range r.candidates {
		for _, text := range spacings {
			for _, t := range f.templates {
				if m.match(t, text, 0) && (f.name != formatCustom || r.hasTime(t, m.values)) {
					return f, t
				}
			}
		}
	}
	return nil, nil
}

// hasTime reports whether the values of a line hold a time where the template has one. A
// user's template may also fit a line whose time was taken off as a wrapper, one field along.
func (r *Reader) hasTime(t *template, values []string) bool {
	i := r.wants[slotTime].find(t.names)
	return i < 0 || isTime(values[i])
}
