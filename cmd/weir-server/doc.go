// Weir-server applies a weir policy for gateways, and for services in any language.
//
// Usage:
//
//	weir-server [--policy FILE] [--envoy-config DIR] [flags]
//
// It has a JSON API, forward authentication for nginx, Traefik, Caddy and Envoy, and
// Envoy's rate limit service. Run "weir-server --help" for the flags. docs/server.md in the
// repository is the guide, and what follows are the details.
//
// The exit status is 0 on success, 2 for a mistake in the command line, and 1 for any other
// failure. A second SIGTERM cuts short the wait for calls under way. The store and the key
// for tickets change only with a restart.
//
// # Saving
//
// If the policy has no store, the counts are saved in the user's state directory, under a
// name that has the --http address. If they cannot be saved there, the server keeps them
// in memory, and refuses any rule or ban of a day or more.
//
// # Tickets
//
// A ticket lasts 15 minutes, and with a store in memory no longer than its process.
// Renewing one that has been settled gets 409. If it is never settled, its concurrency
// units lapse.
//
// Redis remembers each settled ticket for 17 to 34 minutes, in a few hundred bytes, so
// leave unsettled those that have nothing to correct or release. On Redis a share cannot
// have a concurrency rule, since each replica counts its shares by itself.
//
// While Redis is down, a replica settles and renews the requests that it has admitted
// meanwhile. It keeps other settlements, up to 64 MiB or about 150,000, and makes them
// afterwards unless another replica has. It drops and logs one that it cannot prove to be
// the first. That happens if the ticket is from before the outage and has expired
// meanwhile, or if the replica that admitted it is still away 15 minutes after Redis has
// returned.
//
// # Envoy's rules
//
// The directory has a YAML file for each domain. The counts are in the policy's store, and
// that file then needs no limits.
//
// Matching, unlimited, replaces, shadow_mode, share_threshold and a call's own limit work
// as in envoyproxy/ratelimit. So does a reload: a count stays when its limit changes, and
// starts afresh under another unit or algorithm. These differ:
//
//   - Envoy never says when a request ends, so a concurrency rule is an error.
//   - A denied call charges nothing. The exception is a descriptor that is over its limit
//     and has its own hits_addend, which is a cost reported late. That becomes debt, of at
//     most one capacity, and a cost of 0 is refused only in debt.
//   - The flag is_negative_hits refunds, except under a sliding log, where it is an error.
//   - A bad call gets INVALID_ARGUMENT, or 400. A value that is not UTF-8 is still counted,
//     so a client cannot fail the call with one.
//   - The setting quota_mode is an error. The server sends no headers or metadata of its
//     own, reads no environment variables, and does not import that service's counts.
//
// # Metrics
//
// Besides each limit's, there are weir_server_reload_failed and
// weir_server_bad_requests_total. Envoy's limits are named by their domain, keys and
// period, and no label holds a value. gRPC health needs no token, and stays up without
// Redis.
//
// # Sizes
//
// These are the most that the server takes:
//
//   - 64 KiB in a body or in a request's headers, and 1 MiB in a gRPC message.
//   - 64 attributes or costs, with 4,096 bytes in a name or a value.
//   - 24 KiB in the keys of all the limits that a request matches.
//   - 64 descriptors in a call, 16 entries in one, and 65,536 bytes in a key or a value.
//   - 1,000 of Envoy's files, with 8 MiB and 100,000 list items.
//   - 400 different lists of keys with a period or algorithm in those files, and 200 in
//     calls' own limits.
//   - 10,000 fields in a YAML mapping.
//   - 16,384 connections to each address.
package main
