package kvlimit

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/weir/weir"
)

const (
	cfDefaultBaseURL = "https://api.cloudflare.com/client/v4"
	cfDefaultTimeout = 5 * time.Second
	// Cloudflare allows 1,200, counted on arrival and over all of a user's calls.
	cfDefaultBudget = 1000
	cfMaxBudget     = 1_000_000
)

var (
	cfIDPattern = regexp.MustCompile(`^[\w-]{1,128}$`)
	// RFC 6750's alphabet, which quoting leaves unchanged.
	cfTokenPattern = regexp.MustCompile(`^[\w.~+/=-]{1,1000}$`)
)

// CloudflareConfig describes a [CloudflareStore]. The first three fields are
// required; white space round them is ignored.
type CloudflareConfig struct {
	// AccountID and NamespaceID say which KV namespace to use.
	AccountID, NamespaceID string
	// Token is an API token that may edit Workers KV Storage. It is hidden
	// when the config is printed, logged or encoded as JSON.
	// Other encoders show it, and so does fmt if the config is in an unexported field.
	Token string
	// BaseURL is the part of the address before "/accounts"; empty means
	// https://api.cloudflare.com/client/v4.
	// An http URL sends the token in the clear.
	BaseURL string
	// Client makes the calls; nil means one with the default transport.
	// Redirects are never followed, whatever its CheckRedirect says.
	Client *http.Client `json:"-"`
	// Timeout bounds each Get and Put; 0 means 5 s.
	// A check reads at once and writes one by one, so it can take three times this.
	Timeout time.Duration
	// CallsPer5Minutes is the most calls that the store makes in any five
	// minutes, up to 1,000,000; 0 means 1,000. Cloudflare allows a user 1,200
	// in all, so divide that among the stores that share it.
	CallsPer5Minutes int
	// Clock replaces the built-in clock, for the budget and for pauses after a 429.
	Clock weir.Clock `json:"-"`
}

// cfPrintable is a CloudflareConfig without its methods.
type cfPrintable CloudflareConfig

func (c CloudflareConfig) printable() cfPrintable {
	if c.Token != "" {
		c.Token = cfHidden
	}
	return cfPrintable(c)
}

// Format prints c with its token hidden, under every verb.
func (c CloudflareConfig) Format(f fmt.State, verb rune) {
	fmt.Fprintf(f, fmt.FormatString(f, verb), c.printable())
}

// MarshalJSON encodes c with its token hidden.
func (c CloudflareConfig) MarshalJSON() ([]byte, error) { return json.Marshal(c.printable()) }

// resolved fills in the defaults and checks the result. Its errors quote no
// text, since a token may have been put in the wrong field.
func (c CloudflareConfig) resolved() (CloudflareConfig, error) {
	c.AccountID = strings.TrimSpace(c.AccountID)
	c.NamespaceID = strings.TrimSpace(c.NamespaceID)
	c.Token = strings.TrimSpace(c.Token)
	c.BaseURL = strings.TrimRight(cmp.Or(c.BaseURL, cfDefaultBaseURL), "/")
	c.Timeout = cmp.Or(c.Timeout, cfDefaultTimeout)
	c.CallsPer5Minutes = cmp.Or(c.CallsPer5Minutes, cfDefaultBudget)

	var problem string
	switch {
	case !cfIDPattern.MatchString(c.AccountID):
		problem = `AccountID must be the account's ID: 1 to 128 letters, digits, "-" or "_"`
	case !cfIDPattern.MatchString(c.NamespaceID):
		problem = `NamespaceID must be the namespace's ID: 1 to 128 letters, digits, "-" or "_"`
	case !cfTokenPattern.MatchString(c.Token):
		problem = `Token must be an API token of 1 to 1,000 characters, without quotes, spaces or "Bearer"`
	case !cfValidBaseURL(c.BaseURL):
		problem = "BaseURL must be an http or https URL with no user, query or fragment"
	case c.Timeout < 0:
		problem = fmt.Sprintf("Timeout is %v; use a positive time, or 0 for %v", c.Timeout, cfDefaultTimeout)
	case c.CallsPer5Minutes < 0 || c.CallsPer5Minutes > cfMaxBudget:
		problem = fmt.Sprintf("CallsPer5Minutes is %d; use 1 to %d, or 0 for %d", c.CallsPer5Minutes, cfMaxBudget, cfDefaultBudget)
	default:
		return c, nil
	}
	return CloudflareConfig{}, errors.New("kvlimit: CloudflareConfig." + problem)
}

func cfValidBaseURL(text string) bool {
	u, err := url.Parse(text)
	return err == nil && (u.Scheme == "https" || u.Scheme == "http") &&
		u.Hostname() != "" && u.User == nil && !strings.ContainsAny(text, "?#")
}
