package caddylimit

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/weir/weir"
)

// parseDirective reads one weir directive. It makes the checks that Provision will, since
// only here can an error name its line.
func parseDirective(helper httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	d, h := helper.Dispenser, &Handler{Zones: map[string]*Zone{}}
	d.Next()
	start, zoneStarts := *d, map[string]caddyfile.Dispenser{}
	err := parseBlock(d, map[string]setting{
		"zone": func(d *caddyfile.Dispenser) error {
			at := *d
			if !d.NextArg() {
				return d.Err("the zone has no name; write zone NAME { ... }")
			}
			name := d.Val()
			if h.Zones[name] != nil {
				return d.Errf("zone %q is given twice; rename one", name)
			}
			h.Zones[name], zoneStarts[name] = new(Zone), at
			return h.Zones[name].parse(d)
		},
		"redis":           func(d *caddyfile.Dispenser) error { h.Redis = new(Redis); return h.Redis.parse(d) },
		"headers":         value("ietf, ietf-12, legacy or none", func(s string) error { return h.Headers.UnmarshalText([]byte(s)) }),
		"jitter":          value("a share of the wait, such as 0.2", func(s string) (err error) { h.Jitter, err = strconv.ParseFloat(s, 64); return err }),
		"sweep_interval":  duration(&h.SweepInterval),
		"log_key":         flag(&h.LogKey),
		"disable_metrics": flag(&h.DisableMetrics),
		"distributed":     func(d *caddyfile.Dispenser) error { return d.WrapErr(errDistributed) },
		"storage":         func(d *caddyfile.Dispenser) error { d.NextSegment(); return nil },
	})
	if err != nil {
		return nil, err
	}
	if err := h.validate(); err != nil {
		return nil, start.WrapErr(err)
	}
	all, ok := helper.State[appID].(definitions)
	if !ok {
		all = definitions{}
		helper.State[appID] = all
	}
	for _, name := range slices.Sorted(maps.Keys(h.Zones)) {
		if _, err := all.add(name, h.Zones[name], h.Redis); err != nil {
			at := zoneStarts[name]
			return nil, at.WrapErr(err)
		}
	}
	return h, nil
}

func (z *Zone) parse(d *caddyfile.Dispenser) error {
	start := *d
	var events int
	err := parseBlock(d, map[string]setting{
		"match": func(d *caddyfile.Dispenser) error {
			set, err := caddyhttp.ParseCaddyfileNestedMatcherSet(d)
			z.Match = append(z.Match, set)
			return err
		},
		"key":         text(&z.Key, "one key, such as {client_ip}, in quotes if it has spaces"),
		"share":       text(&z.Share, "one placeholder, such as {http.auth.user.id}"),
		"plan":        text(&z.Plan, "one placeholder, such as {vars.plan}"),
		"plans":       z.parsePlans,
		"weight":      z.parseWeight,
		"ipv4_prefix": number(&z.IPv4Prefix),
		"ipv6_prefix": number(&z.IPv6Prefix),
		"rule": func(d *caddyfile.Dispenser) error {
			var rule weir.Rule
			if err := rule.UnmarshalText([]byte(strings.Join(d.RemainingArgs(), " "))); err != nil {
				return d.WrapErr(err)
			}
			z.Rules = append(z.Rules, rule)
			return nil
		},
		"events":   number(&events),
		"window":   duration(&z.Window),
		"cost":     text(&z.Cost, "a whole number, or a placeholder"),
		"ban":      duration(&z.Ban),
		"wait":     duration(&z.Wait),
		"shadow":   flag(&z.Shadow),
		"hidden":   flag(&z.Hidden),
		"max_keys": number(&z.MaxKeys),
	})
	if z.MaxEvents = int64(events); err == nil && events == 0 && z.Window != 0 {
		return start.Err("the zone has a window but no events; add events N, above zero")
	}
	return err
}

