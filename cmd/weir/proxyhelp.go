package main

const proxyHelp = `Usage: weir proxy --rule RULE [--rule RULE ...] [flags]
       weir proxy --policy FILE [flags]

Limits HTTP requests for each client. A request that every rule allows goes to
the upstream; any other gets 429 and Retry-After. For TLS, Redis or several
upstreams, use weir's module for Caddy.

Flags:
  --rule RULE              a limit for each key; repeat it for up to 16
  --policy FILE            limits, plans and overrides in JSON; see below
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

A policy file replaces --rule, --key, --ban, --trusted-proxy, --client-ip-header,
--ipv6-prefix, --state FILE and --state-interval. SIGHUP reloads it and keeps the
counts. They are saved in its store.dir, or else in a directory that the proxy
names, unless you give --state none. docs/policy.md describes the fields:
  {"trusted_proxies": ["10.0.0.0/8"],
   "attribute_headers": {"tenant": "X-Tenant", "plan": "X-Plan"},
   "limits": [{"name": "api", "match": {"path": "/v1/*"}, "key": ["tenant"],
               "rules": ["60/min"], "plans": {"pro": ["600/min"]}}]}

A client gets a new budget with each path, user-agent or header value that it
invents. Only ip is beyond its choice.

The upstream sees its own name in Host, and the client's address, host and
scheme in X-Forwarded-For, -Host and -Proto. A client has 10 s to send its
headers, and may stall for 60 s while sending or receiving a body; the upstream
has 5 min to begin its answer. A stream may last any time.

Example:
  weir proxy --rule "10/s burst 20" --rule 300/min --upstream http://127.0.0.1:3000
`
