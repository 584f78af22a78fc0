// Package monitor shows what a limiter is doing. A [Monitor] wraps any
// [weir.Backend]: it counts calls by rule and outcome, keeps the most-denied
// keys in fixed memory, logs denials at a bounded rate, and in shadow mode lets
// through what the rules would deny. [Handler] serves its figures as a page and
// as JSON; the modules contrib/promlimit and contrib/otellimit export them.
//
// A key that is not an address may be a credential, so it appears as a digest unless
// [Config].ShowKeys is set. The page can look a key up.
//
// # What is counted
//
// Each take or wait counts once, whatever its cost, under the rule that its
// Decision describes. A peek does not count.
//
// Inside [weir.TakeAll] a Monitor sees only its own claim. If the request is denied, each
// claim that refuses counts a denial, and the others count nothing.
//
// A reservation counts under the first rule, and a release under a concurrency rule counts
// as a refund. Errors do not include callers who have hung up. Counts outlive SetRules.
package monitor
