package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/statedir"
)

const defaultListen = "127.0.0.1:8080"

type proxyOptions struct {
	listen      string
	debugListen string   // empty: no debug page
	upstream    *url.URL // nil: answer 200
	exempt      httplimit.ExemptConfig
	limits      limits
	style       httplimit.HeaderStyle
	shadow      bool
	showKeys    bool
	state       state
	policyFile  string // if it is empty, these describe the policy:

	rules      []weir.Rule // the rate limits
	concurrent []weir.Rule // at most one
	key        []string
	ip         httplimit.IPConfig
	ban        time.Duration
}

func parseProxyFlags(args []string) (o proxyOptions, err error) {
	var (
		rules                                 ruleFlag
		who                                   clientFlags
		exempt                                []string
		upstream, style, interval, ban, drain string
	)
	o.limits = defaultLimits
	flags := newFlagSet()
	flags.Func("rule", "", rules.add)
	flags.StringVar(&o.policyFile, "policy", "", "")
	flags.StringVar(&o.listen, "listen", defaultListen, "")
	flags.StringVar(&upstream, "upstream", "", "")
	who.define(flags)
	flags.StringVar(&who.ip.Header, "client-ip-header", "", "")
	flags.StringVar(&style, "header-style", "ietf", "")
	flags.BoolVar(&o.shadow, "shadow", false, "")
	flags.StringVar(&o.debugListen, "debug-listen", "", "")
	flags.BoolVar(&o.showKeys, "show-keys", false, "")
	flags.StringVar(&o.state.path, "state", "", "")
	flags.StringVar(&interval, "state-interval", "10s", "")
	flags.Func("exempt", "", func(s string) error { exempt = append(exempt, s); return nil })
	flags.StringVar(&ban, "ban", "0s", "")
	flags.StringVar(&drain, "drain", o.limits.drain.String(), "")
	flags.IntVar(&o.limits.connections, "max-connections", o.limits.connections, "")
	flags.IntVar(&o.limits.headerBytes, "max-header-bytes", o.limits.headerBytes, "")
	if err = flags.Parse(args); err != nil {
		return o, err
	}
	if flags.NArg() > 0 {
		return o, fmt.Errorf(`unexpected argument %q; put a rule that has spaces in quotes, as in --rule "10/s burst 20"`, flags.Arg(0))
	}
	given := map[string]bool{}
	flags.Visit(func(f *flag.Flag) { given[f.Name] = true })

	if _, port, err := net.SplitHostPort(o.listen); err != nil || !isPort(port) {
		return o, fmt.Errorf("--listen is %q; write HOST:PORT, such as %s", o.listen, defaultListen)
	}
	if given["upstream"] {
		if o.upstream, err = parseUpstream(upstream); err != nil {
			return o, err
		}
	}
	if given["debug-listen"] {
		if o.debugListen, err = parseDebugListen(o.debugListen); err != nil {
			return o, err
		}
	}
	if o.state.interval, err = time.ParseDuration(interval); err != nil || o.state.interval < time.Millisecond {
		return o, fmt.Errorf("--state-interval is %q; write a time of at least 1ms, such as 30s", interval)
	}
	if o.ban, err = time.ParseDuration(ban); err != nil || o.ban < 0 {
		return o, fmt.Errorf("--ban is %q; write a time, such as 10m or 24h", ban)
	}
	if o.limits.drain, err = time.ParseDuration(drain); err != nil || o.limits.drain < 0 {
		return o, fmt.Errorf("--drain is %q; write a time, such as 30s", drain)
	}
	if o.limits.connections < 1 {
		return o, fmt.Errorf("--max-connections is %d; use 1 or more", o.limits.connections)
	}
	if n := o.limits.headerBytes; n < 1<<10 || n > 1<<20 {
		return o, fmt.Errorf("--max-header-bytes is %d; use 1024 to 1048576", n)
	}
	if o.shadow && !given["header-style"] {
		style = "none" // clients that heed the headers would slow down
	}
	if o.style.UnmarshalText([]byte(style)) != nil {
		return o, fmt.Errorf("--header-style is %q; use ietf, ietf-12, legacy or none", style)
	}
	if o.exempt, err = parseExempt(exempt); err != nil {
		return o, err
	}
	if given["policy"] {
		err = o.completePolicyFile(given, upstream)
	} else if err = o.completeLimits(rules, who); err == nil {
		err = o.completeState(given, fmt.Sprintf("%q %q %d", upstream, who.keys, who.ip.IPv6Prefix))
	}
	return o, err
}

