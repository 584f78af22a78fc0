#!/bin/sh
# Checks formatting, go.mod files, go vet and golangci-lint in every module but Caddy's.
. "$(dirname "$0")/lib.sh"

unformatted=$(gofmt -l .) || fail "gofmt cannot parse the source"
[ -z "$unformatted" ] || fail "run gofmt -w on: $unformatted"

direct=$(go list -m -f '{{if not (or .Main .Indirect)}}{{.Path}}{{end}}' all)
for dependency in $direct; do
	case $dependency in
	github.com/cespare/xxhash/v2 | golang.org/x/sync | github.com/stretchr/testify) ;;
	*) fail "the root module requires $dependency; move the code that needs it to a nested module" ;;
	esac
done
if grep -q '^replace' go.mod; then
	fail "the root go.mod has a replace directive, which go install refuses"
fi

for dir in $(modules); do
	lint "$dir"
done
check . go vet -tags purego . ./internal/...
check . go vet -tags weirhooks . ./internal/hook
check . golangci run --build-tags weirhooks . ./internal/hook
exit "$status"
