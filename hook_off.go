//go:build !weirhooks

package weir

func hook(point) {}
