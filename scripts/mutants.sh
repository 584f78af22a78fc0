#!/bin/sh
# Breaks the lock-free protocol on purpose, and requires the tests to notice.
. "$(dirname "$0")/lib.sh"

# shellcheck disable=SC2086 # a list of names
go run ./scripts/mutants ${MUTANTS:-}
