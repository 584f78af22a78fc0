package accesslog

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weir/weir/internal/simulate/replay"
)

// How many unreadable lines a summary shows, and how many bytes of each.
const maxExamples, maxExampleText = 5, 200

// clues are signs, gathered while a log is read, that the user may have meant another reading.
type clues struct {
	costColumn    string   // a column of CSV that is not the cost, but looks like one
	forwarded     bool     // the address field has held a list
	untrusted     string   // the first attribute whose header came from a peer that is not trusted
	oddCost       string   // a note on the first cost of a policy that was not a whole number
	services      []string // the first two of Compose's services that logged a request
	composePrefix string   // that of the latest request
}

func (c *clues) addService(composePrefix string) {
	if composePrefix == "" || composePrefix == c.composePrefix || len(c.services) == 2 {
		return
	}
	c.composePrefix = composePrefix
	if name := serviceName(composePrefix); !slices.Contains(c.services, name) {
		c.services = append(c.services, name)
	}
}

// Summary returns the counts so far. Lines that are blank, headers, titles,
// comments or a server's own messages count only in Lines.
func (r *Reader) Summary() replay.Input {
	s := r.sum
	s.Lines, s.Wrappers, s.Hidden = r.lines.count, r.lines.wrappers, !r.ShowKeys
	s.TimeField, s.CostField = r.first[slotTime].field, r.first[slotCost].field
	s.Attributes = r.attributeFields()
	for _, v := range slices.Concat(r.first[slotKey:r.keyEnd], r.clientValues(), r.first[slotForwarded:slotKey]) {
		if v.field != "" && !slices.Contains(s.KeyFields, v.field) {
			s.KeyFields = append(s.KeyFields, v.field)
		}
	}
	for _, note := range []string{r.costNote(), r.proxyNote(), r.untrustedNote(), r.clues.oddCost, r.serviceNote()} {
		if note != "" {
			s.Notes = append(s.Notes, note)
		}
	}
	return s
}

func (r *Reader) costNote() string {
	if r.CostField != "" {
		return ""
	}
	if taken := r.first[slotCost].field; taken != "" {
		return fmt.Sprintf("each request costs what its column %q says. To count each as 1, give --cost-field none.", taken)
	}
	likely := r.clues.costColumn
	if i := likelyCost.find(r.fields); i >= 0 {
		likely = r.fields[i]
	}
	if likely == "" {
		return ""
	}
	return fmt.Sprintf("each request costs 1. If the field %q holds its cost, give --cost-field %[1]q.", likely)
}

func (r *Reader) proxyNote() string {
	keyedByAddress := slices.ContainsFunc(r.parts, func(p keyPart) bool { return p.role == roleIP }) ||
		len(r.files) > 0 && r.first[r.files[0].ip].field != ""
	if !r.trustsProxies() || !keyedByAddress || r.clues.forwarded || r.first[slotForwarded].text != "" {
		return ""
	}
	if len(r.files) > 0 {
		return fmt.Sprintf("no line has an %s, so each client is the address that was logged, whatever trusted_proxies says.", r.proxies.resolver.Header())
	}
	return "no line has an X-Forwarded-For, so --trusted-proxy changed nothing. If the log has the header, name its field with --ip-field or --log-format."
}

func (r *Reader) serviceNote() string {
	if len(r.clues.services) < 2 {
		return ""
	}
	return fmt.Sprintf("it has requests from the services %s. If one passes requests to the other, they count twice; ask Compose for one service.",
		strings.Join(r.clues.services, " and "))
}

// skip counts a line that gave no request, unless it was never meant to hold one.
func (r *Reader) skip(l line, p problem) {
	if p == errTooLong {
		r.sum.TooLong++
	} else if p == errNoRequest || isFiller(l.text) {
		return
	}
	r.sum.Unreadable++
	if len(r.sum.Problems) == maxExamples {
		return
	}
	text := l.text[:min(len(l.text), maxExampleText)]
	if !r.ShowKeys {
		text = outline(text)
	}
	r.sum.Problems = append(r.sum.Problems, replay.Problem{Line: l.number, Reason: string(p), Text: text})
}

// isFiller reports whether a line is a comment, a remark of journalctl's, an empty row,
// a rule, or a bracket around a JSON array.
func isFiller(text string) bool {
	return text[0] == '#' || strings.HasPrefix(text, "-- ") || strings.Trim(text, ",;|\t \"-=[]") == ""
}

// checkFields returns an error if, by the end of the log, no line has had a value that is needed.
func (r *Reader) checkFields() error {
	anyParsed := slices.ContainsFunc(r.first, func(v value) bool { return v.field != "" })
	// JSON lines that were all taken for a server's messages may be requests with an unknown key.
	onlyMessages := r.sum.Format == formatJSON && r.sum.Unreadable == 0
	for slot, w := range r.wants {
		if r.first[slot].text == redacted {
			return errRedacted
		}
		standsInForHeader := slot > slotKey && slot < r.keyEnd && r.wants[slot-1].role == roleHeader
		lacked := r.first[slot].field == "" && w.needed() && !standsInForHeader
		if lacked && (anyParsed || onlyMessages && slot >= slotKey) {
			return r.lacks(&w, r.sum.Format, strings.Join(r.fields, ", "))
		}
	}
	return nil
}

// lacks says that a whole log lacks w, and what fields it has.
func (p *plan) lacks(w *want, format, fields string) error {
	if !p.ShowKeys {
		fields = hideTokens(fields)
	}
	return fmt.Errorf("this log (%s) has %s. Its fields are %.2000s", format, string(w.missing()), fields)
}
