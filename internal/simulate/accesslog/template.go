package accesslog

import (
	"errors"
	"regexp"
	"strings"
)

const maxLogFormat = 4096

// A template is a line in the syntax of nginx's log_format: fields, written as
// $name, and the text around them.
type template struct {
	before string
	fields []field
	names  []string // of those
}

// A field is one variable of a template.
type field struct {
	name      string
	after     string // the text up to the next field
	until     string // as much of that as ends this one
	quoted    bool
	stretches bool              // it may hold the text that comes after it
	list      bool              // it holds X-Forwarded-For
	fits      func(string) bool // nil if any value does
}

var (
	// variable matches a field. Those with nothing between them are one.
	variable = regexp.MustCompile(`(?:\$\w+|\$\{[^}]+\})+`)
	// spaced matches the names of fields whose values may hold spaces.
	spaced = regexp.MustCompile(`^(user|remote_user|request|time_local|prefix|more|http_.*|proxy_add_x_forwarded_for|upstream_(addr|status|response_.*))$`)

	// directive matches log_format as nginx.conf has it, and piece each of the strings in its group.
	directive = regexp.MustCompile(`(?s)^\s*(?:log_format\s+\S+\s+)?(?:escape=\w+\s+)?('.*'\s*;?|".*"\s*;)\s*$`)
	piece     = regexp.MustCompile(`'((?:[^'\\]|\\.)*)'[\s;]*|"((?:[^"\\]|\\.)*)"[\s;]*`)

	hostName = regexp.MustCompile(`^([\w.-]+\.)?[\w-]*[a-zA-Z][\w-]*$`)
)

// parseLogFormat compiles a user's log_format: the string, or the whole directive.
func parseLogFormat(text string) (*template, error) {
	if len(text) > maxLogFormat || !variable.MatchString(text) {
		return nil, errors.New(`--log-format takes up to 4,096 bytes with nginx's variables in them; use single quotes, as in '$remote_addr [$time_local]'`)
	}
	if m := directive.FindStringSubmatch(text); m != nil {
		text = piece.ReplaceAllString(m[1], "$1$2")
	}
	text = strings.NewReplacer(`\t`, "\t", `\"`, `"`, `\'`, `'`, `\\`, `\`).Replace(text)
	return compile(strings.TrimSpace(text)), nil
}

func compile(text string) *template {
	around := append(variable.Split(text, -1), "")
	t := &template{before: around[0]}
	for i, name := range variable.FindAllString(text, -1) {
		f := newField(around[i], strings.Trim(name, "${}"), around[i+1])
		t.fields, t.names = append(t.fields, f), append(t.names, f.name)
	}
	return t
}

func newField(before, name, after string) field {
	f := field{name: name, after: after, list: isForwardedName(name), fits: shape(name)}
	f.quoted = strings.HasSuffix(before, `"`) && strings.HasPrefix(after, `"`)
	beforePort := after == ":" // an IPv6 address has colons of its own
	f.stretches = !f.quoted && (spaced.MatchString(name) || beforePort)
	switch {
	case f.stretches:
		f.until = after
	case after == "":
		f.until = " "
	default:
		f.until = after[:1]
	}
	return f
}

// shape returns the test that a field's values must pass, so that other text is not
// taken for them, or nil.
func shape(name string) func(string) bool {
	switch name {
	case "ip", "remote_addr":
		return isPeer
	case "port", "status", "bytes", "request_length", "request_count":
		return func(s string) bool { return isNumeric(s, "+-") }
	case "remote_host":
		return hostName.MatchString
	case "ident":
		return func(s string) bool { return !strings.HasSuffix(s, ":") } // as a syslog tag does
	case "time":
		return func(s string) bool { return len(s) > 10 && (s[2] == '/' || s[4] == '-') }
	case "time_local":
		return func(s string) bool { return strings.Contains(s, " ") }
	case "prefix":
		return func(s string) bool { return !strings.Contains(s, ` "`) } // or it would reach into what a client wrote
	case forwardedField:
		return func(s string) bool { return s == "" || s == "-" || !strings.Contains(s, `"`) && isAddress(s) }
	}
	return nil
}
