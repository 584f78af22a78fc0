package kvlimit

import (
	"encoding/json"
	"fmt"
	"mime"
	"net/http"
	"time"
)

// Codes in the API's error replies.
const (
	cfCodeNoKey       = 10009
	cfCodeNoNamespace = 10013
	cfCodeDailyQuota  = 10048 // known from users' reports, not from Cloudflare's documentation
)

const cfQuotaSpent = "the day's write quota is spent; wait for the next day, or raise the account's plan"

// A CloudflareError is a reply that a [CloudflareStore] could not use, or a
// call that it held back. It carries none of the reply's text.
type CloudflareError struct {
	// Status is the reply's HTTP status, or 0 if no call was made.
	Status int
	// Code is Cloudflare's first error code, or 0 if it gave none. It is 10048
	// for a write that is refused, or held back, because the day's quota is spent.
	Code int
	// RetryAfter is how long such calls will be held back, after a 429 or
	// with the budget spent, and otherwise 0.
	RetryAfter time.Duration

	why string
}

func (e *CloudflareError) Error() string {
	text := "kvlimit: Cloudflare KV: "
	switch {
	case e.Code != 0 && e.Status == 0:
		text += fmt.Sprintf("code %d: ", e.Code)
	case e.Code != 0:
		text += fmt.Sprintf("status %d, code %d: ", e.Status, e.Code)
	case e.Status != 0:
		text += fmt.Sprintf("status %d: ", e.Status)
	}
	text += e.why
	if e.RetryAfter > 0 {
		text += fmt.Sprintf("; try again in %v", e.RetryAfter.Round(time.Millisecond))
	}
	return text
}

// A cfReply is a whole reply: a raw value, the API's JSON envelope, or
// something from another server.
type cfReply struct {
	status    int
	mediaType string
	body      []byte
	success   *bool // nil unless the body is an envelope
	code      int
}

func parseCFReply(status int, contentType string, body []byte) cfReply {
	r := cfReply{status: status, body: body}
	r.mediaType, _, _ = mime.ParseMediaType(contentType)
	var envelope struct {
		Success *bool
		Errors  []struct{ Code int }
	}
	_ = json.Unmarshal(body, &envelope) // what does not fit stays unset
	r.success = envelope.Success
	if len(envelope.Errors) > 0 {
		r.code = envelope.Errors[0].Code
	}
	return r
}

// isValue rejects envelopes and web pages, which would be read as a count of 0.
// The API labels a stored value as an octet stream, whatever it holds.
func (r cfReply) isValue() bool {
	return r.status == http.StatusOK &&
		(r.mediaType == "application/octet-stream" || r.success == nil && r.mediaType != "text/html")
}

func (r cfReply) isMissingKey() bool {
	return r.status == http.StatusNotFound && r.code == cfCodeNoKey
}

func (r cfReply) isSuccess() bool {
	return r.status == http.StatusOK && r.success != nil && *r.success
}

func (r cfReply) failure() *CloudflareError {
	e := &CloudflareError{Status: r.status, Code: r.code}
	switch {
	case r.status == http.StatusTooManyRequests:
		e.why = "too many calls"
	case r.code == cfCodeNoNamespace:
		e.why = "no such namespace; check NamespaceID and AccountID"
	case r.status == http.StatusUnauthorized, r.status == http.StatusForbidden:
		e.why = "access refused; check that Token is valid and may edit this account's Workers KV Storage"
	case r.status >= 500:
		e.why = "the server failed"
	case r.status/100 == 3:
		e.why = "redirects are not followed; check BaseURL"
	case r.success == nil || *r.success:
		e.why = "the reply is not the KV API's; check BaseURL"
	default:
		e.why = "the API refused the call; check Token, AccountID and NamespaceID"
	}
	return e
}
