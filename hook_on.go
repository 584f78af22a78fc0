//go:build weirhooks

package weir

import "sync/atomic"

// onHook, if set, is called at every point by the goroutine that reaches it.
var onHook atomic.Pointer[func(point)]

func hook(p point) {
	if f := onHook.Load(); f != nil {
		(*f)(p)
	}
}
