package accesslog

import "strings"

// maxDepth is how deeply objects and arrays may nest.
const maxDepth = 16

// scanValue reads the value of f that begins s, and the space after it. It returns false
// where the text breaks off. The value is later if it is not the first of an array.
func (p *jsonParser) scanValue(s string, f *jsonField, depth int, later bool) (rest string, ok bool) {
	if s == "" || depth > maxDepth {
		return "", false
	}
	var text string
	switch s[0] {
	case '{':
		return p.scanObject(s, f, depth, later)
	case '[':
		return p.scanArray(s, f, depth, later)
	case '"':
		text, rest, ok = cutString(s)
	default:
		text, rest, ok = cutLiteral(s)
	}
	if !ok || rest != "" && rest[0] != ',' && rest[0] != '}' && rest[0] != ']' {
		return "", false
	}
	if len(f.matches) > 0 {
		p.offer(f, text, later)
	}
	return rest, true
}

func (p *jsonParser) scanObject(s string, f *jsonField, depth int, later bool) (rest string, ok bool) {
	for s = skipSpace(s[1:]); s != "" && s[0] != '}'; s = skipComma(s) {
		var key string
		if key, s, ok = cutString(s); !ok || !strings.HasPrefix(s, ":") {
			return "", false
		}
		s, _ = p.scanValue(skipSpace(s[1:]), p.child(f, key), depth+1, later)
	}
	return skipBracket(s)
}

func (p *jsonParser) scanArray(s string, f *jsonField, depth int, later bool) (rest string, ok bool) {
	for s = skipSpace(s[1:]); s != "" && s[0] != ']'; s = skipComma(s) {
		s, _ = p.scanValue(s, f, depth+1, later)
		later = true
	}
	return skipBracket(s)
}

// cutString returns what the string that begins s holds, and the text after it and any space.
func cutString(s string) (text, rest string, ok bool) {
	if s[0] != '"' {
		return "", "", false
	}
	for end := 0; ; {
		n := strings.IndexByte(s[end+1:], '"')
		if n < 0 {
			return "", "", false
		}
		if end += 1 + n; !isEscaped(s, end) {
			return s[1:end], skipSpace(s[end+1:]), true
		}
	}
}

// cutLiteral is cutString for a number, true, false or null, which is empty.
func cutLiteral(s string) (text, rest string, ok bool) {
	n := strings.IndexAny(s, ",}] \t")
	if n <= 0 {
		return "", "", false
	}
	if text = s[:n]; text == "null" {
		text = ""
	}
	return text, skipSpace(s[n:]), true
}

// skipBracket passes the end of an object or array, which is lost if s is empty.
func skipBracket(s string) (rest string, ok bool) {
	if s == "" {
		return "", false
	}
	return skipSpace(s[1:]), true
}

func skipComma(s string) string { return skipSpace(strings.TrimPrefix(s, ",")) }

func skipSpace(s string) string {
	for s != "" && s[0] <= ' ' {
		s = s[1:]
	}
	return s
}
