package accesslog

import (
	"slices"
	"strings"
)

const (
	maxListBytes      = 1024 // of the lines of a header that are joined
	caddyAccessLogger = "http.log.access"

	errJSON problem = "not one JSON object on one line; rewrite the file with jq -c . or, for an array, jq -c '.[]'"
)

// What a jsonParser looks for besides the wants.
const (
	extraLevel       = iota
	extraLogger      // with the level, it tells a server's message from a request
	extraAddress     // a line with a client is a request, whatever the key is
	extraDate        // for a time of day
	extraRequestTime // when the request came in Amazon's logs, but how long it took in nginx's
)

var extraWants = []want{
	extraLevel:       {names: []string{"level"}},
	extraLogger:      {names: []string{"logger"}},
	extraAddress:     {names: usualNames[roleIP]},
	extraDate:        dateWant,
	extraRequestTime: {names: []string{"requesttime"}},
}

// A candidate is the best value for a want that a line has had so far.
type candidate struct {
	value
	rank int // of its name; 0 if there has been none
}

// A jsonParser reads one object a line, in one pass. It is several times as fast
// as encoding/json, and keeps what precedes a cut or one of nginx's \x escapes.
type jsonParser struct {
	*Reader
	sought []want      // the wants, then the extras
	found  []candidate // for each of those
	extras []candidate // the end of found
	needed []int       // for each want, the rank that a line cut short must reach
	root   jsonField

	caddy        bool // a line has shown that Caddy wrote the log
	keepsHyphens bool // a line has shown that headers are logged under their own names
}

func newJSONParser(r *Reader) *jsonParser {
	p := &jsonParser{Reader: r, sought: slices.Concat(r.wants, extraWants), needed: make([]int, len(r.wants))}
	p.found = make([]candidate, len(p.sought))
	p.extras = p.found[len(r.wants):]
	return p
}

// beginsObject reports whether a line begins as a JSON object with a field does.
func beginsObject(text string) bool {
	rest, ok := strings.CutPrefix(strings.TrimSpace(text), "{")
	return ok && strings.HasPrefix(strings.TrimSpace(rest), `"`)
}

func (p *jsonParser) parse(l *line, values []value) error {
	clear(p.found)
	text := skipSpace(l.text)
	if len(text) < 2 || text[0] != '{' {
		return errJSON
	}
	rest, whole := p.scanValue(text, &p.root, 0, false)
	if whole && rest != "" && rest != "," {
		return errJSON
	}
	if p.isMessage(whole) {
		return errNoRequest
	}
	p.completeTime()
	for slot, c := range p.found[:len(values)] {
		mayBeLost := c.rank < p.needed[slot] || c.rank == 0 && p.wants[slot].needed()
		if !whole && mayBeLost {
			return errCut
		}
		if c.rank > 0 {
			values[slot], p.needed[slot] = value{unescape(c.text), c.field}, c.rank
		}
	}
	return nil
}

// completeTime finds the time of a line that has it in two fields, or under a doubtful name.
func (p *jsonParser) completeTime() {
	found, date, requestTime := &p.found[slotTime], p.extras[extraDate], p.extras[extraRequestTime]
	switch {
	case date.rank > 0 && isTimeOfDay(found.text):
		found.text = date.text + " " + found.text
	case found.rank == 0 && p.TimeField == "" && isTime(unescape(requestTime.text)):
		*found = requestTime
	}
}

// isMessage reports whether the line is something that a server says besides
// its access log. Caddy's errors repeat a request that it also logs.
func (p *jsonParser) isMessage(whole bool) bool {
	logger := p.extras[extraLogger].text
	if logger == "admin.api" || strings.HasPrefix(logger, "http.log.") || strings.HasPrefix(logger, "http.handlers.") {
		p.caddy = true
	}
	if p.extras[extraLevel].rank == 0 || strings.HasPrefix(logger, caddyAccessLogger) {
		return false
	}
	if p.caddy && logger != "" {
		return true
	}
	hasKey := slices.ContainsFunc(p.found[slotKey:len(p.wants)], func(c candidate) bool { return c.rank > 0 })
	return whole && !hasKey && p.extras[extraAddress].rank == 0
}

// offer gives a field's text to the wants that have its name. The best name wins, but any
// value comes before an empty one. An array stands for its first element, except that
// the lines of a forwarding header are one list.
func (p *jsonParser) offer(f *jsonField, text string, later bool) {
	for _, m := range f.matches {
		best := &p.found[m.slot]
		switch {
		case m.otherHeader && (f.canonical || p.keepsHyphens):
		case !later && (best.text == "" || text != "" && m.rank > best.rank):
			*best = candidate{value{text, f.path}, m.rank}
		case later && m.rank == best.rank && (f.list || p.sought[m.slot].role == roleIP && isAddress(text)):
			best.text = best.text[max(len(best.text)-maxListBytes, 0):] + "," + text // a list is read from its end
		}
	}
}
