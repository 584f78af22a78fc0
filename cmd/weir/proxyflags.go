package main

import (
	"errors"
	"flag"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

const defaultListen = "127.0.0.1:8080"

const proxyHelp = `Usage: weir proxy --rule RULE [--rule RULE ...] [flags]

Limits HTTP requests for each client. A request that every rule allows goes to
the upstream; any other gets 429 and Retry-After. For routes, TLS or Redis, use
weir's module for Caddy.

Flags:
  --rule RULE              a limit for each key; repeat it for up to 16
  --listen ADDR            HOST:PORT to listen on (default ` + defaultListen + `);
                           ":8080" is every interface, port 0 any free port
  --upstream URL           where to forward, such as http://127.0.0.1:3000;
                           without one, the proxy answers 200 itself
  --key PART[,PART...]     what has a budget of its own: ip (default), path,
                           user-agent, header:NAME, or several together; a
                           request without that header counts under its ip
  --trusted-proxy NET      an address or network, such as 10.0.0.0/8, that may
                           name the client; repeat it, or separate by commas
  --client-ip-header NAME  where those proxies name it: X-Forwarded-For
                           (default), Forwarded, or one such as X-Real-IP
  --ipv6-prefix BITS       how much of an IPv6 address is a client (default 64)
  --exempt WHAT            do not limit: preflight (of CORS), path:PREFIX such
                           as path:/health, or ip:NET; repeat it for several
  --ban TIME               refuse a key for this long once it exceeds a rule;
                           the key needs an ip or a header part
  --header-style STYLE     how responses state the quota: ietf (default),
                           ietf-12, legacy (X-RateLimit-*) or none
  --shadow                 deny nothing, and log what the rules would deny;
                           the default header style is then none
  --debug-listen ADDR      serve counts and the most-denied keys on a loopback
                           address, such as 127.0.0.1:8081
  --show-keys              show every key there and in the log; by default a key
                           that is not an address appears as a digest
  --state FILE             where to keep the counts across restarts, or none; a
                           rule or ban of a day or more is kept by default, in
                           a file that the proxy names when it starts
  --state-interval TIME    how often to save it (default 10s)
  --drain TIME             how long requests under way have to finish, after
                           SIGTERM or Ctrl-C (default 10s); a second such
                           signal ends the wait
  --max-connections N      how many may be open; others get 503 (default 4096)
  --max-header-bytes N     the most for a request's headers (default 32768)

` + ruleHelp + `  concurrent
            at most LIMIT requests under way at once, as "20/min concurrent",
            however long they take. One such rule may stand beside the others,
            and it needs --upstream

A client gets a new budget with each path, user-agent or header value that it
invents. Only ip is beyond its choice.

The upstream sees its own name in Host, and the client's address, host and
scheme in X-Forwarded-For, -Host and -Proto. A client has 10 s to send its
headers, and may stall for 60 s while sending or receiving a body; the upstream
has 5 min to begin its answer. A stream may last any time.

Example:
  weir proxy --rule "10/s burst 20" --rule 300/min --upstream http://127.0.0.1:3000
`

type proxyOptions struct {
	listen      string
	debugListen string      // empty: no debug page
	rules       []weir.Rule // the rate limits
	concurrent  []weir.Rule // at most one
	upstream    *url.URL    // nil: answer 200
	clients     clients
	exempt      func(*http.Request) bool // nil: none
	ban         time.Duration
	limits      limits
	style       httplimit.HeaderStyle
	shadow      bool
	showKeys    bool
	state       state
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

	if o.rules, o.concurrent, err = rules.parse(); err != nil {
		return o, err
	}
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
	if err = o.completeConcurrent(); err != nil {
		return o, err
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
	if o.clients, err = who.parse(); err != nil {
		return o, err
	}
	if o.ban > 0 && o.clients.shared {
		return o, fmt.Errorf("--ban would let one client shut out all who share its key; write --key ip,%s, or remove --ban", who.keys[0])
	}
	if o.exempt, err = parseExempt(exempt, who.ip); err != nil {
		return o, err
	}
	err = o.completeState(given, defaultStateName(o.listen, upstream, who))
	return o, err
}

// completeState decides whether the proxy saves its counts, and under what name.
func (o *proxyOptions) completeState(given map[string]bool, defaultName string) error {
	switch {
	case !given["state"]:
		if o.hasLastingUsage() {
			o.state.path, o.state.isDefault = defaultName, true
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

func parseExempt(values []string, ip httplimit.IPConfig) (exempt func(*http.Request) bool, err error) {
	c := httplimit.ExemptConfig{IP: ip}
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
		if exempt, err = httplimit.Exempt(c); err != nil || !known {
			return nil, fmt.Errorf("--exempt is %q; write preflight, path:PREFIX or ip:NET, such as path:/health or ip:10.0.0.0/8, and repeat the flag for more", value)
		}
	}
	return exempt, nil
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
		return fmt.Errorf("rule %q limits requests in flight, but a proxy that answers by itself never sees them end; add --upstream, or leave the rule out", rule)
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
