package kvlimit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

const (
	cfMaxKey   = 512
	cfMaxValue = 64 << 10 // bounds every reply too
	cfMinTTL   = time.Minute
	cfMaxTTL   = math.MaxInt32 * time.Second
	cfHidden   = "[hidden]"
)

// A CloudflareStore is a [Store] on Workers KV, reached through Cloudflare's
// REST API. It is safe for concurrent use and needs no closing.
//
// Keys are 1 to 512 bytes of UTF-8, other than "." and "..". Values are at most
// 64 KiB. A call that fails is not repeated.
//
// # The budget
//
// No span of five minutes holds more than CallsPer5Minutes calls, and no second more than
// 150, since Cloudflare allows an address 200. A pass costs two reads and two writes, and a
// denial at most the reads. A call waits for room if that takes at most 1.25 s, and
// otherwise fails without reaching the network. The budget starts afresh with each store,
// so share one within a process. It does not count retries that the Client makes.
//
// KV takes one write a second to a key, so a client's second pass within a second can fail.
// Cloudflare's free plan allows 1,000 writes a day, which the store does not count.
//
// # After a 429
//
// The refused call returns an error, and later calls are held back:
//
//   - After a write with code 10048, every write is, for five minutes. Reads go on, so a
//     client that is over its limit is still denied.
//   - After a write with no Retry-After, or one of at most a second, writes to that key
//     are, for a second. So one client's quick second form affects no other.
//   - After any other write or a read, every call is, for the Retry-After, from a second to
//     five minutes. A read without one holds them for a minute.
//
// None of these replies has been observed from the live service. That code 10048 means a
// spent daily quota comes from users' reports, and the difference between the other two
// cases is inferred. If a write is wrongly taken to have met its key's limit, the next
// refused read holds back every call.
//
// # Errors
//
// Only a 404 with Cloudflare's code 10009 means that a key is missing. Any other status but
// 200 is a [*CloudflareError]. So is a 200 that reports a failure or is a web page, a write
// that is not confirmed, a reply above 64 KiB, and a call that is held back. Network errors
// are wrapped, and a timeout matches [context.DeadlineExceeded].
//
// The token goes only to BaseURL. The store logs nothing, leaves reply bodies out of its
// errors, and hides the token in the HTTP client's messages.
type CloudflareStore struct {
	values  string  // URL that an escaped key completes
	token   *string // a pointer, so that printing the store shows only an address
	client  http.Client
	timeout time.Duration
	pacer   *cfPacer
}

// NewCloudflareStore returns a store, or an error that names what is wrong
// with c. It makes no call, so a wrong token or ID shows at the first Get.
func NewCloudflareStore(c CloudflareConfig) (*CloudflareStore, error) {
	c, err := c.resolved()
	if err != nil {
		return nil, err
	}
	pacer, err := newCFPacer(c.CallsPer5Minutes, c.Clock)
	if err != nil {
		return nil, err
	}
	s := &CloudflareStore{
		values:  c.BaseURL + "/accounts/" + c.AccountID + "/storage/kv/namespaces/" + c.NamespaceID + "/values/",
		token:   &c.Token,
		timeout: c.Timeout,
		pacer:   pacer,
	}
	if c.Client != nil {
		s.client = *c.Client
	}
	s.client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return s, nil
}

// Get reads a key. It reports a key as not found only if the API says just
// that; any other 404 is an error.
func (s *CloudflareStore) Get(ctx context.Context, key string) (value string, found bool, err error) {
	reply, err := s.call(ctx, http.MethodGet, key, "", "")
	switch {
	case err != nil:
		return "", false, err
	case reply.isValue():
		return string(reply.body), true, nil
	case reply.isMissingKey():
		return "", false, nil
	}
	return "", false, reply.failure()
}

// Put writes a key that expires after ttl, which is rounded up to whole
// seconds and to KV's minimum of 60.
func (s *CloudflareStore) Put(ctx context.Context, key, value string, ttl time.Duration) error {
	if len(value) > cfMaxValue {
		return fmt.Errorf("kvlimit: Cloudflare KV: the value has %d bytes; the most is %d", len(value), cfMaxValue)
	}
	seconds := (min(max(ttl, cfMinTTL), cfMaxTTL) + time.Second - 1) / time.Second
	reply, err := s.call(ctx, http.MethodPut, key, "?expiration_ttl="+strconv.FormatInt(int64(seconds), 10), value)
	if err != nil {
		return err
	}
	if !reply.isSuccess() {
		return reply.failure()
	}
	return nil
}

// call makes one paced request, and turns a 429 into a pause and an error.
func (s *CloudflareStore) call(ctx context.Context, method, key, query, body string) (cfReply, error) {
	if key == "" || key == "." || key == ".." || len(key) > cfMaxKey || !utf8.ValidString(key) {
		return cfReply{}, fmt.Errorf(`kvlimit: Cloudflare KV: cannot use the key %.40q (%d bytes); a key is 1 to %d bytes of UTF-8, other than "." and ".."`, key, len(key), cfMaxKey)
	}
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	// PathEscape would leave ":" and "+", which the API wants encoded.
	escaped := strings.ReplaceAll(url.QueryEscape(key), "+", "%20")
	req, err := http.NewRequestWithContext(ctx, method, s.values+escaped+query, strings.NewReader(body))
	if err != nil {
		return cfReply{}, s.withoutToken(err)
	}
	req.Header.Set("Authorization", "Bearer "+*s.token)
	write := method == http.MethodPut
	if write {
		req.Header.Set("Content-Type", "application/octet-stream")
	}

	if err := s.pacer.admit(ctx, key, write); err != nil {
		return cfReply{}, err
	}
	resp, err := s.client.Do(req)
	if err != nil {
		return cfReply{}, s.withoutToken(err)
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(io.LimitReader(resp.Body, cfMaxValue+1))
	reply := parseCFReply(resp.StatusCode, resp.Header.Get("Content-Type"), text)
	switch {
	case reply.status == http.StatusTooManyRequests:
		refusal := reply.failure()
		if write && reply.code == cfCodeDailyQuota {
			refusal.why, refusal.RetryAfter = cfQuotaSpent, s.pacer.pauseWrites()
		} else {
			refusal.RetryAfter = s.pacer.backOff(key, write, resp.Header.Get("Retry-After"))
		}
		return cfReply{}, refusal
	case err != nil:
		return cfReply{}, s.withoutToken(err)
	case len(text) > cfMaxValue:
		return cfReply{}, &CloudflareError{Status: resp.StatusCode, why: "the reply is longer than 64 KiB"}
	}
	return reply, nil
}

// withoutToken wraps an error of the HTTP client, which may quote what the
// server sent. It drops the URL, in case a token was given as an ID.
func (s *CloudflareStore) withoutToken(err error) error {
	var withURL *url.Error
	if errors.As(err, &withURL) {
		err = withURL.Err
	}
	if strings.Contains(err.Error(), *s.token) {
		err = errors.New(strings.ReplaceAll(err.Error(), *s.token, cfHidden))
	}
	return fmt.Errorf("kvlimit: Cloudflare KV: %w", err)
}
