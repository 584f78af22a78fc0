# shellcheck shell=sh
# Shared by the scripts beside it. Leaves the caller at the repository's root.
set -eu
cd "$(dirname "$0")/.."

# Each module must stand on its own go.mod.
export GOWORK=off

root_module=github.com/weir/weir
# The root package, and those that hold its parts and its other tests.
core_packages=". ./internal/apitest ./internal/arith ./internal/keyhash ./internal/refmodel ./internal/slots ./internal/snapshot ./internal/tsc ./fair ./policy"
# Caddy takes minutes to compile, so its module has a script of its own.
caddy_module=./contrib/caddylimit
golangci_version=2.15.0
status=0

# all_modules prints the directory of every module, the root first.
all_modules() {
	find . \( -name '.?*' -o -name '_*' -o -name testdata -o -name node_modules \) -prune -o -name go.mod -print |
		sed 's|/go\.mod$||' | LC_ALL=C sort
}

# modules prints all but Caddy's.
modules() {
	all_modules | grep -vxF "$caddy_module"
}

# published_modules prints those of them that users import.
published_modules() {
	modules | grep -E '^\.(/contrib/.*)?$'
}

# fail MESSAGE reports a failure and goes on. Scripts end with `exit "$status"`.
fail() {
	echo "FAIL: $*" >&2
	status=1
}

# check DIR COMMAND... runs a command in a directory and reports its failure.
check() {
	check_dir=$1
	shift
	echo "== $check_dir: $*"
	(cd "$check_dir" && "$@") || fail "$check_dir: $*"
}

golangci() {
	if [ "$(golangci-lint version --short 2>/dev/null)" = "$golangci_version" ]; then
		golangci-lint "$@"
	else
		# The caller's GOFLAGS are for the code to lint. The linter is compiled once, without.
		GOFLAGS='' go run -exec "env 'GOFLAGS=${GOFLAGS:-}'" "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$golangci_version" "$@"
	fi
}

# lint DIR checks a module's go.mod, and runs go vet and golangci-lint on it.
lint() {
	check "$1" go mod tidy -diff
	check "$1" go vet ./...
	check "$1" golangci run ./...
}
