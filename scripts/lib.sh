# shellcheck shell=sh
# Shared by the scripts beside it. Leaves the caller at the repository's root.
set -eu
cd "$(dirname "$0")/.."

# Each module must stand on its own go.mod.
export GOWORK=off

root_module=github.com/weir/weir
# The root package, and those that hold its parts and its other tests.
core_packages=". ./internal/apitest ./internal/arith ./internal/keyhash ./internal/refmodel ./internal/slots ./internal/snapshot ./internal/tsc"
status=0

# modules prints the directory of every module, the root first.
modules() {
	find . \( -name '.?*' -o -name '_*' -o -name testdata -o -name node_modules \) -prune -o -name go.mod -print |
		sed 's|/go\.mod$||' | LC_ALL=C sort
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
