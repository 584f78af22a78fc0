package accesslog

import (
	"encoding/json"
	"regexp"
	"slices"
)

const (
	maxWrappers = 3
	isoTime     = `\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)`
	// The dates of syslog and of journalctl's short formats, and the host that most have.
	syslogTime = `(?:\pL+\.? +\d\d? [\d:.]{8,}(?: \S*[^ :])?|(?:` + isoTime + `|\pL+ [\d-]{10} [\d:]{8} \S+|\d+\.\d{6}|\[ *[\d.]+\]) \S+)`
	colour     = `(?:\x1b\[[\d;]*m)?`
)

// prefixes are what programs that collect logs put before each line.
var prefixes = []struct {
	name    string
	pattern *regexp.Regexp
}{
	{"CRI", regexp.MustCompile(`^` + isoTime + ` std(?:out|err) [PF](?: |$)`)},
	{"syslog", regexp.MustCompile(`^(?:<\d+>)?` + syslogTime + ` [^ "]*[^ ":]:(?: |$)`)},
	{"syslog", regexp.MustCompile(`^<\d+>1 (?:\S+ ){5}(?:-|(?:\[(?:[^\\\]]|\\.)*\])+) \x{feff}?|^<\d+>(?:` + isoTime + ` )?`)}, // RFC 5424, or a priority alone
	{"Compose", regexp.MustCompile(`^` + colour + `\w[\w.-]* +\|` + colour + `(?: |$)` + colour)},
	{"kubectl", regexp.MustCompile(`^\[pod/\S+\] `)},
	{"timestamps", regexp.MustCompile(`^` + isoTime + ` `)}, // docker logs -t, kubectl logs --timestamps
}

// unwrap takes up to depth wrappers off a line, and returns how many it had.
func (l *lines) unwrap(text string, depth int) (inside string, n int) {
	for ; n < depth && text != ""; n++ {
		name, inside := peel(text)
		if name == "" {
			break
		} else if text = clean(inside); !slices.Contains(l.wrappers, name) {
			l.wrappers = append(l.wrappers, name)
		}
	}
	return text, n
}

// peel takes the outermost wrapper off. The name is empty if there is none.
func peel(text string) (name, inside string) {
	var o struct {
		Log, Stream, Message string
		Journal              string `json:"__REALTIME_TIMESTAMP"`
	}
	switch {
	case text[0] != '{' || json.Unmarshal([]byte(text), &o) != nil:
	case o.Journal != "":
		return "journald", o.Message
	case o.Stream == "stdout" || o.Stream == "stderr":
		return "Docker", o.Log
	}
	for _, p := range prefixes {
		if prefix := p.pattern.FindString(text); prefix != "" {
			return p.name, text[len(prefix):]
		}
	}
	return "", ""
}
