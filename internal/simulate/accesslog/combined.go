package accesslog

import (
	"bytes"
	"fmt"
	"slices"
)

// The fields of a combined log line.
const (
	fieldClient = iota
	fieldHost
	fieldUser
	fieldRequest
	fieldStatus
	fieldBytes
	fieldReferer
	fieldAgent
	fieldForwarded // nginx's stock "main" format ends with X-Forwarded-For
	fieldMethod
	fieldNone
)

var combinedNames = [fieldNone][]string{
	fieldClient:    {"ip", "remoteaddr"},
	fieldHost:      {"host", "vhost"},
	fieldUser:      {"user", "remoteuser"},
	fieldRequest:   {"request"},
	fieldStatus:    {"status"},
	fieldBytes:     {"bytes", "size", "bodybytessent"},
	fieldReferer:   {"referer", "referrer", "httpreferer"},
	fieldAgent:     {"useragent", "httpuseragent"},
	fieldForwarded: {"xforwardedfor", "httpxforwardedfor"},
	fieldMethod:    {"method"},
}

// A combinedParser reads common and combined logs:
//
//	[HOST] CLIENT IDENT USER [TIME] "REQUEST" STATUS BYTES ["REFERER" "AGENT"] ...
type combinedParser struct {
	clock   *clock
	sources []int // for each want, its field
	last    int   // the last field of the line that is wanted
	fields  [fieldNone + 1]value
	scratch []byte
}

func newCombinedParser(p *plan, c *clock) (*combinedParser, error) {
	parser := &combinedParser{clock: c}
	for _, w := range p.wants {
		source := slices.IndexFunc(combinedNames[:], func(names []string) bool {
			return slices.ContainsFunc(names, func(name string) bool { return w.rank(name) > 0 })
		})
		if source < 0 || w.role == roleTime {
			if source = fieldNone; w.given != "" && w.role != roleTime {
				return nil, fmt.Errorf("a combined log has %s; it has ip, host, user, method, request, "+
					"status, bytes, referer, user-agent and x-forwarded-for", string(w.missing()))
			}
		}
		parser.sources = append(parser.sources, source)
		if source == fieldMethod {
			source = fieldRequest
		}
		if source != fieldNone {
			parser.last = max(parser.last, source)
		}
	}
	return parser, nil
}

func (p *combinedParser) parse(line []byte, rec *record) (err error) {
	front, stamp, rest, err := splitAtTime(line)
	if err != nil {
		return err
	}
	host, client, user := splitFront(front)
	if client == nil {
		return errAddress
	}
	if rec.unixNano, err = p.clock.parse(stamp); err != nil {
		return err
	}
	p.fields[fieldClient] = value{client, present}
	if p.last == fieldClient {
		for i := slotKey; i < len(p.sources); i++ {
			rec.values[i] = value{client, present}
		}
		return nil
	}
	if p.fields[fieldUser] = (value{user, present}); host != nil {
		p.fields[fieldHost] = value{host, present}
	} else {
		p.fields[fieldHost] = value{}
	}
	p.splitRest(rest)
	if p.last >= fieldAgent && p.fields[fieldAgent].state == cut && slices.Contains(p.sources, fieldAgent) {
		return errNoAgent
	}
	for i, source := range p.sources {
		rec.values[i] = p.fields[source]
	}
	return nil
}

// splitAtTime finds the bracketed time. Brackets may also surround an IPv6
// address or be part of a user's name.
func splitAtTime(line []byte) (front, stamp, rest []byte, err error) {
	for from := 0; ; {
		i := bytes.IndexByte(line[from:], '[')
		if i < 0 {
			return nil, nil, nil, errCombined
		}
		i += from
		from = i + 1
		stamp = line[from:]
		if i == 0 || line[i-1] > ' ' || len(stamp) < 5 || !isDigit(stamp[0]) || stamp[2] != '/' && stamp[4] != '-' {
			continue
		}
		const width = len("02/Jan/2006:15:04:05 -0700")
		if len(stamp) == width && stamp[20] == ' ' && stamp[2] == '/' {
			return line[:i-1], stamp, nil, nil
		}
		end := bytes.IndexByte(stamp, ']')
		if end < 0 {
			return nil, nil, nil, errTimeCut
		}
		return line[:i-1], stamp[:end], stamp[end+1:], nil
	}
}

// splitFront reads what precedes the time. The client is nil if there is none.
func splitFront(b []byte) (host, client, user []byte) {
	if _, n := scanIPv4(b); n > 0 && len(b) > n+3 && string(b[n:n+3]) == " - " {
		return nil, b[:n], b[n+3:]
	}
	var room [8][]byte
	words := room[:0]
	for word, rest := cutWord(b); len(word) > 0; word, rest = cutWord(rest) {
		if word[len(word)-1] != ',' { // else an earlier entry of a list of addresses
			words = append(words, word)
		}
	}
	n, at := len(words), 0
	switch {
	case n == 0:
		return nil, nil, nil
	case n >= 4 && isAddress(words[1]):
		at = 1
	case isAddress(words[0]):
	case n > 4 && isAddress(words[n-3]): // after a prefix from syslog or a container runtime
		at = n - 3
	case (n == 3 || n == 4) && isHostName(words[n-3]) && string(words[n-2]) == "-":
		at = n - 3
	default:
		return nil, nil, nil
	}
	if at > 0 {
		host = words[at-1]
	}
	if n > at+2 {
		user = b[cap(b)-cap(words[at+2]):] // it may hold spaces
	}
	return host, words[at], user
}

func cutWord(b []byte) (word, rest []byte) {
	b = skipSpace(b)
	n := 0
	for n < len(b) && b[n] > ' ' {
		n++
	}
	return b[:n], b[n:]
}

func skipSpace(b []byte) []byte {
	for len(b) > 0 && b[0] <= ' ' {
		b = b[1:]
	}
	return b
}

// isHostName tells a name that the server looked up from a damaged address.
func isHostName(b []byte) bool {
	lastLabel := b[bytes.LastIndexByte(b, '.')+1:]
	return string(b) == "unix:" || slices.ContainsFunc(lastLabel, isLetter) && !slices.ContainsFunc(b, func(c byte) bool {
		return !isLetter(c) && !isDigit(c) && c != '.' && c != '-' && c != '_'
	})
}

// splitRest reads the wanted fields after the time.
func (p *combinedParser) splitRest(b []byte) {
	p.scratch = p.scratch[:0]
	for f := fieldRequest; f <= p.last; f++ {
		v := value{state: cut}
		if b = skipSpace(b); len(b) > 0 && b[0] != '"' {
			if v.text, b = cutWord(b); len(b) > 0 || f == fieldBytes {
				v.state = present
			}
		} else if len(b) > 0 {
			end := closingQuote(b)
			if end < 0 {
				b = nil
			} else {
				v, b = value{unescape(b[1:end], &p.scratch), present}, b[end+1:]
			}
		}
		if f == fieldBytes && string(v.text) == "-" {
			v.text = noBytes
		}
		p.fields[f] = v
	}
	request := p.fields[fieldRequest]
	request.text, _ = cutWord(request.text)
	p.fields[fieldMethod] = request
}

var noBytes = []byte("0")
