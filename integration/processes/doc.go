// Package processes tests that separate processes share one limit.
package processes
