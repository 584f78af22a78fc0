// Package typednil finds the nil that an interface can hide from == nil.
package typednil

import "reflect"

// Is reports whether v is a nil pointer or a nil function.
func Is(v reflect.Value) bool {
	return (v.Kind() == reflect.Pointer || v.Kind() == reflect.Func) && v.IsNil()
}

// Describe returns the words for a nil in an error message: "nil" if v comes
// from a nil interface, and for example "a nil *fleet.Guard" if [Is] reports it.
// For any other value it returns "".
func Describe(v reflect.Value) string {
	switch {
	case !v.IsValid():
		return "nil"
	case Is(v):
		return "a nil " + v.Type().String()
	}
	return ""
}