// completePolicyFile refuses the flags that a policy file has fields for.
func (o *proxyOptions) completePolicyFile(given map[string]bool, upstream string) error {
	for _, f := range []struct{ flag, field string }{
		{"rule", "a limit's rules"}, {"key", "a limit's key"}, {"ban", "a limit's ban"},
		{"trusted-proxy", "trusted_proxies"}, {"client-ip-header", "client_ip_header"}, {"ipv6-prefix", "ipv6_prefix"},
		{"state-interval", "store.save_interval"},
	} {
		if given[f.flag] {
			return fmt.Errorf("--%s cannot stand beside --policy; write it in the file, as %s", f.flag, f.field)
		}
	}
	switch {
	case o.policyFile == "":
		return errors.New(`--policy is ""; name a JSON file, such as /etc/weir/policy.json`)
	case o.state.path == "none":
		o.state.path = ""
		return nil
	case given["state"]:
		return fmt.Errorf("--state is %q, but beside --policy it can only be none; name a directory in the file, as store.dir", o.state.path)
	}
	file, err := filepath.Abs(o.policyFile)
	o.state.path, o.state.isDefault = statedir.Name("proxy", o.listen, fmt.Sprintf("%q %q", upstream, file))+".limits", true
	return err
}

// completeLimits reads the flags that stand in for a policy file.
func (o *proxyOptions) completeLimits(rules ruleFlag, who clientFlags) (err error) {
	if len(rules) == 0 {
		return errors.New(`no rule; give at least one, such as --rule "10/s burst 20", or --policy FILE`)
	}
	if o.rules, o.concurrent, err = rules.parse(); err != nil {
		return err
	}
	if err = cmp.Or(o.completeConcurrent(), who.validate()); err != nil {
		return err
	}
	if o.key, err = who.attributes(); err != nil {
		return err
	}
	if o.ban > 0 && !slices.ContainsFunc(o.key, tellsClientsApart) {
		return fmt.Errorf("--ban would let one client shut out all who share its key; write --key ip,%s, or remove --ban", who.keys[0])
	}
	o.ip = who.ip
	return nil
}

// completeState decides whether the proxy saves its counts, and under what name. Other proxies
// on port 0 differ from this one in those flags.
func (o *proxyOptions) completeState(given map[string]bool, flags string) error {
	switch {
	case !given["state"]:
		if slices.ContainsFunc(o.flagConfig().Limits, statedir.HasLastingUsage) {
			o.state.path, o.state.isDefault = statedir.Name("proxy", o.listen, flags)+".state", true
		}
	case o.state.path == "":
		return errors.New(`--state is ""; name a file, such as /var/lib/weir/state, or write none`)
	case o.state.path == "none":
		o.state.path = ""
	case len(o.rules) == 0 && o.ban == 0:
		return fmt.Errorf("--state has nothing to keep, since the requests that rule %q counts end with the proxy; remove --state, or add a rate limit", o.concurrent[0])
	}
	if given["state-interval"] && o.state.path == "" {
		return errors.New("--state-interval has no file to save to; add --state FILE")
	}
	return nil
}

func parseExempt(values []string) (c httplimit.ExemptConfig, err error) {
	for _, value := range values {
		kind, rest, _ := strings.Cut(value, ":")
		known := true
		switch {
		case value == "preflight":
			c.Preflights = true
		case kind == "path" && !strings.Contains(rest, ",/"):
			c.Paths = append(c.Paths, rest)
		case kind == "ip":
			c.Addresses = append(c.Addresses, rest)
		default:
			known = false
		}
		if _, err = httplimit.Exempt(c); err != nil || !known {
			return c, fmt.Errorf("--exempt is %q; write preflight, path:PREFIX or ip:NET, such as path:/health or ip:10.0.0.0/8, and repeat the flag for more", value)
		}
	}
	return c, nil
}

// completeConcurrent checks the concurrency rule, if there is one, against the other
// options. Beside rate limits it needs a name, or it would share the first one's default.
func (o *proxyOptions) completeConcurrent() error {
	if len(o.concurrent) == 0 {
		return nil
	}
	rule := &o.concurrent[0]
	switch {
	case len(o.concurrent) > 1:
		return fmt.Errorf("rules %q and %q both limit a key's requests in flight; keep one", rule, o.concurrent[1])
	case o.upstream == nil:
		return needsUpstream(*rule)
	case len(o.rules) == 0:
		return nil
	case rule.Name == "":
		rule.Name = "concurrent"
	}
	if slices.ContainsFunc(o.rules, func(r weir.Rule) bool { return r.Name == rule.Name }) {
		return fmt.Errorf("rule %q has the duplicate name %q; give each rule its own", rule, rule.Name)
	}
	return nil
}

func needsUpstream(rule weir.Rule) error {
	return fmt.Errorf("rule %q limits requests in flight, but a proxy that answers by itself never sees them end; add --upstream, or leave the rule out", rule)
}

// parseUpstream keeps a URL's user, password and query out of its errors. Any may be a token.
func parseUpstream(s string) (*url.URL, error) {
	u, err := url.Parse(s)
	if err == nil && u.User != nil {
		return nil, fmt.Errorf("--upstream has a user name before %q, which the proxy would not send; remove it", u.Host)
	}
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.Port() != "" && !isPort(u.Port()) {
		shown := strconv.Quote(s)
		if strings.ContainsAny(s, "@?") {
			shown = "not valid"
		}
		return nil, fmt.Errorf("--upstream is %s; write an http or https URL, such as http://127.0.0.1:3000", shown)
	}
	return u, nil
}

func isPort(s string) bool {
	_, err := strconv.ParseUint(s, 10, 16)
	return err == nil
}
