#!/bin/sh
# Installs and imports HEAD as a user would, from a local git URL.
. "$(dirname "$0")/lib.sh"

commit=$(git rev-parse HEAD)
tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT
trap 'exit 130' INT TERM

# The go command finds only commits that are on a branch, and HEAD may be detached.
git clone --quiet --bare . "$tmp/weir.git"
git --git-dir="$tmp/weir.git" update-ref refs/heads/install-check "$commit"

export GIT_CONFIG_COUNT=1
export GIT_CONFIG_KEY_0="url.file://$tmp/weir.git.insteadOf"
export GIT_CONFIG_VALUE_0="https://$root_module"
export GOPRIVATE="${root_module%/*}" GONOPROXY="${root_module%/*}" GONOSUMDB="${root_module%/*}"

# weir comes from git into an empty cache. The usual cache serves the rest, and
# -trimpath lets their compiled packages be reused from run to run.
GOPROXY="file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)"
GOFLAGS="$(go env GOFLAGS) -modcacherw -trimpath"
export GOPROXY GOFLAGS GOMODCACHE="$tmp/mod" GOBIN="$tmp/bin"

# new_consumer starts an empty module in $consumer.
new_consumer() {
	consumer=$(mktemp -d "$tmp/consumer.XXXXXX")
	(cd "$consumer" && go mod init example.com/consumer 2>/dev/null)
}

check "$tmp" go install "$root_module/cmd/weir@$commit"
check "$tmp" "$GOBIN/weir" --help

new_consumer
cp scripts/testdata/consumer.go "$consumer"
check "$consumer" go get "$root_module@$commit"
check "$consumer" go run .

# A consumer ignores replace directives, so each module is built against the
# version of the root that its go.mod names.
for dir in $(git ls-tree -r --name-only HEAD contrib | sed -n 's|^\(contrib/[^/]*\)/go\.mod$|\1|p'); do
	new_consumer
	echo "== $dir"
	(cd "$consumer" && go get "$root_module/$dir/...@$commit" && go build "$root_module/$dir/...") ||
		fail "$dir cannot be imported; if it requires too old a version of weir, run make pin and commit"
done
exit "$status"
