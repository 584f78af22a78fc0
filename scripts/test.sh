#!/bin/sh
# Tests every module but Caddy's under the race detector, and the core packages without it.
. "$(dirname "$0")/lib.sh"

# On a fresh clone, compiling is half of the work. So go vet is left to lint.sh, the compiler
# collects garbage less often than the tests do, and gin is built without its MessagePack codec.
GOFLAGS="-vet=off '-toolexec=env GOGC=400' -tags=nomsgpack $(go env GOFLAGS)"
export GOFLAGS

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

# Without -v, go test calls a package "ok" even if it skipped every test.
skipped=
needs() {
	(PATH=$PATH:/usr/sbin && command -v "$1" >/dev/null) || skipped="$skipped
  $1: $2"
}
needs nginx "the tests behind nginx, in integration and cmd/weir-server"
needs traefik "the server's tests behind Traefik, in cmd/weir-server"
needs caddy "the server's tests behind Caddy, in cmd/weir-server"
needs haproxy "the proxy's tests behind HAProxy, in integration"
needs wrk "the tests under load, in integration and cmd/weir-server"
needs redis-server "the tests against Redis, in contrib/redislimit, cmd/weir-server, integration and bench"
needs valkey-server "the tests against Valkey, in contrib/redislimit and integration"
needs node "kvlimit's tests against Miniflare, in integration/kv"
[ -f integration/kv/node_modules/miniflare/package.json ] || skipped="$skipped
  miniflare: the tests in integration/kv; run 'npm ci --ignore-scripts' there"

# These run one goroutine at a time, which leaves the detector nothing to find. They
# depend on no timing, so they use the cores while other tests wait for their servers.
sequential="./internal/calendar ./internal/refmodel ./internal/simulate/accesslog ./internal/structure"
log=$(mktemp)
# shellcheck disable=SC2086 # a list of packages
(
	check . nice go test $sequential
	check . nice go test -tags purego ./internal/refmodel
	check . nice go test -tags weirhooks -run 'Parked|Interleave|NoHooks' .
	exit "$status"
) >"$log" 2>&1 &
background=$!
trap 'kill "$background" 2>/dev/null || true; rm -f "$log"' EXIT
trap 'exit 130' INT TERM

# concurrent PACKAGE... prints those of the root's packages that are not sequential.
concurrent() {
	# shellcheck disable=SC2086 # a list of packages
	go list "$@" | grep -vxF "$(go list $sequential)"
}

for dir in $(modules | grep -vxF .); do
	# A cached skip would outlast the program's absence.
	uncached=${skipped:+-count=1}
	# These tests build a command and read docs/, where the test cache does not notice changes.
	case $dir in ./integration | "$server_module") uncached=-count=1 ;; esac
	# shellcheck disable=SC2086 # each is one flag or none
	check "$dir" go test $race $uncached ./...
done
wait "$background" || status=1
cat "$log"

# shellcheck disable=SC2046,SC2086 # lists of flags and packages
check . go test $race ${skipped:+-count=1} $(concurrent ./...)
# The race detector changes timing, inlining and allocation.
for tags in "" purego; do
	# shellcheck disable=SC2046,SC2086 # lists of packages
	check . go test -tags "$tags" $(concurrent $core_packages)
done
# Under the detector, Redis gets only one stack of wrappers.
check contrib/redislimit go test -run EveryStack .
# Only without the detector does the built-in clock take the assembly.
check integration go test -run 'BuiltInClock|RealTime' ./linearize

if [ -n "$skipped" ]; then
	echo "SKIPPED, since these programs are missing:$skipped" >&2
	[ "${CI:-false}" = false ] || fail "CI must skip none of these tests"
fi
exit "$status"
