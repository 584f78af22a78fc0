#!/bin/sh
# Builds the published modules for other platforms. Vetting compiles their tests.
. "$(dirname "$0")/lib.sh"

for target in linux/arm64 linux/386 darwin/arm64 windows/amd64; do
	for dir in $(published_modules); do
		for verb in build vet; do
			check "$dir" env CGO_ENABLED=0 GOOS="${target%/*}" GOARCH="${target#*/}" go "$verb" ./...
		done
	done
done
exit "$status"
