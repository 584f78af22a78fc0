package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/url"
	"strconv"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

const defaultListen = "127.0.0.1:8080"

const proxyHelp = `Usage: weir proxy --rule RULE [--rule RULE ...] [--listen ADDR] [--upstream URL]

Limits HTTP requests by client address. A request that every rule allows goes
to the upstream; any other gets 429 and Retry-After.

Flags:
  --rule RULE      a limit for each client; repeat it for up to 16
  --listen ADDR    HOST:PORT to listen on (default ` + defaultListen + `);
                   ":8080" is every interface, and port 0 is any free port
  --upstream URL   the server to forward to, such as http://127.0.0.1:3000;
                   without one, the proxy answers 200 itself

` + ruleHelp + `
The upstream sees its own name in Host, and the client's address, host and
scheme in X-Forwarded-For, -Host and -Proto. A client has 10 s to send its
headers, and may stall for 60 s while sending or receiving a body; the upstream
has 5 min to begin its answer. A stream may last any time. On SIGTERM or
Ctrl-C, requests under way have 10 s to finish.

Example:
  weir proxy --rule "10/s burst 20" --rule 300/min --upstream http://127.0.0.1:3000
`

type proxyOptions struct {
	listen   string
	rules    []weir.Rule
	upstream *url.URL // nil: answer 200
}

func runProxy(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	o, err := parseProxyFlags(args)
	if err != nil {
		return usageError{err}
	}
	limiter, err := weir.New(weir.Config{Rules: o.rules})
	if err != nil {
		return err
	}
	defer func() { _ = limiter.Close() }()
	limit, err := httplimit.Middleware(httplimit.Config{Backend: limiter})
	if err != nil {
		return err
	}
	logger := log.New(stderr, "weir proxy: ", log.LstdFlags|log.Lmsgprefix)
	var next http.Handler = http.HandlerFunc(answerOK)
	if o.upstream != nil {
		next = forwardTo(o.upstream, logger)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", o.listen)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --listen", err)
	}
	printf(stdout, "weir proxy: listening on http://%s\n", listener.Addr())
	return serve(ctx, listener, limit(next), defaultTimeouts, logger)
}

func parseProxyFlags(args []string) (o proxyOptions, err error) {
	var rules ruleFlag
	var upstream *string
	flags := newFlagSet()
	flags.StringVar(&o.listen, "listen", defaultListen, "")
	flags.Func("rule", "", rules.add)
	flags.Func("upstream", "", func(s string) error { upstream = &s; return nil })
	if err = flags.Parse(args); err != nil {
		return o, err
	}
	if flags.NArg() > 0 {
		return o, fmt.Errorf(`unexpected argument %q; put a rule that has spaces in quotes, as in --rule "10/s burst 20"`, flags.Arg(0))
	}
	if o.rules, err = rules.parse(); err != nil {
		return o, err
	}
	if _, port, err := net.SplitHostPort(o.listen); err != nil || !isPort(port) {
		return o, fmt.Errorf("--listen is %q; write HOST:PORT, such as %s", o.listen, defaultListen)
	}
	if upstream != nil {
		o.upstream, err = parseUpstream(*upstream)
	}
	return o, err
}

func parseUpstream(s string) (*url.URL, error) {
	u, err := url.Parse(s)
	if err == nil && u.User != nil {
		return nil, fmt.Errorf("--upstream %q has a user name, which the proxy would not send; remove it", u.Redacted())
	}
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.Port() != "" && !isPort(u.Port()) {
		return nil, fmt.Errorf("--upstream is %q; write an http or https URL, such as http://127.0.0.1:3000", s)
	}
	return u, nil
}

func isPort(s string) bool {
	_, err := strconv.ParseUint(s, 10, 16)
	return err == nil
}

func answerOK(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = io.WriteString(w, "OK\n")
}
