package accesslog

import "strings"

// maxRemembered is how many names a parser remembers, and how many bytes each may have.
const maxRemembered = 512

// A jsonField is a name that a line has had. It is remembered, so that each is compared
// with the wants only once.
type jsonField struct {
	path     string // with a dot between the levels
	matches  []jsonMatch
	children map[string]*jsonField

	list      bool // it holds X-Forwarded-For
	canonical bool // it is a header whose name begins with a capital, as Go's servers log it
}

// A jsonMatch says that a field has one of a want's names.
type jsonMatch struct {
	slot, rank int
	// otherHeader is set if the field is a header whose name differs from the wanted one in
	// its punctuation. A client can send X_Forwarded_For, and no proxy will append to it.
	otherHeader bool
}

// child returns the field that has this key in the object parent.
func (p *jsonParser) child(parent *jsonField, key string) *jsonField {
	if f := parent.children[key]; f != nil {
		return f
	}
	name := unescape(key[:min(len(key), maxRemembered)])
	f := p.newField(strings.TrimPrefix(parent.path+"."+name, "."))
	if len(p.fields) < maxRemembered && len(key) <= maxRemembered {
		if parent.children == nil {
			parent.children = map[string]*jsonField{}
		}
		parent.children[strings.Clone(key)] = f
		p.fields = append(p.fields, f.path)
	}
	return f
}

func (p *jsonParser) newField(path string) *jsonField {
	header := loggedHeader(path)
	f := &jsonField{path: path, list: isForwardedName(path), canonical: beginsWithCapital(header)}
	if strings.Contains(header, "-") {
		p.keepsHyphens = true
	}
	for slot := range p.sought {
		w := &p.sought[slot]
		if rank := w.rank(path); rank > 0 {
			f.matches = append(f.matches, jsonMatch{slot, rank, header != "" && !w.acceptsHeader(header)})
		}
	}
	return f
}

// loggedHeader returns the name of the request header that a field holds, if it is where
// Caddy, Kong or Traefik puts whatever headers a client sends, or else "".
func loggedHeader(path string) string {
	if name, ok := strings.CutPrefix(path, "request.headers."); ok {
		return name
	}
	if name, ok := strings.CutPrefix(path, "request_"); ok && beginsWithCapital(name) {
		return name
	}
	return ""
}

func beginsWithCapital(s string) bool { return s != "" && 'A' <= s[0] && s[0] <= 'Z' }
