package monitor

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// maxText is the most bytes kept of a key or a name.
const maxText = 128

func isPrintable(s string) bool {
	return utf8.ValidString(s) && !strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) })
}

// display returns a copy of s that is fit to show anywhere: cut to maxText bytes
// and an ellipsis, with Go's escapes for backslashes, invalid UTF-8 and whatever
// does not print.
func display(s string) string {
	if len(s) > maxText {
		return escape(s[:maxText]) + "…"
	}
	return escape(s)
}

func escape(s string) string {
	quoted := strconv.Quote(s)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

// displayKey is display after redact, which may be nil. Of a long key it needs
// only the first maxText+1 bytes.
func displayKey(key string, redact func(string) string) string {
	if redact != nil {
		key = redact(strings.Clone(key[:min(len(key), maxText)]))
	}
	return display(key)
}
