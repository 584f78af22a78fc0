#!/bin/sh
# Measures weir beside its peers, round by round, and prints the medians.
. "$(dirname "$0")/lib.sh"

: "${ROUNDS:=6}" "${BENCHTIME:=200ms}" "${WORKLOAD:=.}" "${LIMITER:=.}" "${OUT:=bench/results.txt}"
if [ -z "${CPU:-}" ]; then
	cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
	CPU=1
	[ "$cores" -eq 1 ] || CPU=1,$cores
fi

tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT
trap 'exit 130' INT TERM
go -C bench test -c -o "$tmp/bench.test" .
go -C bench build -o "$tmp/report" ./report

# measure FLAG... runs benchmarks once and appends their results to $OUT.
measure() {
	"$tmp/bench.test" -test.run '^$' -test.benchtime "$BENCHTIME" -round "$round" "$@" >"$tmp/last" || {
		cat "$tmp/last" >&2
		exit 1
	}
	cat "$tmp/last" >>"$OUT"
}

filter="workload=($WORKLOAD)/limiter=($LIMITER)"
echo "go: $(go env GOVERSION)" >"$OUT"
round=0
while [ "$round" -lt "$ROUNDS" ]; do
	echo "round $((round + 1)) of $ROUNDS" >&2
	measure -test.bench "./$filter" -test.skip BenchmarkMemory -test.cpu "$CPU"
	measure -test.bench "BenchmarkMemory/$filter" -test.cpu "${CPU##*,}"
	round=$((round + 1))
done
"$tmp/report" <"$OUT"
echo "For intervals: benchstat -col /limiter $OUT"
