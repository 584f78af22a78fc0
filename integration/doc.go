// Package integration is the root of the tests and examples that need real
// servers or further libraries. Nothing in this module is for importing.
package integration
