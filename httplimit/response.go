package httplimit

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"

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
	setDenialHeaders(w.Header(), &d)
	writeProblem(w, http.StatusTooManyRequests, Problem(d))
}

func setDenialHeaders(h http.Header, d *weir.Decision) {
	h.Set("Cache-Control", "no-store")
	if wait, ok := retrySeconds(d); ok {
		h.Set(fieldRetryAfter, strconv.FormatInt(wait, 10))
	}
}

// A problem is a body in the form of RFC 9457.
type problem struct {
	Type       string   `json:"type"`
	Title      string   `json:"title"`
	Status     int      `json:"status"`
	Detail     string   `json:"detail,omitempty"`
	Violated   []string `json:"violated-policies,omitempty"`
	RetryAfter int64    `json:"retry_after,omitempty"`
}

// Problem returns the body of a 429 response to a denial: RFC 9457 problem
// details that say what was exceeded and when to return. It names no rule if d
// has neither Rule nor Limit, and never the key.
func Problem(d weir.Decision) []byte {
	d.Allowed = false
	p := plainProblem(http.StatusTooManyRequests)
	switch d.Reason {
	case weir.ReasonBlocked:
		p.Detail = "This client is blocked."
	case weir.ReasonFull:
		p.Detail = "The server has no room for new clients."
	default:
		p.Type = "https://iana.org/assignments/http-problem-types#quota-exceeded"
		limit := "rate limit"
		if d.Rule != "" {
			limit += ` "` + d.Rule + `"`
		}
		if d.Rule != "" || d.Limit > 0 {
			p.Violated = []string{policyName(d.Rule, int(d.RuleIndex))}
		}
		p.Detail = "The " + limit + " was exceeded."
		if d.Reason == weir.ReasonImpossible {
			p.Detail = "The cost of this request can never fit the " + limit + "."
		}
	}
	switch p.RetryAfter, _ = retrySeconds(&d); p.RetryAfter {
	case 0:
		p.Detail += " Waiting will not help."
	case 1:
		p.Detail += " Retry in 1 second."
	default:
		p.Detail += fmt.Sprintf(" Retry in %d seconds.", p.RetryAfter)
	}
	return p.encode()
}

func plainProblem(status int) problem {
	return problem{Type: "about:blank", Title: http.StatusText(status), Status: status}
}

func (p problem) encode() []byte {
	body, _ := json.Marshal(p) // strings and integers cannot fail
	return append(body, '\n')
}

// refuse writes an error response, marked no-store so that no cache replays it to
// another client.
func refuse(w http.ResponseWriter, status int) {
	w.Header().Set("Cache-Control", "no-store")
	writeProblem(w, status, plainProblem(status).encode())
}

func writeProblem(w http.ResponseWriter, status int, body []byte) {
	h := w.Header()
	h.Del("Content-Length")
	h.Set("Content-Type", ProblemContentType)
	h.Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, _ = w.Write(body) // a client that has gone needs no answer
}
