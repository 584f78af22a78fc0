#!/bin/sh
# Sets every nested module's requirements on weir modules to the pseudo-version of HEAD.
. "$(dirname "$0")/lib.sh"

stamp=$(TZ=UTC0 git log -1 --no-show-signature --date=format-local:%Y%m%d%H%M%S --format=%cd)
version=v0.0.0-$stamp-$(git rev-parse HEAD | cut -c1-12)

for dir in $(all_modules); do
	required=$(sed -nE "/=>/d; s,^(require)?[[:space:]]+($root_module(/[^ ]+)?) v.*,\2,p" "$dir/go.mod")
	for module in $required; do
		if git cat-file -e "HEAD:.${module#"$root_module"}/go.mod" 2>/dev/null; then
			check "$dir" go mod edit -require "$module@$version"
		else
			fail "$dir requires $module, which is not in HEAD; commit it first"
		fi
	done
done

# With no replace directive, the server's go.sum has the hashes of those versions.
fetch_from_head
check "$server_module" go mod tidy
exit "$status"
