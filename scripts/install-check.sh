#!/bin/sh
# Installs and imports HEAD as a user would, from a local git URL.
. "$(dirname "$0")/lib.sh"

fetch_from_head

# new_consumer starts an empty module in $consumer.
new_consumer() {
	consumer=$(mktemp -d "$tmp/consumer.XXXXXX")
	(cd "$consumer" && go mod init example.com/consumer 2>/dev/null)
}

check "$tmp" go install "$root_module/cmd/weir@$commit"
check "$tmp" "$GOBIN/weir" --help

# serves_example starts the installed server on its example's policy, and takes a ticket from it.
serves_example() {
	STATE_DIRECTORY=$tmp "$GOBIN/weir-server" --policy "$GOMODCACHE/$root_module"/cmd/weir-server@*/example/policy.yaml --http 127.0.0.1:0 2>server.log &
	server=$!
	while kill -0 "$server" && ! address=$(grep -oE '127\.0\.0\.1:[0-9]+' server.log); do sleep 0.1; done
	answer=$(curl -sS --noproxy '*' --max-time 30 -d '{"attributes": {"tenant": "acme", "tokens": "900"}}' "http://${address:-}/v1/take") || true
	kill "$server" && wait "$server"
	stopped=$?
	cat server.log
	[ "$stopped" = 0 ] && echo "$answer" | grep -F '{"allowed":true,"ticket":"'
}

check "$tmp" go install "$root_module/cmd/weir-server@$commit"
check "$tmp" serves_example
check "$server_module" go mod tidy -diff
# The installed server has the pinned code, so that must be the code that has been tested.
pinned=$(sed -nE "s,^[[:space:]]+$root_module v.*-([0-9a-f]{12})$,\1,p" "$server_module/go.mod")
git diff --stat --exit-code "$pinned" HEAD -- '*.go' '*.s' '*.lua' ':!*_test.go' ':!cmd' ':!bench' ':!integration' ":!$caddy_module" ||
	fail "$server_module requires a version of weir from before these changes; run make pin and commit"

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
