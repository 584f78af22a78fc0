// Package typednil finds the nil that an interface can hide from == nil.
package typednil

import "reflect"

// Is reports whether v is a nil pointer or a nil function.
func Is(v reflect.Value) bool {
	return (v.Kind() == reflect.Pointer || v.Kind() == reflect.Func) && v.IsNil()
}
