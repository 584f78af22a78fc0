package accesslog

import (
	"bytes"
	"path"
	"strings"
)

// buildKey sets r.key from r.rec. Parts are joined by '|', which is escaped in
// all but the last, so that different parts never give one key.
func (r *Reader) buildKey() error {
	key := r.key[:0]
	for i := slotKey; i < len(r.wants); i++ {
		w, v := &r.wants[i], &r.rec.values[i]
		switch {
		case v.state == present:
			r.seen |= 1 << i
		case v.state == cut:
			return errKeyCut
		case w.role != roleAgent && w.role != roleHeader:
			return w.missing()
		}
		start, text := len(key), v.text
		if len(text) == 1 && text[0] == '-' {
			text = nil
		}
		switch w.role {
		case roleIP:
			if len(text) == 0 {
				return errAddress
			}
			key = appendClient(key, text, r.prefix)
		case rolePath:
			key = appendPath(key, text)
		case roleHeader:
			if len(text) == 0 {
				continue
			}
			key = append(append(append(key, w.given...), '='), text...)
			i++
		default:
			key = append(key, text...)
		}
		if i+1 < len(r.wants) {
			if bytes.IndexByte(key[start:], '|') >= 0 || bytes.IndexByte(key[start:], '\\') >= 0 {
				key = append(key[:start], partEscaper.Replace(string(key[start:]))...)
			}
			key = append(key, '|')
		}
	}
	r.key = key
	return nil
}

var partEscaper = strings.NewReplacer(`|`, `\|`, `\`, `\\`)

// appendPath appends the path of a request line, URL or target as the
// middleware keys it: decoded, cleaned and without the query.
func appendPath(dst, b []byte) []byte {
	if len(b) > 0 && b[0] != '/' {
		if _, target, ok := bytes.Cut(b, []byte(" ")); ok {
			b = target
			if i := bytes.LastIndex(b, []byte(" HTTP/")); i >= 0 {
				b = b[:i]
			}
		}
	}
	b, _, _ = bytes.Cut(b, []byte("?"))
	start := len(dst)
	if len(b) == 0 || b[0] != '/' {
		if _, rest, ok := bytes.Cut(b, []byte("://")); ok {
			_, b, _ = bytes.Cut(rest, []byte("/"))
		}
		dst = append(dst, '/')
	}
	for {
		i := bytes.IndexByte(b, '%')
		if i < 0 {
			break
		}
		if c, ok := hexByte(b[i+1:]); ok {
			dst, b = append(append(dst, b[:i]...), c), b[i+3:]
		} else {
			dst, b = append(dst, b[:i+1]...), b[i+1:]
		}
	}
	dst = append(dst, b...)
	if p := dst[start:]; bytes.Contains(p, []byte("//")) || bytes.Contains(p, []byte("/.")) {
		return append(dst[:start], path.Clean(string(p))...)
	} else if len(p) > 1 && p[len(p)-1] == '/' {
		return dst[:len(dst)-1]
	}
	return dst
}
