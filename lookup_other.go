//go:build purego || race || !linux || !amd64

package weir

// In builds that have no assembly, the lookups are the portable ones.

func lookup(tb *table, key string) entry { return lookupGeneric(tb, key) }

func lookupID(tb *table, id uint64) (_ uint64, e entry) { return lookupIDGeneric(tb, id) }

func lookupAt(tb *table, key *string, ticks *uint64) entry { return lookupAtGeneric(tb, key, ticks) }
