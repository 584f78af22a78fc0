// Package integration is the root of the tests and examples that need real
// servers or further libraries. Nothing in this module is for importing.
//
// Run the tests with -count=1. Some build cmd/weir or read docs/, and the test
// cache does not notice changes outside this module.
package integration
