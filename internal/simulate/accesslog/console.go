package accesslog

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Caddy's console format has a time, a level, a logger, a message and a JSON object, with tabs
// between them. journalctl turns the tabs into spaces, and rsyslog writes them and the
// colour's escape in octal.
const (
	consoleGap    = `(?:\s+|#011)`
	consoleColour = `(?:(?:\x1b|#033)\[[\d;]*m)?`
	consoleTime   = `\d[^\s#]*(?: \d[\d:.]+| [+-]\d{4})?`
	consoleLevel  = consoleColour + `(?i:debug|info|warn|error|panic|fatal)` + consoleColour

	// maxConsoleStart is how far into a line the pattern looks.
	maxConsoleStart = 128
)

var consoleStart = regexp.MustCompile(`^(` + consoleTime + `)` + consoleGap + consoleLevel + consoleGap + `([\w.]*)`)

// A consoleEntry is a line in that format.
type consoleEntry struct {
	time   string
	logger string // or the message's first word, if there is none
	fields string // the object without its opening brace, or empty
}

func cutConsole(text string) (e consoleEntry, ok bool) {
	m := consoleStart.FindStringSubmatch(text[:min(len(text), maxConsoleStart)])
	if m == nil {
		return e, false
	}
	_, fields, _ := strings.Cut(text, "{")
	return consoleEntry{m[1], m[2], fields}, true
}

// isCaddys reports whether the entry is surely Caddy's, and not a row of some table.
func (e consoleEntry) isCaddys() bool {
	module, _, _ := strings.Cut(e.logger, ".")
	return e.fields != "" && slices.Contains([]string{"admin", "http", "tls"}, module)
}

func (e consoleEntry) isRequest() bool { return strings.HasPrefix(e.logger, caddyAccessLogger) }

// useConsole reads each line as the JSON that Caddy would have written in its place.
func (r *Reader) useConsole() {
	r.fields = nil
	json := newJSONParser(r)
	r.sum.Format = formatConsole
	r.parse = func(l *line, values []value) error {
		entry, ok := cutConsole(l.text)
		if !ok {
			return misfit(formatConsole)
		}
		if !entry.isRequest() {
			return errNoRequest
		}
		return json.parse(&line{text: `{"ts":` + strconv.Quote(entry.time) + "," + entry.fields}, values)
	}
}
