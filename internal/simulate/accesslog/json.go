package accesslog

import (
	"encoding/json"
	"slices"
	"strconv"
	"strings"
)

const (
	maxDepth      = 16
	maxRemembered = 512 // names, each of at most this many bytes

	errJSON problem = "not one JSON object on one line; rewrite the file with jq -c . or, for an array, jq -c '.[]'"
)

// A jsonField is a name that a line has had.
type jsonField struct {
	path     string
	ranks    []int // for each want
	children map[string]*jsonField
}

// A jsonParser reads one object a line, in one pass. It is several times as fast
// as encoding/json, and keeps what precedes a cut or one of nginx's \x escapes.
type jsonParser struct {
	*Reader
	sought []want  // the wants, then a level, a logger and an address
	found  []value // for each of those, the best so far
	ranks  []int   // and its rank
	needed []int   // the rank that a line cut short must reach
	root   jsonField
	caddy  bool // a line has shown that Caddy wrote the log
}

func newJSONParser(r *Reader) *jsonParser {
	all := slices.Concat(r.wants, []want{newWant(roleField, "level"), newWant(roleField, "logger"), {names: usualNames[roleIP]}})
	return &jsonParser{r, all, make([]value, len(all)), make([]int, len(all)), make([]int, len(r.wants)), jsonField{children: map[string]*jsonField{}}, false}
}

func (p *jsonParser) parse(l *line, values []value) error {
	clear(p.found)
	clear(p.ranks)
	text := skipSpace(l.text)
	rest, whole := p.value(text, &p.root, 0, false)
	if len(text) < 2 || text[0] != '{' || whole && rest != "" && rest != "," {
		return errJSON
	} else if p.isMessage(whole) {
		return errNoRequest
	}
	for i, rank := range p.ranks[:len(values)] {
		if !whole && (rank < p.needed[i] || rank == 0 && p.wants[i].needed()) {
			return errCut
		} else if rank > 0 {
			values[i], p.needed[i] = value{unescape(p.found[i].text), p.found[i].field}, rank
		}
	}
	return nil
}

// isMessage reports whether the line is something that a server says besides
// its access log. Caddy's errors repeat a request that it also logs.
func (p *jsonParser) isMessage(whole bool) bool {
	level, logger, address := len(p.wants), p.found[len(p.wants)+1].text, len(p.wants)+2
	access := strings.HasPrefix(logger, "http.log.access")
	p.caddy = p.caddy || logger == "admin.api" || strings.HasPrefix(logger, "http.log.") || strings.HasPrefix(logger, "http.handlers.")
	return p.ranks[level] > 0 && !access && (p.caddy && logger != "" || whole && p.ranks[address] == 0 && slices.Max(p.ranks[slotKey:level]) == 0)
}

// value reads the value that begins s, and the space after it. It returns false
// where the text breaks off. The value is later if it is not the first of an array.
func (p *jsonParser) value(s string, f *jsonField, depth int, later bool) (rest string, ok bool) {
	if s == "" || depth > maxDepth {
		return "", false
	}
	var text string
	switch open := s[0]; open {
	case '{', '[':
		for s = skipSpace(s[1:]); s != "" && s[0] != open+2; later = later || open == '[' { // '}' or ']'
			inner := f
			if open == '{' {
				if text, s, ok = cutString(s); !ok || !strings.HasPrefix(s, ":") {
					return "", false
				}
				inner, s = p.child(f, text), skipSpace(s[1:])
			}
			s, _ = p.value(s, inner, depth+1, later)
			s = skipSpace(strings.TrimPrefix(s, ","))
		}
		return skipSpace(s[min(1, len(s)):]), s != ""
	case '"':
		text, s, ok = cutString(s)
	default:
		n := strings.IndexAny(s, ",}] \t")
		if text, s, ok = s[:max(n, 0)], skipSpace(s[max(n, 0):]), n > 0; text == "null" {
			text = ""
		}
	}
	if !ok || s != "" && s[0] != ',' && s[0] != '}' && s[0] != ']' {
		return "", false
	}
	for i, rank := range f.ranks {
		// The best name wins, but any value before an empty one. An array stands
		// for its first element, but a header's lines of addresses are one list.
		switch best := &p.found[i]; {
		case rank > 0 && later && rank == p.ranks[i] && isAddress(text):
			best.text = best.text[max(len(best.text)-1024, 0):] + "," + text // a list is read from its end
		case rank > 0 && !later && (best.text == "" || text != "" && rank > p.ranks[i]):
			*best, p.ranks[i] = value{text, f.path}, rank
		}
	}
	return s, true
}

func (p *jsonParser) child(parent *jsonField, key string) *jsonField {
	if f := parent.children[key]; f != nil {
		return f
	}
	f := &jsonField{path: strings.TrimPrefix(parent.path+"."+unescape(key[:min(len(key), maxRemembered)]), "."), children: map[string]*jsonField{}}
	for _, w := range p.sought {
		f.ranks = append(f.ranks, w.rank(f.path))
	}
	if len(p.fields) < maxRemembered && len(key) <= maxRemembered {
		parent.children[strings.Clone(key)], p.fields = f, append(p.fields, f.path)
	}
	return f
}

// cutString returns what the string that begins s holds, and the text after it and any space.
func cutString(s string) (text, rest string, ok bool) {
	for end := 0; s[0] == '"'; {
		n := strings.IndexByte(s[end+1:], '"')
		if n < 0 {
			break
		}
		if end += 1 + n; s[end-1] != '\\' || !isEscaped(s, end) {
			return s[1:end], skipSpace(s[end+1:]), true
		}
	}
	return "", "", false
}

func skipSpace(s string) string {
	for s != "" && s[0] <= ' ' {
		s = s[1:]
	}
	return s
}

// unescape undoes the escapes of Apache and nginx, which are Go's too, or of JSON.
func unescape(s string) string {
	if !strings.Contains(s, `\`) {
		return s
	}
	if text, err := strconv.Unquote(`"` + s + `"`); err == nil {
		return text
	}
	text := s
	_ = json.Unmarshal([]byte(`"`+s+`"`), &text) // which leaves other text as it is
	return text
}
