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
# The server has no code of its own for any platform, and its libraries take minutes to compile.
check "$server_module" env CGO_ENABLED=0 GOOS=windows GOARCH=arm64 go build ./...
exit "$status"
