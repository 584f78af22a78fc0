//go:build purego || race || !linux || !amd64

package weir

func glance(l *Limiter, key string, long uint64) (tag uint64, p spot) {
	return glanceInGo(l, key, long)
}
