// Package caddylimit is weir as a module of the Caddy web server: the handler
// http.handlers.weir, and the Caddyfile directive weir. Import it for its effect, or build
// Caddy with this module's cmd/caddy.
//
//	weir {
//		zone api {
//			key {client_ip}
//			rule "10/s burst 20"
//		}
//	}
//
// docs/caddy.md in the repository is the guide. [Handler], [Zone] and [Redis] describe the
// JSON form, and what follows are the details.
//
// # Zones
//
// The directive takes a matcher, runs before basic_auth, and holds up to 32 zones. "caddy
// validate" names the line of a mistake, or the zone if it is in a matcher's value.
//
// Zones of one name must have the same rules, plans, weights, shadow, max_keys and redis,
// and all have a share or none. A request that meets one zone twice under one key pays the
// higher cost once. An unnamed rule takes the zone's name, with its period if there are
// several or the zone is on Redis, as in "api-day".
//
// A cost that is neither empty nor a whole number gets 400. Each zone keeps to its own
// wait, so a request that also exceeds a zone with no wait is denied at once. A leaky
// bucket paces requests only if its own zone waits. Under a concurrency rule a request,
// stream or WebSocket keeps its place for as long as it runs, across reloads too.
//
// A share needs a bucket or a concurrency rule, and cannot have plans or a ban. Quote a
// plan's rule if it has spaces.
//
// # Keys
//
//   - An unknown placeholder in a key or a plan is logged once. {http.auth.user.id} is
//     unknown until basic_auth has run, so put both in a route.
//   - A key that has no more than the host, path, URI, method, scheme, port or User-Agent
//     is shared by clients, so it is never banned.
//   - A repeated header counts by its first value, unless it is X-Forwarded-For or another
//     list of hops, or comes by way of vars or map.
//   - A query parameter with two different values gets 400.
//   - A host's case and final dot, a path's "//" and "..", the port in {remote}, and the
//     case of the scheme in Authorization make no difference. A path's case does.
//   - HTTP/3 early data has an unverified address, so it may spend only the first half of
//     that address's budget. In place of a denial it gets 425, which has the client send it
//     again, or 429 if it is banned already. It never earns a ban.
//   - Write a literal brace as \{.
//
// Behind other proxies, set trusted_proxies_strict to have Caddy's own matchers and logs
// find the same client as a key does.
//
// # Denials
//
// A denial has no body unless handle_errors writes one. Its event, rate_limit_exceeded, has
// the fields zone, wait and remote_ip. It is logged as "rate limit exceeded" with the same
// three, by the logger http.handlers.rate_limit. An address gets 100 such lines at once and
// then ten a second, and a directive 1,000 a second. Each zone also logs a sample of its
// denials with the rule and the key, in shadow mode too. A zone that is in several
// directives takes log_key from the first.
//
// # Reloads and files
//
// New rules, plans and weights apply once a reload has succeeded. A change to max_keys or
// sweep_interval waits for a restart. Counts do not move between memory and Redis, and a
// change to the redis settings starts the local fallback afresh. What the old one has yet
// to send still goes to its server, if that answers within an hour.
//
// A zone is saved as weir/NAME.snapshot in Caddy's data directory. Of a concurrency rule
// only bans are saved, in NAME.bans. NAME is percent-encoded, or is the name's SHA-256 if
// that would take over 200 bytes. A save that fails is logged.
//
// If the data directory cannot be entered or written, that of "storage file_system" is
// used, and stays in use while its snapshot is the newer. Caddy does not start if it can
// enter neither, if another process has locked a zone's file, or if the file is damaged.
// "caddy validate" neither writes nor locks.
//
// # Redis
//
// One atomic call charges all of a request's zones, unless one is in shadow mode or the
// server is a Cluster. In an outage, the journal takes at most 64 MiB for a zone's rate
// limits, and as much for its concurrency rule. What has to be dropped is logged, and
// counted in weir_journal_dropped_total.
//
// At exit, Caddy cancels the requests that still hold units of a concurrency rule, and
// waits up to 3 s for them to be released. It then sends what it can of each journal, and
// logs how much is lost.
//
// # Admin routes
//
// GET /weir/zones gives each zone's counts and most-denied keys, as JSON with ?format=json.
// A reload keeps them, unless it changes the zone's log_key, its redis, the kinds of its
// rules, or whether it has a share.
//
// GET /weir/zones/NAME?key=KEY says whether the key is banned, and gives each rule's limit,
// remaining, retry_after and reset_after. The times are in seconds, and the numbers are
// null if they are unlimited. Add plan=NAME for a plan's numbers. For a key that an address
// has joined, give client=ADDRESS, and the key too unless its placeholders were all empty.
//
// DELETE does the same after it has reset the key. Both are 502 while Redis is down. The
// reset then holds on this instance, and is sent later unless the key has been written
// there since.
//
// Caddy logs a query. So send a key that is a credential as a form in the body, with POST
// in place of GET.
//
// In the metrics a zone is the label limiter. A concurrency rule beside other rules is
// "NAME (concurrent)".
//
// # Further differences from caddy-ratelimit
//
//   - The setting storage is ignored, since it served only distributed.
//   - A denial has Cache-Control: no-store, and {http.error.message} names the zone. If
//     several zones deny a request, the one with the longest wait is named.
//   - Both prefixes also apply to an address inside a longer key.
//   - Keys follow the rules above, and a "{" that is never closed is an error.
//   - Zones hold at most max_keys keys, and the log is bounded.
package caddylimit
