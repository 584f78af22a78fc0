package accesslog

import (
	"bytes"
	"slices"
)

const (
	maxDepth      = 16
	maxRemembered = 256
)

// A jsonName is the folded path of a wanted field, or the beginning of one.
type jsonName struct {
	path string
	hits []hit
}

// A hit says that a name supplies a slot, and how well.
type hit struct{ slot, rank int }

// A jsonKey remembers what a key resolved to. Lines mostly repeat the keys of
// the line before, in the same order.
type jsonKey struct {
	text         []byte
	parent, name *jsonName
}

// A candidate is the best value of a slot so far.
type candidate struct {
	text     []byte
	rank     int
	disputed bool // a name of another rank had another value
}

// A jsonParser reads one object a line, in one pass.
type jsonParser struct {
	clock *clock
	wants []want
	names map[string]*jsonName
	keys  []jsonKey
	nth   int // how many keys of this line were resolved

	found   []candidate // for each want, then a level, a logger and an address
	needed  []int       // the rank that a line cut short must reach
	scratch []byte
	folded  []byte
}

func newJSONParser(p *plan, c *clock) *jsonParser {
	parser := &jsonParser{clock: c, wants: p.wants, names: map[string]*jsonName{}}
	wants := append(slices.Clone(p.wants), want{names: []string{"level"}}, want{names: []string{"logger"}}, want{names: ipNames})
	for slot, w := range wants {
		for _, path := range w.names {
			for n := range len(path) + 1 {
				if parser.names[path[:n]] == nil {
					parser.names[path[:n]] = &jsonName{path: path[:n]}
				}
			}
			parser.names[path].hits = append(parser.names[path].hits, hit{slot, w.rank(path)})
		}
	}
	parser.found, parser.needed = make([]candidate, len(wants)), make([]int, len(wants))
	return parser
}

func (p *jsonParser) parse(line []byte, rec *record) (err error) {
	if line = trim(line); len(line) == 0 || line[0] != '{' {
		return errJSON
	}
	clear(p.found)
	p.nth, p.scratch = 0, p.scratch[:0]
	rest, whole := p.object(line, p.names[""], 0)
	if rest = skipSpace(rest); whole && len(rest) > 0 && string(rest) != "," || len(line) == 1 {
		return errJSON
	}
	if p.isMessage(whole) {
		return errNoRequest
	}
	for i := range p.wants {
		switch c := &p.found[i]; {
		case !whole && c.rank < max(1, p.needed[i]):
			rec.values[i] = value{state: cut}
		case c.rank == 0:
			rec.values[i] = value{}
		default:
			rec.values[i] = value{unescape(c.text, &p.scratch), present}
			if whole && c.disputed {
				p.needed[i] = c.rank
			}
		}
	}
	switch rec.values[slotTime].state {
	case cut:
		return errTimeCut
	case absent:
		return p.wants[slotTime].missing()
	}
	rec.unixNano, err = p.clock.parse(rec.values[slotTime].text)
	return err
}

// isMessage reports whether the line is something that a server says besides
// its access log. Caddy's errors repeat a request that it also logs.
func (p *jsonParser) isMessage(whole bool) bool {
	n := len(p.wants)
	level, logger, address := &p.found[n], p.found[n+1].text, &p.found[n+2]
	if level.rank == 0 || bytes.HasPrefix(logger, []byte("http.log.access")) {
		return false
	}
	for _, prefix := range [...]string{"http.log.error", "http.handlers.", "admin.api"} {
		if bytes.HasPrefix(logger, []byte(prefix)) {
			return true
		}
	}
	return whole && address.rank == 0 && !slices.ContainsFunc(p.found[slotKey:n], func(c candidate) bool { return c.rank > 0 })
}

// object reads the object that begins b. It returns false where the text
// breaks off, and keeps the values before that.
func (p *jsonParser) object(b []byte, parent *jsonName, depth int) (rest []byte, ok bool) {
	for b = skipSpace(b[1:]); len(b) > 0 && b[0] == '"'; {
		end := closingQuote(b)
		if end < 0 {
			return nil, false
		}
		name := p.resolve(parent, b[1:end])
		if b = skipSpace(b[end+1:]); len(b) == 0 || b[0] != ':' {
			return nil, false
		}
		if b, ok = p.value(skipSpace(b[1:]), name, depth); !ok {
			return nil, false
		}
		if len(b) > 0 && b[0] == ',' {
			b = skipSpace(b[1:])
		}
	}
	if len(b) == 0 || b[0] != '}' {
		return nil, false
	}
	return skipSpace(b[1:]), true
}

// value reads the value that begins b, and the space after it. The name is nil
// if nothing within is wanted. An array stands for its first element.
func (p *jsonParser) value(b []byte, name *jsonName, depth int) (rest []byte, ok bool) {
	if len(b) == 0 || depth > maxDepth {
		return nil, false
	}
	var text []byte
	switch b[0] {
	case '{':
		return p.object(b, name, depth+1)
	case '[':
		for b = skipSpace(b[1:]); len(b) > 0 && b[0] != ']'; name = nil {
			if b, ok = p.value(b, name, depth+1); ok && len(b) > 0 && b[0] == ',' {
				b = skipSpace(b[1:])
			}
		}
		if len(b) == 0 {
			return nil, false
		}
		return skipSpace(b[1:]), true
	case '"':
		end := closingQuote(b)
		if end < 0 {
			return nil, false
		}
		text, b = b[1:end], skipSpace(b[end+1:])
	default:
		n := 0
		for n < len(b) && b[n] > ',' && b[n]|0x20 != '}' || n < len(b) && b[n] == '+' { // or ']'
			n++
		}
		if n == 0 || n == len(b) {
			return nil, false
		}
		if text, b = b[:n], skipSpace(b[n:]); string(text) == "null" {
			text = nil
		}
	}
	if len(b) > 0 && b[0] != ',' && b[0]|0x20 != '}' {
		return nil, false
	}
	if name != nil {
		for _, h := range name.hits {
			p.found[h.slot].offer(text, h.rank)
		}
	}
	return b, true
}

// offer keeps the value of the best name, but any value before an empty one.
func (c *candidate) offer(text []byte, rank int) {
	if len(c.text) > 0 && len(text) > 0 {
		c.disputed = c.disputed || !bytes.Equal(c.text, text)
	}
	if len(c.text) == 0 || len(text) > 0 && rank > c.rank {
		c.text, c.rank = text, rank
	}
}

func (p *jsonParser) resolve(parent *jsonName, key []byte) *jsonName {
	if parent == nil || len(key) > maxRemembered {
		return nil
	}
	nth := min(p.nth, maxRemembered)
	if p.nth++; nth == len(p.keys) {
		p.keys = append(p.keys, jsonKey{})
	}
	k := &p.keys[nth]
	if k.parent != parent || !bytes.Equal(k.text, key) {
		p.folded = appendFolded(append(p.folded[:0], parent.path...), unescape(key, &p.scratch))
		*k = jsonKey{append(k.text[:0], key...), parent, p.names[string(p.folded)]}
	}
	return k.name
}
