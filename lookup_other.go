//go:build purego || race || !linux || !amd64

package weir

func glance(l *table, key string, long uint64) (tag uint64, p spot) {
	return glanceInGo(l, key, long)
}
