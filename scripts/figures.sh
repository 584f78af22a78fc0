#!/bin/sh
# Measures everything that docs/performance.md shows, one part after another, and prints the results.
. "$(dirname "$0")/lib.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

# measure DIR PATTERN FLAG... runs the benchmarks of the package in a directory.
measure() {
	measure_dir=$1
	shift
	check "$measure_dir" go test -timeout 30m -run '^$' -bench "$@"
}

check . sh scripts/bench.sh
check . env WORKLOAD=redis BENCHTIME=160ms OUT="$work/redis.txt" sh scripts/bench.sh

measure bench 'Gateway$' -benchtime 15x
measure bench PlanMemory -benchtime 1x
measure bench 'Plans$|Reserve$' -benchtime 20x -cpu 1
measure bench MonitorOverhead -benchtime 10x
measure . '^Benchmark(Allow|Take|AllowBatch|TakeAll|Ticket|Newcomer)$' -benchtime 100ms -count 5 -cpu 1
measure . Cost -benchtime 200ms -count 5 -cpu 1
measure . Snapshot -benchtime 5x
measure policy Request -benchtime 200000x -count 5 -cpu 1
check fair go test -count=1 -v -run MaxMin
check . env GOMAXPROCS=2 go run ./internal/cmd/soak

# Five million lines of a combined log, from 10,000 clients.
awk 'BEGIN {
	for (i = 0; i < 5000000; i++) {
		t = int(i / 1000); c = int(rand() * rand() * 10000)
		printf "10.0.%d.%d - - [01/Jan/2026:%02d:%02d:%02d +0000] \"GET /items/%d HTTP/1.1\" 200 512 \"-\" \"Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0\"\n",
			c / 256, c % 256, t / 3600, t / 60 % 60, t % 60, i
	}
}' >"$work/access.log"
go build -o "$work/weir" ./cmd/weir
for _ in 1 2 3 4 5; do
	check "$work" bash -c 'time GOMAXPROCS=1 ./weir simulate --rule "10/s burst 20" --json access.log >/dev/null'
done

measure "$server_module" Routes -benchtime 15x
measure "$server_module" Flood -benchtime 1x
# With -trimpath, Caddy is compiled already if its tests have run.
GOFLAGS="$(go env GOFLAGS) -trimpath"
export GOFLAGS
measure "$caddy_module" Throughput -benchtime 40x
measure "$caddy_module" Flood -benchtime 1x
exit "$status"
