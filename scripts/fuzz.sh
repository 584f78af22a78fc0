#!/bin/sh
# Runs every fuzz target of every module for FUZZTIME.
. "$(dirname "$0")/lib.sh"

found=
for dir in $(modules); do
	# go test prints a package's targets, then a line that names the package.
	list=$(enter "$dir" && go test -list '^Fuzz' ./...) || fail "$dir: cannot list its fuzz targets: $list"
	for target in $(echo "$list" | awk '/^Fuzz/ { names[++n] = $1 } /^ok/ { for (; n > 0; n--) print $2 ":" names[n] }'); do
		found=yes
		check "$dir" go test -run '^$' -fuzz "^${target#*:}\$" -fuzztime "${FUZZTIME:-1m}" -fuzzminimizetime 20x "${target%:*}"
	done
done
[ -n "$found" ] || fail "found no fuzz target"
exit "$status"
