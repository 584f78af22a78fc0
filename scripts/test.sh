#!/bin/sh
# Tests every module under the race detector, then the root package without it.
. "$(dirname "$0")/lib.sh"

race=-race
if ! why=$(go build -race runtime/race 2>&1); then
	echo "$why" >&2
	echo "The race detector is unavailable: it needs a C compiler and a supported platform." >&2
	if [ "${CI:-false}" != false ]; then
		fail "CI must run the race detector"
		exit "$status"
	fi
	echo "Testing without it." >&2
	race=
	export CGO_ENABLED=0
fi

for dir in $(modules); do
	check "$dir" go test $race ./...
done
# The race detector changes timing, inlining and allocation.
check . go test .
check . go test -tags purego .
# These run one goroutine at a time, which leaves the detector nothing to find.
check . go test -tags weirhooks -run 'Parked|Interleave|NoHooks' .
exit "$status"
