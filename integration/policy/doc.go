// Package policy tests package policy with what the root module cannot import: YAML, and Redis.
package policy
