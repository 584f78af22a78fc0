package httplimit

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"github.com/weir/weir"
)

// ProblemContentType is the media type of what [Problem] returns.
const ProblemContentType = "application/problem+json"

// Deny answers with 429 Too Many Requests, Retry-After and the body that
// [Problem] gives. The wait is rounded up to whole seconds, at least 1, and left
// out if it is [weir.Never]. A Decision with only RetryAfter set will do. For
// the quota's headers as well, call [Reporter.Headers] first.
func Deny(w http.ResponseWriter, d weir.Decision) {
	d.Allowed = false
	r, body := new(refusal), bodies.Get().(*[bodySize]byte)
	r.setDenialHeaders(w.Header(), &d)
	r.send(w, http.StatusTooManyRequests, appendProblem(body[:0], &d))
	bodies.Put(body)
}

// bodySize is enough for the usual problem. Append moves a longer one elsewhere.
const bodySize = 272

// bodies spares each denial most of its garbage. A Write may not keep its argument.
var bodies = sync.Pool{New: func() any { return new([bodySize]byte) }}

// refuse writes an error response, marked no-store so that no cache replays it to
// another client.
func refuse(w http.ResponseWriter, status int) {
	r := new(refusal)
	r.set(w.Header(), "Cache-Control", "no-store")
	r.send(w, status, fmt.Appendf(nil, `{"type":"about:blank","title":%q,"status":%d}`+"\n", http.StatusText(status), status))
}

// A refusal holds an error response's header values in one allocation. Under attack, most
// responses are refusals.
type refusal struct {
	values [4]string
	used   uint8
	wait   [15]byte // the text of Retry-After
}

// set is h.Set for a name in canonical form.
func (r *refusal) set(h http.Header, name, value string) {
	r.values[r.used] = value
	r.used++
	h[name] = r.values[r.used-1 : r.used : r.used]
}

func (r *refusal) setDenialHeaders(h http.Header, d *weir.Decision) {
	r.set(h, "Cache-Control", "no-store")
	if wait, ok := retrySeconds(d); ok {
		r.set(h, fieldRetryAfter, unsafeString(strconv.AppendInt(r.wait[:0], wait, 10)))
	}
}

func (r *refusal) send(w http.ResponseWriter, status int, body []byte) {
	h := w.Header()
	delete(h, "Content-Length")
	r.set(h, "Content-Type", ProblemContentType)
	r.set(h, "X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, _ = w.Write(body) // a client that has gone needs no answer
}

// Problem returns the body of a 429 response to a denial: RFC 9457 problem
// details that say what was exceeded and when to return. It names no rule if d
// has neither Rule nor Limit, and never the key.
func Problem(d weir.Decision) []byte {
	d.Allowed = false
	return appendProblem(make([]byte, 0, bodySize), &d)
}

// appendProblem appends what Problem returns. Marshalling a struct instead would take
// longer than all the rest of a denied request.
func appendProblem(b []byte, d *weir.Decision) []byte {
	const (
		rest     = `","title":"Too Many Requests","status":429,"detail":"`
		plain    = `{"type":"about:blank` + rest
		exceeded = `{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded` + rest
	)
	violates := d.Rule != "" || d.Limit > 0
	switch d.Reason {
	case weir.ReasonBlocked:
		b, violates = append(b, plain+"This client is blocked."...), false
	case weir.ReasonFull:
		b, violates = append(b, plain+"The server has no room for new clients."...), false
	case weir.ReasonImpossible:
		if d.Limit == 0 && d.RetryAfter >= weir.Never { // the limit is 0, or hidden
			b = append(appendRule(append(b, exceeded+"The rate limit"...), d.Rule), " does not admit this request."...)
			break
		}
		b = append(appendRule(append(b, exceeded+"The cost of this request can never fit the rate limit"...), d.Rule), '.')
	default:
		b = append(appendRule(append(b, exceeded+"The rate limit"...), d.Rule), " was exceeded."...)
	}
	wait, _ := retrySeconds(d)
	switch wait {
	case 0:
		b = append(b, ` Waiting will not help."`...)
	case 1:
		b = append(b, ` Retry in 1 second."`...)
	default:
		b = append(strconv.AppendInt(append(b, " Retry in "...), wait, 10), ` seconds."`...)
	}
	if violates {
		b = append(appendEscaped(append(b, `,"violated-policies":["`...), policyName(d.Rule, int(d.RuleIndex))), `"]`...)
	}
	if wait > 0 {
		b = strconv.AppendInt(append(b, `,"retry_after":`...), wait, 10)
	}
	return append(b, "}\n"...)
}

// appendRule appends a rule's name, if it has one, in quotes inside a JSON string.
func appendRule(b []byte, name string) []byte {
	if name == "" {
		return b
	}
	return append(appendEscaped(append(b, ` \"`...), name), `\"`...)
}

// appendEscaped appends text inside a JSON string.
func appendEscaped(b []byte, text string) []byte {
	if !strings.ContainsFunc(text, func(r rune) bool { return r < '?' && r != '-' && (r < '0' || r > '9') || r > '~' || r == '\\' }) {
		return append(b, text...)
	}
	quoted, _ := json.Marshal(text) // a string cannot fail
	return append(b, quoted[1:len(quoted)-1]...)
}
