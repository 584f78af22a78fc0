package accesslog

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"
)

const (
	maxWrappers = 3
	compose     = "Compose"

	isoTime = `\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)`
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
	{compose, regexp.MustCompile(`^` + colour + `\w[\w.-]* +\|` + colour + `(?: |$)` + colour)},
	{"kubectl", regexp.MustCompile(`^\[pod/\S+\] `)},
	{"timestamps", regexp.MustCompile(`^` + isoTime + ` `)}, // docker logs -t, kubectl logs --timestamps
}

// unwrap takes up to l.depth wrappers off a line, and returns how many it had.
func (l *lines) unwrap(wrapped *line) (n int) {
	for ; n < l.depth && wrapped.text != ""; n++ {
		name, inside := peel(wrapped.text)
		if name == "" {
			break
		}
		if name == compose {
			wrapped.composePrefix = strings.TrimSuffix(wrapped.text, inside)
		}
		if !slices.Contains(l.wrappers, name) {
			l.wrappers = append(l.wrappers, name)
		}
		wrapped.text = clean(inside)
	}
	return n
}

// peel takes the outermost wrapper off. The name is empty if there is none.
func peel(text string) (name, inside string) {
	if text[0] == '{' {
		return peelObject(text)
	}
	for _, p := range prefixes {
		if prefix := p.pattern.FindString(text); prefix != "" {
			return p.name, text[len(prefix):]
		}
	}
	return "", ""
}

// peelObject takes a line out of the JSON object in which journald or Docker keeps it.
func peelObject(text string) (name, inside string) {
	var o struct {
		Log, Stream, Message string
		Journal              string `json:"__REALTIME_TIMESTAMP"`
	}
	if json.Unmarshal([]byte(text), &o) != nil {
		return "", ""
	}
	switch {
	case o.Journal != "":
		return "journald", o.Message
	case o.Stream == "stdout" || o.Stream == "stderr":
		return "Docker", o.Log
	}
	return "", ""
}

// containerName matches a service's name and the number of one of its replicas.
var containerName = regexp.MustCompile(`^` + colour + `([\w.-]+?)(?:[-_]\d+)? `)

// serviceName returns "web" for Compose's prefix "web-1  | ".
func serviceName(prefix string) string { return containerName.FindStringSubmatch(prefix)[1] }
