package caddylimit

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
)

// A Zone is one limit: which requests it counts, under which key, and by which rules.
type Zone struct {
	// Match chooses the zone's requests. Any one set may match. Without any, all do.
	Match caddyhttp.RawMatcherSets `json:"match,omitempty" caddy:"namespace=http.matchers"`
	// Key is text with placeholders. Requests for which it comes out the same share a
	// budget, so without placeholders all do. If a placeholder is unknown, or all are empty,
	// the client's address joins the key.
	Key string `json:"key,omitempty"`
	// IPv4Prefix is how many leading bits make a client, where a placeholder of the key gives
	// an IPv4 address. The default is all 32.
	IPv4Prefix int `json:"ipv4_prefix,omitempty"`
	// IPv6Prefix is the same for IPv6. The default is 64.
	IPv6Prefix int `json:"ipv6_prefix,omitempty"`

	// Rules must all let a request pass: up to 16 rate limits, such as "10/s burst 20",
	// and one concurrency rule.
	Rules []weir.Rule `json:"rules,omitempty"`
	// MaxEvents and Window add the rule "MaxEvents/Window log". A Window with no
	// MaxEvents denies every request.
	MaxEvents int64          `json:"max_events,omitempty"`
	Window    caddy.Duration `json:"window,omitempty"`
	// Cost is what the rate limits charge for a request: a whole number, or placeholders
	// that give one. If it comes out empty, it is 1.
	Cost string `json:"cost,omitempty"`

	// Ban is how long to refuse a key once it has exceeded a rule.
	Ban caddy.Duration `json:"ban,omitempty"`
	// Wait is how long to hold a request until it can pass.
	Wait caddy.Duration `json:"wait,omitempty"`
	// Shadow makes the zone count and log what it would deny, and deny nothing.
	Shadow bool `json:"shadow,omitempty"`
	// Hidden keeps the zone out of the quota headers, as a shadow zone is.
	Hidden bool `json:"hidden,omitempty"`
	// MaxKeys bounds the keys held in memory. The default is that of [weir.Config].
	MaxKeys int `json:"max_keys,omitempty"`
}

// Redis says where zones are shared with other instances.
type Redis struct {
	// URL is as for [redislimit.Dial]. It may have placeholders such as {env.REDIS_URL}.
	URL string `json:"url"`
	// Prefix starts the name of every stored key, before the zone's. The default is "weir".
	// It may have placeholders too.
	Prefix string `json:"prefix,omitempty"`
	// Fallback answers while Redis does not: "local" (the default), "allow" or "deny".
	Fallback string `json:"fallback,omitempty"`
	// Nodes is how many instances share the zones. The local fallback applies that
	// fraction of each rule. The default is 1.
	Nodes int `json:"nodes,omitempty"`
	// Timeout bounds each call to Redis. The default is 100 ms.
	Timeout caddy.Duration `json:"timeout,omitempty"`
	// AllowEviction accepts a server that evicts keys when it is full, which renews their
	// quotas. Without it, the fallback answers for a zone with a rule of a day or more there.
	AllowEviction bool `json:"allow_eviction,omitempty"`
}

const (
	maxZoneName = 100
	maxZones    = 32 // a request takes at most 64 claims, and a zone with both kinds of rule makes two
)

var errDistributed = errors.New(`"distributed" is not supported; to share zones exactly between instances, replace it with "redis URL"`)

// validate checks what is not part of one zone.
func (h *Handler) validate() error {
	switch {
	case h.Distributed != nil && string(h.Distributed) != "null":
		return errDistributed
	case len(h.Zones) == 0:
		return errors.New(`there is no zone; add one, with a key and a rule such as "10/s burst 20"`)
	case len(h.Zones) > maxZones:
		return fmt.Errorf("there are %d zones; put at most %d in one handler", len(h.Zones), maxZones)
	case !(h.Jitter >= 0) || math.IsInf(h.Jitter, 0):
		return fmt.Errorf("jitter is %v; write a share of the wait, such as 0.2", h.Jitter)
	case h.SweepInterval != 0 && time.Duration(h.SweepInterval) < time.Millisecond:
		return fmt.Errorf("sweep_interval is %v; use at least 1ms", time.Duration(h.SweepInterval))
	case h.Redis != nil:
		return h.Redis.validate()
	}
	return nil
}

