package accesslog

import (
	"cmp"
	"io"
	"slices"
	"strings"
	"time"
)

// A format is chosen from so many lines. If they show none the next are tried, up to a limit.
const sampleLines, maxSampled = 100, 10_000

// nextLine sets r.line. If it returns nil, r.parse is the one to read it.
func (r *Reader) nextLine() (err error) {
	if r.parse == nil && len(r.lines.queue) == 0 && r.lines.count < maxSampled && (r.lines.fill(sampleLines) || len(r.lines.queue) > 0) {
		r.line = r.lines.queue[0]
		err = r.detect()
	}
	if err != nil || !r.lines.fill(1) {
		return cmp.Or(err, explain(r.lines.Err()), io.EOF)
	}
	r.line = r.lines.queue[0]
	r.lines.queue = slices.Delete(r.lines.queue, 0, 1)
	switch text := r.line.text; {
	case r.line.tooLong:
		return errTooLong
	case r.sum.Format == formatW3C && strings.HasPrefix(text, "#Fields:"):
		return cmp.Or(r.useFields(text), error(errNoRequest))
	case r.parse != nil:
		return nil
	case text[0] == '{' || strings.HasPrefix(text, "[{"):
		return errJSON
	}
	return errFormat
}

// detect sets r.parse if the queue shows the format. Wrappers come off as deep as
// leaves something that can be read, since a log's own first field may look like one.
func (r *Reader) detect() error {
	raw := r.lines.queue
	for _, forced := range slices.Compact([]bool{false, len(r.candidates) == 1}) {
		for depth := maxWrappers; depth >= 0; depth-- {
			r.lines.queue, r.lines.wrappers, r.fields, r.lines.depth = nil, nil, nil, depth
			least, most := depth, 0
			for _, l := range raw {
				text, n := r.lines.unwrap(l.text, depth)
				if l.text, least, most = text, min(least, n), max(most, n); text != "" {
					r.lines.queue = append(r.lines.queue, l)
				}
			}
			if most < depth {
				continue
			} else if err := r.choose(forced, least == depth); err != nil || r.parse != nil {
				return err
			}
		}
	}
	return nil
}

// choose takes the format that most lines of the queue fit whole. Each counts for the first that
// it fits. If forced, a format that the user named is taken though none does. CSV, which nearly
// anything fits, needs all lines wrapped alike.
func (r *Reader) choose(forced, alike bool) error {
	may := func(name string) bool { return len(r.candidates) > 1 || r.candidates[0].name == name }
	fitted, json, objects, requests := map[*format][]*template{}, newJSONParser(r), 0, 0
	for _, l := range r.lines.queue {
		if may(formatW3C) && strings.HasPrefix(l.text, "#Fields:") && !strings.Contains(l.text, ",") {
			return r.useFields(l.text)
		}
		if may(formatJSON) && strings.HasPrefix(strings.ReplaceAll(squeeze(l.text), " ", ""), `{"`) {
			if objects++; json.parse(&l, r.values) != errNoRequest { //nolint:errorlint // never wrapped
				requests++
			}
		} else if f, t := firstFit(r.candidates, l.text); f != nil {
			fitted[f] = append(fitted[f], t)
		}
	}
	var best *format
	for _, f := range r.candidates {
		if len(fitted[f]) > len(fitted[best]) && (best == nil || f != r.candidates[len(r.candidates)-1]) {
			best = f
		}
	}
	switch {
	case requests > len(fitted[best]) || objects > 0 && best == nil:
		r.parse, r.sum.Format = json.parse, formatJSON
	case best != nil:
		return r.useTemplates(best, fitted[best])
	case forced && r.candidates[0].templates != nil:
		return r.useTemplates(r.candidates[0], r.candidates[0].templates)
	case may(formatCSV) && alike:
		return r.useTable()
	}
	return nil
}

func firstFit(candidates []*format, text string) (*format, *template) {
	m, texts := matcher{whole: true}, slices.Compact([]string{text, squeeze(text)})
	for _, f := range candidates {
		for _, text := range texts {
			if i := slices.IndexFunc(f.templates, func(t *template) bool { return m.match(t, text, 0) }); i >= 0 {
				return f, f.templates[i]
			}
		}
	}
	return nil, nil
}

// useFields reads the lines after a W3C log's #Fields by a template of those fields.
func (r *Reader) useFields(text string) error {
	names := strings.Join(strings.Fields(strings.TrimPrefix(text, "#Fields:")), "} ${")
	met := []*template{compile(strings.Replace("${"+names+"}", "${date} ${time}", "${date time}", 1))}
	r.clock.zone = time.UTC // by the format's definition
	return r.useTemplates(&format{formatW3C, "", met}, met)
}
