//go:build purego || race || !linux || !amd64

package weir

// lookup is lookupGeneric in builds that have no assembly.
func lookup(tb *table, key string, long uint64) (tag uint64, e entry) {
	return lookupGeneric(tb, key, long)
}
