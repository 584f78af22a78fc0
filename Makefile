# docs/internals/development.md describes the targets and their variables.

LISTEN ?= 127.0.0.1:8080
RULE ?= 5/s burst 10

.PHONY: test run server caddy lint api cross cross-test bench figures install-check pin mutants fuzz soak

test caddy lint api cross cross-test bench figures install-check pin mutants fuzz soak:
	@sh scripts/$@.sh

run:
	go run ./cmd/weir proxy --listen '$(LISTEN)' --rule '$(RULE)'

server:
	go -C cmd/weir-server run . --http '$(LISTEN)' --policy example/policy.yaml --envoy-config example/envoy
