#!/bin/sh
# Floods a limiter with keys, on few threads and then on many, and runs the
# stress tests for STRESSTIME each.
. "$(dirname "$0")/lib.sh"

for threads in 2 64; do
	check . env GOMAXPROCS="$threads" go run ./internal/cmd/soak
	check . env GOMAXPROCS="$threads" go test -count=1 -timeout=0 -run '^TestStress' . -stress="${STRESSTIME:-10s}"
done
exit "$status"
