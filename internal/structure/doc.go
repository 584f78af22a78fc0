// Package structure has no code. Its test checks what the compiler inlines into the
// root package's fast path.
package structure
