#!/bin/sh
# Runs the core packages' short tests on linux/arm64 and linux/386.
. "$(dirname "$0")/lib.sh"

tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT
trap 'exit 130' INT TERM

skipped=
for target in arm64:qemu-aarch64 386:qemu-i386; do
	arch=${target%:*} emulator=${target#*:}
	probe=$tmp/$arch.test
	# shellcheck disable=SC2086 # a list of packages
	if ! CGO_ENABLED=0 GOOS=linux GOARCH=$arch go test -c -o "$probe" ./internal/arith; then
		fail "the tests do not compile for linux/$arch"
	elif "$probe" -test.list '^$' >/dev/null 2>&1; then
		check . env CGO_ENABLED=0 GOARCH="$arch" go test -short $core_packages
	elif command -v "$emulator" >/dev/null; then
		check . env CGO_ENABLED=0 GOOS=linux GOARCH="$arch" go test -exec "$emulator" -short $core_packages
	else
		skipped="$skipped
  $emulator: the tests on linux/$arch; Debian's qemu-user has it"
	fi
done

if [ -n "$skipped" ]; then
	echo "SKIPPED, since these programs are missing:$skipped" >&2
	[ "${CI:-false}" = false ] || fail "CI must skip none of these tests"
fi
exit "$status"