func (r *Redis) validate() error {
	_, known := r.fallback()
	switch {
	case !hasPlaceholder(r.URL) && !isRedisURL(r.URL):
		// The URL is not quoted, since it may hold a password.
		return errors.New("the Redis URL is not valid; write redis://HOST:PORT[/DB], rediss://HOST:PORT[/DB] or unix:///PATH, and percent-encode a password")
	case !known:
		return fmt.Errorf("fallback is %q; use local, allow or deny", r.Fallback)
	case r.Nodes < 0 || r.Nodes > 1e6:
		return fmt.Errorf("nodes is %d; use 1 to 1000000", r.Nodes)
	case r.Timeout < 0 || time.Duration(r.Timeout) > time.Hour:
		return fmt.Errorf("timeout is %v; use a time of up to 1h", time.Duration(r.Timeout))
	}
	return nil
}

func isRedisURL(text string) bool {
	u, err := url.Parse(text)
	return err == nil && (u.Scheme == "unix" || (u.Scheme == "redis" || u.Scheme == "rediss") && strings.Trim(u.Path, "/0123456789") == "")
}

func (r *Redis) fallback() (_ fleet.Fallback, known bool) {
	for _, f := range []fleet.Fallback{fleet.FallbackLocal, fleet.FallbackAllow, fleet.FallbackDeny} {
		if f.String() == cmp.Or(r.Fallback, "local") {
			return f, true
		}
	}
	return 0, false
}

// A definition is what every zone of one name must agree on, since they share their counts.
type definition struct {
	name              string
	rates, concurrent []weir.Rule // named; they cannot share a limiter
	shadow            bool
	maxKeys           int
	redis             Redis // zero: the counts are in memory
}

// definitions are those of one configuration, by name in lower case. A name is also that
// of a file, and in a header, and there case may make no difference.
type definitions map[string]definition

// add checks a zone, by itself and against the others.
func (all definitions) add(name string, z *Zone, redis *Redis) (definition, error) {
	def, err := define(name, z, redis)
	if err != nil {
		return def, fmt.Errorf("zone %.100q: %w", name, err)
	}
	if old, ok := all[strings.ToLower(name)]; ok && (old.name != name || old.shadow != def.shadow || old.maxKeys != def.maxKeys ||
		old.redis != def.redis || !slices.Equal(old.rates, def.rates) || !slices.Equal(old.concurrent, def.concurrent)) {
		return def, fmt.Errorf("zone %q shares its counts with zone %q elsewhere; give both the same name, rules, shadow, max_keys and redis, or rename one", name, old.name)
	}
	all[strings.ToLower(name)] = def
	return def, nil
}

func define(name string, z *Zone, redis *Redis) (def definition, err error) {
	if name == "" || len(name) > maxZoneName || strings.ToValidUTF8(name, "") != name || strings.ContainsFunc(name, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return def, fmt.Errorf("the name is not valid; use 1 to %d bytes of printable text", maxZoneName)
	}
	if err := z.validate(); err != nil {
		return def, err
	}
	def = definition{name: name, shadow: z.Shadow, maxKeys: z.MaxKeys}
	rules := slices.Clone(z.Rules)
	if z.Window != 0 {
		rules = append(rules, weir.SlidingLog(max(z.MaxEvents, 1), time.Duration(z.Window)))
	}
	for _, r := range rules {
		if r.Algorithm == weir.AlgorithmConcurrency {
			def.concurrent = append(def.concurrent, r)
		} else {
			def.rates = append(def.rates, r)
		}
	}
	if len(def.concurrent) > 1 {
		return def, fmt.Errorf("rules %q and %q both limit requests in flight; keep one", def.concurrent[0], def.concurrent[1])
	}
	if redis != nil {
		def.redis = *redis
	}
	def.nameRules()
	for _, rules := range [][]weir.Rule{def.rates, def.concurrent} {
		if len(rules) == 0 {
			continue
		}
		if err = (weir.Config{Rules: rules, MaxKeys: z.MaxKeys}).Validate(); err == nil && redis != nil {
			err = redislimit.Config{Rules: rules, Prefix: redis.prefix(name)}.Validate()
		}
		if err != nil {
			return def, err
		}
	}
	return def, z.validateCost(def.rates)
}

