// Package outage tests a guarded Redis limiter while its real server fails.
package outage
