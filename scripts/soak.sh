#!/bin/sh
# Floods a limiter with keys, on few threads and then on many.
. "$(dirname "$0")/lib.sh"

for threads in 2 64; do
	check . env GOMAXPROCS="$threads" go run ./internal/soak
done
exit "$status"
