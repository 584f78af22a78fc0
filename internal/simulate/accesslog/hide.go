package accesslog

import (
	"regexp"
	"strings"

	"github.com/weir/weir/internal/show"
)

// hidden stands for text from a log that may be a credential.
const hidden = "*"

var (
	wordOfLine = regexp.MustCompile(`[^\s"\[\]{},;|]+`)
	wordOfName = regexp.MustCompile(`[\w+/=-]+`)
)

// HideKey returns a key that was read with these options as a report may show it: each
// of its parts that is not an address is replaced by a digest.
func (o *Options) HideKey(key string, mask *show.Mask) string {
	parts := splitKey(key, 1+strings.Count(o.Key, ","))
	for i, part := range parts {
		parts[i] = mask.Key(part)
	}
	return strings.Join(parts, partSeparator)
}

// outline returns a line with only its addresses and the marks that part its fields. In a
// line that cannot be read, any other word may be a credential.
func outline(text string) string {
	return wordOfLine.ReplaceAllStringFunc(text, func(word string) string {
		hasFreeText := strings.ContainsAny(word, "%_") // a zone, or an obfuscated port
		if word == "-" || word == ":" || isAddress(word) && !hasFreeText {
			return word
		}
		return hidden
	})
}

// hideTokens hides those of a log's field names that look like tokens. A query's parameters
// can be names in JSON, and a damaged row can be taken for a header.
func hideTokens(names string) string {
	const manyDigits, long = 5, 24
	return wordOfName.ReplaceAllStringFunc(names, func(word string) string {
		digits := len(nonDigit.ReplaceAllString(word, ""))
		if digits >= manyDigits || digits > 0 && len(word) >= long {
			return hidden
		}
		return word
	})
}
