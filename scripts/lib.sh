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
# The server's go.mod has no replace directive, so that it can be installed. Its go.work has those.
server_module=./cmd/weir-server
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

# enter DIR goes to a module's directory. Call it in a subshell.
enter() {
	cd "$1" || return
	[ "$1" != "$server_module" ] || GOWORK=$PWD/go.work
}

# check DIR COMMAND... runs a command in a directory and reports its failure.
check() {
	check_dir=$1
	shift
	echo "== $check_dir: $*"
	(enter "$check_dir" && "$@") || fail "$check_dir: $*"
}

# fetch_from_head makes the go command fetch weir from a copy of this repository, as it would
# from a git URL. It sets commit to HEAD, and tmp to a directory that lasts as long as the script.
fetch_from_head() {
	commit=$(git rev-parse HEAD)
	tmp=$(mktemp -d)
	trap 'rm -rf "$tmp"' EXIT
	trap 'exit 130' INT TERM

	# The go command finds only commits that are on a branch, and HEAD may be detached.
	git clone --quiet --bare . "$tmp/weir.git"
	git --git-dir="$tmp/weir.git" update-ref refs/heads/fetched "$commit"

	export GIT_CONFIG_COUNT=1
	export GIT_CONFIG_KEY_0="url.file://$tmp/weir.git.insteadOf"
	export GIT_CONFIG_VALUE_0="https://$root_module"
	export GOPRIVATE="${root_module%/*}" GONOPROXY="${root_module%/*}" GONOSUMDB="${root_module%/*}"

	# weir comes from git into an empty cache. The usual cache serves the rest, and
	# -trimpath lets their compiled packages be reused from run to run.
	GOPROXY="file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)"
	GOFLAGS="$(go env GOFLAGS) -modcacherw -trimpath"
	export GOPROXY GOFLAGS GOMODCACHE="$tmp/mod" GOBIN="$tmp/bin"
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
	# Tidying the server's takes the pinned versions, so install-check.sh does that.
	[ "$1" = "$server_module" ] || check "$1" go mod tidy -diff
	check "$1" go vet ./...
	check "$1" golangci run ./...
}
