#!/bin/sh
# Fails if the work tree's exported API is incompatible with the release's.
. "$(dirname "$0")/lib.sh"

release=b7c3f85
apidiff_version=v0.0.0-20261121134650-e1094eeca1b5

if ! git cat-file -e "$release^{commit}" 2>/dev/null; then
	fail "the release $release is not in this clone; fetch the history, as with git fetch --unshallow"
	exit "$status"
fi

tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT
trap 'exit 130' INT TERM
GOBIN=$tmp go install "golang.org/x/exp/cmd/apidiff@$apidiff_version"
mkdir "$tmp/release"
git archive -o "$tmp/release.tar" "$release"
tar -xf "$tmp/release.tar" -C "$tmp/release"

# -trimpath lets the release's compiled packages be reused from run to run.
GOFLAGS="$(go env GOFLAGS) -trimpath"
export GOFLAGS

# importable DIR prints the packages of a module that are neither commands,
# internal, nor made of tests alone. It fails if one does not compile.
importable() {
	go -C "$1" list -export -f '{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}' ./... >"$tmp/list" &&
		sed -E '\,/internal(/|$),d' "$tmp/list"
}

# The release's lists are the ones to follow, so that a removal is noticed.
for dir in $(cd "$tmp/release" && published_modules); do
	if [ ! -f "$dir/go.mod" ]; then
		fail "the module in $dir was in $release and is gone"
		continue
	fi
	old=$(importable "$tmp/release/$dir")
	if ! new=$(importable "$dir"); then
		fail "$dir does not compile"
		continue
	fi
	for package in $old; do
		echo "== $package"
		if ! echo "$new" | grep -qxF "$package"; then
			fail "$package was in $release and can no longer be imported"
			continue
		fi
		(cd "$tmp/release/$dir" && "$tmp/apidiff" -w "$tmp/old" "$package")
		# apidiff exits with 0 whatever it finds.
		changes=$(cd "$dir" && "$tmp/apidiff" -incompatible "$tmp/old" "$package")
		[ -z "$changes" ] || fail "$package is incompatible with $release:
$changes"
	done
done
exit "$status"
