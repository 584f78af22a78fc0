//go:build weirhooks

package hook

import "sync/atomic"

// Func is called, if set, at every point by the goroutine that reaches it.
var Func atomic.Pointer[func(Point)]

// At calls Func, if it is set.
func At(p Point) {
	if f := Func.Load(); f != nil {
		(*f)(p)
	}
}
