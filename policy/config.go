package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

// The most that a policy may have.
const (
	maxLimits      = 1000
	maxPlans       = 10_000    // plans and weights, over all limits
	maxOverrides   = 1_000_000 // over all limits
	maxMatchValues = 100_000   // over all limits
	maxProxies     = 1000
	maxAttributes  = 32 // with different names, ip and plan among them
	maxKeyParts    = 8
	maxName        = 100  // bytes in the name of a limit, a plan or an attribute
	maxValue       = 4096 // bytes in a value of a match, or of an override's key
	maxClaims      = 64   // of one request, as in weir.TakeAll
)

// Config describes a [Policy]. It decodes from JSON and YAML, where a field's name is in lower case
// with underscores, as in trusted_proxies, and an unknown field is an error. Only Limits is required.
//
// These are the most that it may have:
//
//   - 1,000 limits, of which one request may match 64. One with both a rate limit and a
//     concurrency rule counts twice there.
//   - 1,000,000 overrides, 10,000 plans and weights, and 100,000 values to match.
//   - 32 different attributes, ip and plan among them, and 8 in one key.
//   - 1,000 trusted proxies.
//   - 100 bytes in a name, and 4,096 in a value.
type Config struct {
	// Store says where the counts are kept.
	Store Store
	// Limits has from 1 to 1,000 limits.
	Limits []Limit

	// TrustedProxies are the peers that may name a client, in ClientIPHeader, and that may set
	// AttributeHeaders. See [httplimit.IPConfig].
	TrustedProxies []string
	ClientIPHeader string
	// IPv6Prefix is how many leading bits of an IPv6 address make a client; 0 means 64.
	IPv6Prefix int
	// AttributeHeaders maps an attribute to the header in which a trusted proxy gives it.
	// That proxy must remove any that a client sends.
	AttributeHeaders map[string]string
}

// A Store is where a policy's counts are kept. With the zero value they are in memory alone.
type Store struct {
	// Dir is the directory in which counts that are in memory are saved, so that they outlast a
	// restart. It is made if it is missing.
	// Each limit has the file NAME.snapshot there, and one with a concurrency rule NAME.bans.
	Dir string
	// SaveInterval is the time between saves; 0 means 10 s.
	SaveInterval time.Duration

	// Redis is the URL of a server that has the counts, for all nodes. It needs [Options].Redis.
	Redis string
	// Prefix starts the name of every stored key, before the limit's. The default is "weir".
	Prefix string
	// Fallback, Nodes and Timeout are those of each limit's [fleet.GuardConfig].
	Fallback fleet.Fallback
	Nodes    int
	Timeout  time.Duration
	// AllowEviction accepts a server that evicts keys when it is full, which renews their quotas.
	AllowEviction bool
}

// A Limit says which requests count, under which key and by which rules.
type Limit struct {
	// Name is required. Counts are kept under it, so a limit that is renamed starts afresh.
	Name string
	// Match chooses the limit's requests: each of its attributes must have one of the values.
	// "" stands for an attribute that is absent or empty, and * in a value for any text. Values
	// of ip are addresses or networks. Without a Match, every request counts.
	Match map[string][]string
	// Key lists the attributes that make a budget. The ip stands in for one that is missing.
	// Without a Key or a Share, all requests have one budget.
	Key []string
	// Share replaces Key. The rules are then one ceiling, which is shared fairly among the values
	// of these attributes; see package fair. Requests that lack one have one share between them.
	Share []string
	// Cost is what the rate limits charge: a whole number, or the attribute that has it. The
	// default is 1, which is also what a concurrency rule always charges.
	Cost string
	// DefaultCost stands in for an attribute that is missing, negative or not a number. If it
	// is nil, such a request is an error.
	DefaultCost *int64

	// Rules must all let a request pass: up to 16 rate limits, and one concurrency rule. One with
	// no name takes the limit's, with its period if there are several or they are on Redis.
	Rules []weir.Rule
	// Plans has, for a value of the attribute plan, the rules whose numbers differ; see
	// [weir.Limiter.WithRules]. A plan that this limit does not name has its Rules.
	Plans map[string][]weir.Rule
	// Overrides has other numbers for single keys.
	Overrides []Override
	// Weights replaces Plans for a Share. The default weight is 1.
	Weights map[string]float64

	// Ban is how long to refuse a key once it has exceeded a rule.
	Ban time.Duration
	// Wait is how long this limit may hold a request until it can pass.
	Wait time.Duration
	// Shadow makes the limit count what it would deny, and deny nothing. It is in no header.
	Shadow bool
	// Hidden keeps the limit from clients, as a ceiling should be: it is in no header, and no Usage.
	Hidden bool
	// ShowKeys and MaxKeys are those of [monitor.Config] and [weir.Config].
	ShowKeys bool
	MaxKeys  int
}

