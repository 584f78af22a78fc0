// Package configuration holds examples that decode rules from files, flags and
// the environment.
package configuration
