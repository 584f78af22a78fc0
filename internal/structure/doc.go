// Package structure has no code. Its tests check how the root package is built:
// what the compiler inlines, and which of its files may use which.
package structure
