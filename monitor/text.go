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
