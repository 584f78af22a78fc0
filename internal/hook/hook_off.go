//go:build !weirhooks

package hook

// At does nothing in this build.
func At(Point) {}
