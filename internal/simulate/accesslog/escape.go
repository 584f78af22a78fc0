package accesslog

import (
	"encoding/json"
	"strconv"
	"strings"
)

// isEscaped reports whether an odd number of backslashes precedes s[i].
func isEscaped(s string, i int) bool {
	backslashes := 0
	for backslashes < i && s[i-1-backslashes] == '\\' {
		backslashes++
	}
	return backslashes%2 == 1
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
