package caddylimit

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/weir/weir"
)

// A Zone is one limit: which requests it counts, under which key, and by which rules.
type Zone struct {
	// Match chooses the zone's requests. Any one set may match. Without any, all do.
	Match caddyhttp.RawMatcherSets `json:"match,omitempty" caddy:"namespace=http.matchers"`
	// Key is text with placeholders. Requests for which it comes out the same share a
	// budget, so without placeholders all do. If a placeholder is unknown, or all are empty,
	// the client's address joins the key.
	Key string `json:"key,omitempty"`
	// Share replaces Key. The rules are then one ceiling, which is shared fairly among its values.
	// Requests for which a placeholder is unknown, or all are empty, have one share between them.
	Share string `json:"share,omitempty"`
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

	// Plan is text with placeholders that names a request's plan. It must come from something
	// that a client cannot choose. A plan that the zone does not name has Rules, and a weight of 1.
	Plan string `json:"plan,omitempty"`
	// Plans has, for each plan, the rules whose numbers differ.
	Plans map[string][]weir.Rule `json:"plans,omitempty"`
	// Weights replaces Plans for a Share.
	Weights map[string]float64 `json:"weights,omitempty"`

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
	// URL is as for redislimit.Dial. It may have placeholders such as {env.REDIS_URL}.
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

// A request takes at most 64 claims, and a zone with both kinds of rule makes two.
const maxZones = 32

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

// validate checks what package policy cannot, since it never sees a template or a ban.
func (z *Zone) validate() error {
	switch {
	case z.MaxEvents < 0 || z.Window < 0 || z.MaxEvents > 0 && z.Window == 0:
		return fmt.Errorf("events is %d and window is %v; give both, above zero", z.MaxEvents, time.Duration(z.Window))
	case z.IPv4Prefix < 0 || z.IPv4Prefix > 32:
		return fmt.Errorf("ipv4_prefix is %d; use 1 to 32", z.IPv4Prefix)
	case z.IPv6Prefix < 0 || z.IPv6Prefix > 128:
		return fmt.Errorf("ipv6_prefix is %d; use 1 to 128", z.IPv6Prefix)
	case z.Ban < 0 || z.Wait < 0:
		return fmt.Errorf("ban is %v and wait is %v; neither may be negative", time.Duration(z.Ban), time.Duration(z.Wait))
	case z.Ban > 0 && (z.isCommon() || z.Hidden):
		return errors.New("a ban in a zone that is hidden, or has a share or one key for all, would shut out every client; give it a key such as {client_ip} and show it, or remove the ban")
	case z.Share != "" && parseTemplate(z.Share).isShared():
		return fmt.Errorf("the share %.100q is the same for every request; write a placeholder, such as {http.auth.user.id}", z.Share)
	case z.Plan == "" && len(z.Plans)+len(z.Weights) > 0:
		return errors.New("there are plans or weights, but nothing chooses among them; add a plan, such as {vars.plan}")
	}
	for _, text := range []string{z.Key, z.Share, z.Plan, z.Cost} {
		if isUnclosed(text) {
			return fmt.Errorf("%.100q opens a placeholder; close it with }", text)
		}
	}
	if hasPlaceholder(z.Cost) {
		return nil
	}
	_, err := parseCost(z.Cost)
	return err
}

// isCommon reports whether all requests draw on one budget. A zone with a Share has no Key.
func (z *Zone) isCommon() bool { return parseTemplate(z.Key).isShared() }

func parseCost(text string) (int64, error) {
	cost, err := strconv.ParseUint(cmp.Or(text, "1"), 10, 63)
	if err != nil {
		return 0, fmt.Errorf("the cost is %.40q; use a whole number, 0 or more", text)
	}
	return int64(cost), nil
}
