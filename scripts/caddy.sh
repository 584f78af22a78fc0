#!/bin/sh
# Tests and lints the Caddy module.
. "$(dirname "$0")/lib.sh"

# With -trimpath, install-check finds Caddy compiled already.
GOFLAGS="$(go env GOFLAGS) -trimpath"
export GOFLAGS

# The tests build Caddy and read docs/, which the test cache does not notice. Building it
# first keeps that out of their time limit.
check "$caddy_module" go build -o /dev/null ./cmd/caddy
check "$caddy_module" go test -count=1 ./...
lint "$caddy_module"
exit "$status"
