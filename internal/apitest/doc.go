// Package apitest has no code. Its tests use package weir through its exported API.
package apitest
