// Weir applies rate limits from the command line.
//
// Usage:
//
//	weir proxy --rule RULE [--rule RULE ...] [flags]
//	weir proxy --policy FILE [flags]
//	weir simulate --rule RULE [--rule RULE ...] [flags] [FILE ...]
//	weir version
//
// The proxy command is an HTTP reverse proxy that limits each client. The simulate command
// replays access logs, and says who would be refused. Run "weir help COMMAND" for a
// command's flags. docs/proxy.md and docs/simulate.md in the repository are the guides, and
// what follows are the details.
//
// The exit status is 0 on success, 2 for a mistake in the command line, and 1 for any other
// failure. A simulation that has denials or skipped lines is a success.
//
// # The proxy: requests
//
// A key has up to 8 parts. No request is held back under --rule, so a leaky bucket admits
// what a token bucket does. --ban needs a key with ip, or with a header other than Host and
// User-Agent.
//
// A concurrency rule needs --upstream, since a proxy that only answers never sees the real
// request end. Beside other rules it is named "concurrent" unless you name it, and the
// debug page shows it as the limiter proxy-concurrent, whose refunds are its releases.
// Under --shadow it is tried apart from the other rules.
//
// The upstream gets these headers:
//
//	Host               its own name
//	X-Forwarded-For    the client's address alone, found through any trusted proxies
//	X-Forwarded-Host   the Host that the request came with
//	X-Forwarded-Proto  https if a trusted proxy names the client and says so, or else http
//
// Forwarded is removed. Of a header in attribute_headers, only the last line from a trusted
// proxy passes. Trailers of that name are removed, and so are spellings with "_" for "-".
// Other headers pass unchecked, X-Real-IP among them, and so do declared trailers. The
// query passes byte for byte. The path keeps its escapes, and gains any that it lacks. An
// upload may go on until the answer has ended. HTTP_PROXY is ignored, and an upstream that
// fails gives 502. Its quota headers are merged with the proxy's.
//
// A client has 10 s to send its headers, may stall for 60 s in a body, and may stay idle
// for 2 minutes. Connecting to the upstream and its TLS handshake may take 10 s each, and
// it has 5 minutes to begin its answer. --max-header-bytes is from 1,024 to 1,048,576, and
// Go allows 4 KiB more. Longer headers get 431, and a connection can hold twenty times that
// much memory.
//
// Errors, and denials in shadow mode, are logged ten at once and then one a second. Shadow
// mode sends no quota headers by default, since clients that heed them would slow down.
//
// The debug page asks for no credentials. So its address must be loopback, and a request
// gets 403 unless its Host is localhost or a loopback address, which stops a web page from
// reading it by DNS rebinding. From another machine, use a tunnel.
//
// # The proxy: a policy file
//
// The proxy refuses a policy that has a redis store, an attribute that no request can have,
// plans or weights with no header for the plan, or a concurrency rule with no --upstream. A
// request with an unknown plan or a bad cost gets 400, and is logged. --shadow puts every
// limit in shadow mode, and --exempt finds the client through the file's trusted proxies.
//
// SIGHUP reloads the file, and logs the outcome. If it has a mistake, or another store or
// max_keys, nothing changes. Without --policy, SIGHUP is ignored.
//
// # The proxy: saved state
//
// The default place is the first of these that applies, and is made with mode 0700:
//
//   - $STATE_DIRECTORY
//   - $XDG_STATE_HOME/weir
//   - ~/.local/state/weir, or on macOS ~/Library/Application Support/weir, and on Windows
//     %AppData%\weir
//
// The file is named for --listen as you wrote it, as in proxy-127.0.0.1_8080.state. For
// port 0 the name also has a digest of --upstream, --key and --ipv6-prefix, or of
// --upstream and the policy's path. To keep the counts when you change those, give the old
// file to --state. Its directory must exist. Of a concurrency rule only bans are saved, in
// FILE.bans, so --state is refused if that is the only rule and there is no --ban.
//
// A policy with no store.dir is saved in a directory such as proxy-127.0.0.1_8080.limits.
// If that fails, the proxy counts in memory and says so, but refuses a rule or ban of a day
// or more. To bring the counts of --rule along, stop the proxy and copy its file there as
// NAME.snapshot, for a limit with the same key.
//
// The proxy saves when it starts, at each interval, and once the last requests have ended
// after SIGTERM or Ctrl-C. A third such signal ends it without that save. Each save writes
// FILE.tmp-DIGITS, syncs it and renames it. If FILE is a link, its target is replaced.
// FILE.lock is locked until the last save, and stays behind.
//
// A file that is empty, cut short, damaged, foreign or from a later release is left as it
// is, and the proxy exits. Remove it to start afresh. The proxy also exits if its first or
// last save fails, and logs any other failure.
//
// # The simulator: formats
//
// Input may be plain or gzip, in UTF-8 or in UTF-16 with a byte order mark, and may end its
// lines in LF, CRLF or CR. One file holds one format: the one that fits the most of its
// first 100 lines.
//
//	common, combined      nginx and Apache, perhaps with a virtual host or a forwarded list first
//	combined-xff          the same, with X-Forwarded-For after the User-Agent
//	ingress-nginx         its default format, and likewise traefik
//	haproxy, haproxy-tcp  httplog, httpslog and tcplog; times are local, so give --time-zone
//	envoy                 its default; the client is X-Forwarded-For, which a line must have
//	istio                 1.9 or later; the client is the downstream remote address
//	alb, elb              AWS load balancers; an ALB's time is request_creation_time
//	caddy-console         with or without colour
//	w3c                   CloudFront and IIS, after a #Fields line
//	combined+, common+    lines that begin as those do; the rest is not read
//	bracketed             lines that begin with an address and a time in brackets
//	json, csv             see below
//
// --log-format takes nginx's string or its whole directive. Its variables are the fields,
// and every line must fit it whole. Variables with nothing between them are one field.
//
// Up to three wrappers come off each line first: syslog (RFC 3164 and 5424), journalctl's
// short and JSON output, CRI files, Docker's json-file, and the prefixes and timestamps of
// "docker compose logs", "docker logs" and "kubectl logs". The report says if requests come
// from two of Compose's services, which may both have logged them. A container runtime
// splits a line at 16 KiB. The first piece is then read as a line cut short, and the others
// are unreadable.
//
// JSON has one object on each line, as Caddy, Traefik, Envoy, Kong, CloudFront, API
// Gateway, Azure Front Door and nginx write them. Convert an array with "jq -c '.[]'". Name
// a nested field with dots, and an array stands for its first element. A server's own
// messages are passed over: lines with a level but no address or key, and all of Caddy's
// but its access log.
//
// CSV may be separated by commas, semicolons, tabs or "|", and its columns may come in any
// order. Titles above the header, "sep=" lines, repeated headers and empty rows are passed
// over. With no header, the time is the column that holds one, and the key is the only
// column of addresses, or the only one left. Flags also take column numbers, from 1.
//
// # The simulator: fields
//
// The simulator uses the best of these names that a log has. Case and punctuation do not
// matter, except among the headers that Caddy, Traefik and Kong log, since any client can
// send X_Forwarded_For.
//
//   - Time: StartUTC, request_creation_time, msec, ts, timestamp, time_iso8601, time,
//     time_local, datetime, start_time, date, started_at, and in JSON requestTime if it is
//     no duration.
//   - Client: client_ip, ClientHost, request.client_ip, request.remote_ip, remote_addr, ip,
//     c-ip, downstream_remote_address. JSON and CSV go on to key, client, api_key, user_id,
//     user and properties.clientIp, but for a policy's ip only to those that say it is an
//     address. Other formats fall back on X-Forwarded-For.
//   - Path: RequestPath, request_uri, path, uri, url, cs-uri-stem, request.
//   - User-Agent: request.headers.User-Agent, request_User-Agent, http_user_agent,
//     cs(User-Agent), user_agent.
//   - Method: request.method, method, httpMethod, cs-method, request.
//   - Host: request.host, x-host-header, http_host, authority, host, vhost, cs(Host),
//     request.url.
//   - X-Forwarded-For: request.headers.X-Forwarded-For, http_x_forwarded_for,
//     x-forwarded-for, xff.
//
// A combined log has ip, user, time, request, method, status, bytes, referer, user_agent
// and perhaps host. nginx's names for them work too, except request_method. Asking for a
// field that a log lacks is an error that lists those it has. Among several files, one in a
// fixed format ignores a --time-field that it lacks.
//
// A request costs 1, unless --cost-field names a field, or CSV has a column named cost, or
// has three columns and no header with a number in the third. A cost is a whole number of 0
// or more, and is 1 where it is missing. "--cost-field bytes" tries a limit on bandwidth
// against a combined log, whose "-" is 0.
//
// A time may be in any of these forms, and its fraction is exact to the nanosecond:
//
//	1772618400.123              since the epoch, in s, ms, µs or ns, told by its size
//	2026-03-04T10:00:00.5Z      ISO 8601
//	04/Mar/2026:10:00:00 +0000  with a month's name, as also in March 4, 2026 10:00 AM
//	4.3.2026 10:00:00           with the year last, as also in 14/03/2026 10:00:00
//
// A zone is Z, UTC, GMT or an offset, and any other makes the line unreadable. A time of
// day is joined to the field date. In the hour that repeats when clocks go back, the
// reading nearer the line before is taken.
//
// Addresses, paths and headers become keys as they do in the proxy, and a client that is no
// address is kept as text. A key of field:NAME is compared byte for byte. Behind one proxy,
// "--ip-field x-forwarded-for" takes the last address of the list, and a line without one
// is unreadable. A forwarded list may have "+", "%20" or "\x20" for its spaces, and in
// Apache's and nginx's formats it may begin the line.
//
// # The simulator: policies
//
// A policy's ip is found through its trusted_proxies, and any attribute that is not a
// request's own comes from the field of its name. One in attribute_headers also comes from
// that header, unless the line's peer is not trusted. An attribute that a log has no field
// for is an error, unless "--attribute NAME=none" says that it is always absent.
//
// All counts start at zero, and a request that would wait is denied. A limit's allowed
// requests are those that were charged to it. Of several limits that refuse a request, the
// one with the longest wait has the denial. A request that a server would answer with 400
// is invalid, and neither allowed nor denied.
//
// The report's client is the first attribute of the first file's keys that says who asks,
// such as the tenant, or else the address. --key chooses another, and changes no decision
// of a file. Beside --rule, --compare or --suggest, clients are told by --key, and the
// first file's trusted_proxies and ipv6_prefix replace their flags.
//
// A suggestion alone takes a second pass, over a temporary file that holds no keys. The
// patterns of --generate are one client's calls, scaled to the first rule, whose limit
// cannot be 0 or unlimited:
//
//	steady  one and a half times the limit, evenly, for four periods
//	bursts  seven bursts of 80% of the limit, 7/12 of a period apart
//	edge    the limit in a window's last tenth, and again in the next one's first
//
// # The simulator: damaged input and order
//
// A line that cannot be read is counted and skipped, and the first five of a file are
// shown. That includes a line with two readings, as when a client's header imitates the
// fields around it. Blank lines and comments are not counted. A line that is cut short
// still counts if its time, key and cost are whole. HAProxy's must also reach its status or
// byte count, and those of w3c and --log-format their last field. A last cell of CSV that
// is cut but still looks whole cannot be noticed.
//
// These stop the run, with a message that names the cause:
//
//   - No line is readable, or none has a field that a flag asks for.
//   - Every value of the key is REDACTED, as Caddy logs Authorization and Cookie unless it
//     has log_credentials.
//   - The gzip data is cut short or damaged, or the file is zstd, xz, bzip2 or zip.
//   - A date such as 03/04/2026 comes before any that shows the order, or has a year of two
//     digits. Give --date-order.
//   - The first time lies in a repeated hour, or could be a spreadsheet's day number, from
//     40000 to 54999.
//   - A cost such as 1.000 could have thousands or decimals.
//   - Two columns share a wanted name.
//   - Under --trusted-proxy, the address that begins each line could be a virtual host or a
//     forwarded list. Give --log-format.
//
// Requests with the same time keep their order within a file, and go by file name between
// files. A line that trails those before it by more than the horizon is replayed only if
// nothing later has been. Otherwise it is late, and the report names a --horizon that would
// include it. A file's progress is the median time of 1,024 lines, so a few wild timestamps
// do not make the rest late.
//
// # The simulator: output
//
// The secret of the digests is derived from all the keys and times that were read. So the
// same requests give the same digests, and checking a guess at one key means guessing them
// all. An unreadable line is shown with "*" for each word but its addresses. Control
// characters are printed as escapes, and progress appears only on a terminal. --html writes
// the whole page or nothing. It never replaces an input, nor any other file with content
// unless that is named as HTML.
//
// --json prints one object, with times in UTC, and sends warnings to standard error:
//
//   - allowed and denied count the first policy's requests. requests, clients, start and
//     end say what was replayed.
//   - policies has each one's name, allowed, denied, clients_affected, most_denied, and
//     rules with the denials of each. For a file, rules is empty and invalid counts its
//     invalid requests. Each of its limits has name, allowed, denied, banned (which is part
//     of denied) and rules. One in shadow mode has shadow and would_deny, as do its rules.
//   - suggestion has rule, algorithm, limit, period_seconds, percent and clients_untouched.
//   - busiest has five seconds, each with time, requests, and denied for each policy.
//     timeline has step_seconds, and up to 600 points of the same form, without the empty
//     steps.
//   - inputs has each file's name, format, wrappers, time_field, key_fields, cost_field,
//     attributes, lines, requests, unreadable, too_long, late and problems.
//   - unreadable, late, horizon_seconds and notes say what the totals leave out, and what
//     looks doubtful.
//
// # The simulator: sizes
//
// No client is ever evicted, so memory grows with their number, and with further rules and
// policies. On a small machine, lower --max-clients, so that the run ends with a message
// before memory does. Past any of these the run ends with an error:
//
//   - 16,777,216 clients, with 1 GiB of keys. One limit of a policy holds from once to
//     twice --max-clients, whatever its max_keys. A share still forgets its least used keys
//     at max_keys, as it does live.
//   - 256 MiB for the requests in one period of a sliding-log suggestion.
//   - A horizon of 366 days, 1,000 files, 8 policies, 16 rules in one, and 4,096 bytes of
//     --log-format.
//   - 10,000 lines before the first in a known format.
//
// Lines that wait within the horizon take at most 64 MiB, at 3 to 8 bytes each, and more
// with costs or attributes. Beyond that the earliest are replayed early, and lines that
// this makes late are reported. A line is skipped if it is over 64 KiB, or its time is not
// from 1970 to 2199. A CSV row of over 32 lines, or JSON over 16 deep, is taken to be cut
// short.
package main
