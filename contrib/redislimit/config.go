package redislimit

import (
	"errors"
	"fmt"

	"github.com/weir/weir"
)

const maxPrefixLen = 256

// Config describes a [Limiter]. Rules and Prefix are required.
type Config struct {
	// Rules must all let a call pass. Beyond the range that [weir.Rule] states,
	// a window's period must be whole microseconds and a burst at most 10^15.
	Rules []weir.Rule
	// Prefix starts the name of every stored key, and is at most 256 bytes. It is all
	// that keeps two limiters apart, so give each its own, and the same on every node.
	// A hash tag in it would put all keys in one Cluster slot.
	Prefix string
	// MigrateFrom is for a limiter that had another Prefix, or shared one, when it stored
	// layout 1. Set it to the old prefix, which was "weir" by default. A key then starts
	// with its block and with the usage of the rules that this limiter had, and what is
	// stored there stays for the other limiters. That usage is found by the rules, so do not
	// rename one, or change an unnamed one's numbers, until the old keys have expired.
	// Without MigrateFrom, a key is moved from layout 1 under Prefix itself.
	MigrateFrom string
	// DisableMigration ignores whatever is stored in layout 1, so that keys' text is never
	// sent to the server. Without it, a limiter's first call starts a SCAN, and the text is
	// sent only while there are such keys, or if the servers cannot be searched.
	DisableMigration bool
	// Clock supplies the time in place of the server, for tests and for servers
	// that refuse TIME in scripts. Nodes' clocks must then agree.
	// Set it on all nodes or none, since a node that runs ahead refills everyone's budget
	// early.
	Clock weir.Clock
	// DisableBatching sends each call as a script call of its own. Set it behind
	// a sharding proxy that routes a script by its first key alone.
	DisableBatching bool
	// AllowEviction accepts a server that evicts keys when it is full, which renews their
	// quotas. Without it, a rule whose period is a day or more, other than a concurrency
	// rule, is an error on such a server: from [Dial] if it can tell, and otherwise from
	// each call until the server is corrected. Siblings inherit it.
	// Calls succeed again a second or two after that. A setting that cannot be read is
	// accepted.
	AllowEviction bool
	// LazyConnect makes [Dial] succeed without a server. Calls fail until there is
	// one. The other constructors ignore it.
	//
	// Their error gives the reason, which may be a wrong password. Calls prompt new attempts,
	// at most two a second, and wait only during an attempt's first second.
	LazyConnect bool
}

// Validate reports the first setting that is out of range.
func (c Config) Validate() error {
	if err := validateRules(c.Rules); err != nil {
		return err
	}
	switch {
	case c.Prefix == "":
		return errors.New(`redislimit: Prefix is empty; give each limiter its own, such as "api", or "weir" to keep what it stored without one (if several had none, set MigrateFrom to "weir" instead)`)
	case len(c.Prefix) > maxPrefixLen:
		return fmt.Errorf("redislimit: Prefix is %d bytes long; use at most %d", len(c.Prefix), maxPrefixLen)
	case len(c.MigrateFrom) > maxPrefixLen:
		return fmt.Errorf("redislimit: MigrateFrom is %d bytes long; a prefix has at most %d", len(c.MigrateFrom), maxPrefixLen)
	case c.MigrateFrom != "" && c.DisableMigration:
		return fmt.Errorf("redislimit: MigrateFrom is %q, but DisableMigration is set; remove one", c.MigrateFrom)
	}
	return nil
}