// parsePlans reads a block in which each line is a plan's name and its rules.
func (z *Zone) parsePlans(d *caddyfile.Dispenser) error {
	if d.NextArg() {
		return d.Errf("%q is out of place; put plans in a block, each on a line such as pro 600/min", d.Val())
	}
	z.Plans = map[string][]weir.Rule{}
	for nesting := d.Nesting(); d.NextBlock(nesting); {
		name, texts := d.Val(), d.RemainingArgs()
		if _, twice := z.Plans[name]; twice || len(texts) == 0 {
			return d.Errf("plan %q is given twice, or has no rule; write one line with all its rules, such as pro 600/min", name)
		}
		z.Plans[name] = make([]weir.Rule, len(texts))
		for i, text := range texts {
			if err := z.Plans[name][i].UnmarshalText([]byte(text)); err != nil {
				return d.Errf("%v; in a plan, put a rule in quotes if it has spaces", err)
			}
		}
	}
	return nil
}

func (z *Zone) parseWeight(d *caddyfile.Dispenser) error {
	var plan, text string
	complete := d.AllArgs(&plan, &text)
	weight, err := strconv.ParseFloat(text, 64)
	if _, twice := z.Weights[plan]; twice || !complete || err != nil {
		return d.Errf("the weight of plan %q is given twice, or is not one number; write one line such as weight pro 4", plan)
	}
	if z.Weights == nil {
		z.Weights = map[string]float64{}
	}
	z.Weights[plan] = weight
	return nil
}

func (r *Redis) parse(d *caddyfile.Dispenser) error {
	start := *d
	if !d.NextArg() {
		return d.Err("redis has no URL; write one such as redis://127.0.0.1:6379")
	}
	r.URL = d.Val()
	if err := parseBlock(d, map[string]setting{
		"prefix":         text(&r.Prefix, "one word"),
		"fallback":       text(&r.Fallback, "local, allow or deny"),
		"nodes":          number(&r.Nodes),
		"timeout":        duration(&r.Timeout),
		"allow_eviction": flag(&r.AllowEviction),
	}); err != nil {
		return err
	}
	if err := r.validate(); err != nil {
		return start.WrapErr(err)
	}
	return nil
}

// A setting reads a subdirective, whose name is the current token.
type setting func(*caddyfile.Dispenser) error

// parseBlock reads the block that follows the current token, if there is one.
func parseBlock(d *caddyfile.Dispenser, settings map[string]setting) error {
	if d.NextArg() {
		return d.Errf("%q is out of place; put settings in a block, each on its own line", d.Val())
	}
	seen := map[string]bool{}
	for nesting := d.Nesting(); d.NextBlock(nesting); {
		name := d.Val()
		switch {
		case settings[name] == nil:
			names := slices.DeleteFunc(slices.Sorted(maps.Keys(settings)), func(s string) bool { return s == "distributed" || s == "storage" })
			return d.Errf("%q is not a setting here; use one of %s", name, strings.Join(names, ", "))
		case seen[name] && !slices.Contains([]string{"zone", "match", "rule", "weight"}, name):
			return d.Errf("%s is given twice; keep one", name)
		}
		seen[name] = true
		if err := settings[name](d); err != nil {
			return err
		}
	}
	return nil
}

// value is a setting with one argument, which want describes.
func value(want string, set func(string) error) setting {
	return func(d *caddyfile.Dispenser) error {
		name := d.Val()
		if args := d.RemainingArgs(); len(args) != 1 || set(args[0]) != nil {
			return d.Errf("%s is %q; write %s", name, strings.Join(args, " "), want)
		}
		return nil
	}
}

func text(to *string, want string) setting {
	return value(want, func(s string) error { *to = s; return nil })
}

func number(to *int) setting {
	return value("a whole number", func(s string) (err error) { *to, err = strconv.Atoi(s); return err })
}

func duration(to *caddy.Duration) setting {
	return value("a time, such as 30s, 10m or 1d", func(s string) error {
		d, err := caddy.ParseDuration(s)
		*to = caddy.Duration(d)
		return err
	})
}

func flag(to *bool) setting {
	return func(d *caddyfile.Dispenser) error {
		name := d.Val()
		if *to = true; d.NextArg() {
			return d.Errf("%s takes no value; remove %q", name, d.Val())
		}
		return nil
	}
}