func (z *Zone) validate() error {
	switch {
	case z == nil || len(z.Rules) == 0 && z.Window == 0 && z.MaxEvents == 0:
		return errors.New(`there is no rule; add one such as "10/s burst 20"`)
	case z.MaxEvents < 0 || z.Window < 0 || z.MaxEvents > 0 && z.Window == 0:
		return fmt.Errorf("events is %d and window is %v; give both, above zero", z.MaxEvents, time.Duration(z.Window))
	case z.IPv4Prefix < 0 || z.IPv4Prefix > 32:
		return fmt.Errorf("ipv4_prefix is %d; use 1 to 32", z.IPv4Prefix)
	case z.IPv6Prefix < 0 || z.IPv6Prefix > 128:
		return fmt.Errorf("ipv6_prefix is %d; use 1 to 128", z.IPv6Prefix)
	case isUnclosed(z.Key), isUnclosed(z.Cost):
		return fmt.Errorf("the key %.100q or the cost %.100q opens a placeholder; close it with }", z.Key, z.Cost)
	case z.Ban < 0 || z.Wait < 0:
		return fmt.Errorf("ban is %v and wait is %v; neither may be negative", time.Duration(z.Ban), time.Duration(z.Wait))
	case z.Ban > 0 && (z.isShared() || z.Hidden):
		return errors.New("a ban in a zone that is hidden, or has one key for all, would shut out every client; give it a key such as {client_ip} and show it, or remove the ban")
	}
	return nil
}

func (z *Zone) isShared() bool { return parseTemplate(z.Key).isShared() }

func (z *Zone) validateCost(rates []weir.Rule) error {
	if z.Cost != "" && len(rates) == 0 {
		return errors.New("a concurrency rule counts requests, whatever their cost; remove the cost, or add a rate limit")
	}
	if hasPlaceholder(z.Cost) {
		return nil
	}
	cost, err := parseCost(z.Cost)
	if i := slices.IndexFunc(rates, func(r weir.Rule) bool { return cost > r.Capacity() }); i >= 0 {
		return fmt.Errorf("a cost of %d can never fit rule %q; lower the cost, or raise the limit", cost, rates[i])
	}
	return err
}

func parseCost(text string) (int64, error) {
	cost, err := strconv.ParseUint(cmp.Or(text, "1"), 10, 63)
	if err != nil {
		return 0, fmt.Errorf("the cost is %.40q; use a whole number, 0 or more", text)
	}
	return int64(cost), nil
}

// nameRules names the unnamed rules after the zone. Headers show those names, and by them
// Redis knows a rule whose numbers have changed. So there a lone rule is named as it would be
// among others. No name depends on the rules' order, unless two have the same period and
// algorithm.
func (def *definition) nameRules() {
	onRedis := def.redis != Redis{}
	for i := range def.concurrent {
		if r := &def.concurrent[i]; r.Name == "" {
			if r.Name = def.name; onRedis || len(def.rates) > 0 {
				r.Name += "-concurrent"
			}
		}
	}
	unnamed := slices.Clone(def.rates)
	for i, r := range unnamed {
		if r.Name != "" {
			continue
		}
		name := def.name
		if onRedis || len(unnamed) > 1 {
			_, period, _ := strings.Cut(r.String(), "/")
			period, _, _ = strings.Cut(period, " ")
			name += "-" + period
		}
		if slices.ContainsFunc(unnamed, func(o weir.Rule) bool { return o.Name == "" && o.Period == r.Period && o.Algorithm != r.Algorithm }) {
			name += "-" + r.Algorithm.String()
		}
		if slices.ContainsFunc(def.rates, func(o weir.Rule) bool { return o.Name == name }) {
			name += "-" + strconv.Itoa(i+1)
		}
		def.rates[i].Name = name
	}
}
