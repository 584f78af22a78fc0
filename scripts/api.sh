#!/bin/sh
# Fails if the work tree's exported API is incompatible with the release's. A break is
# accepted if CHANGELOG.md names it, or if the release's docs never showed the name.
. "$(dirname "$0")/lib.sh"

release=df038b7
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

# judge NAME WORD CHANGE accepts a break, or reports it. NAME is what the changelog must
# hold in backquotes. It is a full name, so that a step which speaks of `Settle` for another
# reason excuses nothing. WORD is the part of it that the docs would show.
judge() {
	if grep -qF "\`$1\`" CHANGELOG.md; then
		echo "accepted, as CHANGELOG.md names $1: $3"
	elif grep -rqwF -e "$2" "$tmp/release/README.md" "$tmp/release/docs"; then
		fail "$3
The docs of $release show $2. Undo the change, or add an upgrade step to CHANGELOG.md that names \`$1\`."
	else
		echo "accepted, as the docs of $release never show $2: $3"
	fi
}

# judge_change PACKAGE CHANGE judges one line of apidiff's, such as "(*Limiter).Take: removed".
judge_change() {
	# A method that U has from an embedded T is reported as "(*T).M, method set of *U".
	name=$(echo "${2%%: *}" | sed -E 's/^.*\.([^.]+), method set of (.*)$/\2.\1/; s/\[[^]]*\]//g; s/[(*)]//g')
	# A method that is added to an interface is new, so it is the interface that breaks.
	case $2 in
	*": added" | *": added unexported method") name=${name%.*} ;;
	esac
	judge "${1##*/}.$name" "${name##*.}" "$1: $2"
}

# The release's lists are the ones to follow, so that a removal is noticed.
for dir in $(cd "$tmp/release" && published_modules); do
	old=$(importable "$tmp/release/$dir")
	new=
	if [ -f "$dir/go.mod" ] && ! new=$(importable "$dir"); then
		fail "$dir does not compile"
		continue
	fi
	for package in $old; do
		echo "== $package"
		if ! echo "$new" | grep -qxF "$package"; then
			judge "$package" "${package##*/}" "$package can no longer be imported"
			continue
		fi
		(cd "$tmp/release/$dir" && "$tmp/apidiff" -w "$tmp/old" "$package")
		# apidiff exits with 0 whatever it finds.
		(cd "$dir" && "$tmp/apidiff" -incompatible "$tmp/old" "$package") >"$tmp/changes"
		while read -r change; do
			judge_change "$package" "${change#- }"
		done <"$tmp/changes"
	done
done
exit "$status"
