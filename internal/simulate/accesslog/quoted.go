package accesslog

import (
	"bytes"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// closingQuote returns the index of the quote that ends the string which
// begins b, or -1. Backslashes escape.
func closingQuote(b []byte) int {
	for end := 0; ; {
		i := bytes.IndexByte(b[end+1:], '"')
		if i < 0 {
			return -1
		}
		end += 1 + i
		slashes := 0
		for b[end-1-slashes] == '\\' {
			slashes++
		}
		if slashes%2 == 0 {
			return end
		}
	}
}

// unescape undoes the escapes of JSON, Apache and nginx. If there are any, it
// appends the result to scratch.
func unescape(b []byte, scratch *[]byte) []byte {
	i := bytes.IndexByte(b, '\\')
	if i < 0 {
		return b
	}
	out := *scratch
	for ; i >= 0 && i+1 < len(b); i = bytes.IndexByte(b, '\\') {
		c := b[i+1]
		out, b = append(out, b[:i]...), b[i+2:]
		if code, ok := hexByte(b); ok && c == 'x' {
			out, b = append(out, code), b[2:]
		} else if r, ok := hexRune(b); ok && c == 'u' {
			if b = b[4:]; utf16.IsSurrogate(r) && bytes.HasPrefix(b, []byte(`\u`)) {
				low, _ := hexRune(b[2:])
				if r = utf16.DecodeRune(r, low); r != utf8.RuneError {
					b = b[6:]
				}
			}
			out = utf8.AppendRune(out, r)
		} else if j := strings.IndexByte("bfnrtv", c); j >= 0 {
			out = append(out, "\b\f\n\r\t\v"[j])
		} else {
			out = append(out, c)
		}
	}
	start := len(*scratch)
	*scratch = append(out, b...)
	return (*scratch)[start:]
}

// hexRune parses the four hexadecimal digits that begin b.
func hexRune(b []byte) (rune, bool) {
	high, ok := hexByte(b)
	if !ok {
		return 0, false
	}
	low, ok := hexByte(b[2:])
	return rune(high)<<8 | rune(low), ok
}