// An Override gives one key other numbers than its plan does. It never lifts a limit of 0.
type Override struct {
	// Key has a value for each attribute of the limit's Key.
	Key []string
	// Rules are those whose numbers differ.
	Rules []weir.Rule
	// Until is when the override ends, if it is not zero.
	Until time.Time
}

// Validate returns the error that [Open] would for c itself. It touches no file and no server.
func (c Config) Validate() error {
	_, err := compile(c)
	return err
}

func (s Store) validate() error {
	const most = 1_000_000
	switch {
	case s.Redis == "" && s != Store{Dir: s.Dir, SaveInterval: s.SaveInterval}:
		return errors.New("prefix, fallback, nodes, timeout and allow_eviction are for Redis; add redis with its URL, or remove them")
	case s.Redis != "" && s.Dir != "":
		return errors.New("both dir and redis are given, but counts on Redis need no files; keep one")
	case s.Redis != "" && !isRedisURL(s.Redis):
		// The URL is not quoted, since it may hold a password.
		return errors.New("redis is not valid; write redis://HOST:PORT[/DB], rediss://HOST:PORT[/DB] or unix:///PATH, and percent-encode a password")
	case s.SaveInterval != 0 && (s.Dir == "" || s.SaveInterval < time.Millisecond):
		return fmt.Errorf("save_interval is %v; use at least 1ms, and give a dir to save in", s.SaveInterval)
	case s.Fallback > fleet.FallbackDeny:
		return fmt.Errorf("fallback is %v; use local, allow or deny", s.Fallback)
	case s.Nodes < 0 || s.Nodes > most:
		return fmt.Errorf("nodes is %d; use 1 to %d", s.Nodes, most)
	case s.Timeout < 0 || s.Timeout > time.Hour:
		return fmt.Errorf("timeout is %v; use a time of up to 1h", s.Timeout)
	}
	return nil
}

func isRedisURL(text string) bool {
	u, err := url.Parse(text)
	return err == nil && (u.Scheme == "unix" || (u.Scheme == "redis" || u.Scheme == "rediss") && strings.Trim(u.Path, "/0123456789") == "")
}

// prefixOf returns the prefix of a limit's keys on Redis. The name is escaped, so it has no colon.
func (s Store) prefixOf(limit string) string {
	return cmp.Or(s.Prefix, "weir") + ":" + url.QueryEscape(limit)
}

// checkSizes is the quick refusal of a policy that is too large.
func (c Config) checkSizes() error {
	var plans, overrides, values int
	for _, l := range c.Limits {
		plans, overrides = plans+len(l.Plans)+len(l.Weights), overrides+len(l.Overrides)
		for _, list := range l.Match {
			values += len(list)
		}
	}
	for _, size := range []struct {
		what      string
		has, most int
	}{
		{"limits", len(c.Limits), maxLimits},
		{"plans and weights", plans, maxPlans},
		{"overrides", overrides, maxOverrides},
		{"values to match", values, maxMatchValues},
		{"trusted_proxies", len(c.TrustedProxies), maxProxies},
	} {
		if size.has > size.most {
			return fmt.Errorf("there are %d %s; a policy has at most %d", size.has, size.what, size.most)
		}
	}
	return nil
}

// in returns err, if there is one, as a mistake in the field or the limit with that label.
func in(label string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", label, err)
}

func limitLabel(name string, index int) string {
	if name == "" {
		return fmt.Sprintf("limits[%d]", index)
	}
	return fmt.Sprintf("limit %.100q", name)
}
