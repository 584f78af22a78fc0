#!/bin/sh
# Measures weir beside its peers, and prints the report.
. "$(dirname "$0")/lib.sh"

# Only a run with every default redraws the published chart.
[ -n "${ROUNDS:-}${BENCHTIME:-}${WORKLOAD:-}${LIMITER:-}${CPU:-}" ] || : "${CHART:=docs/bench.svg}"
: "${ROUNDS:=10}" "${BENCHTIME:=80ms}" "${WORKLOAD:=.}" "${LIMITER:=.}" "${OUT:=bench/results.txt}"
: "${CPU:=1,$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)}"

tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT
trap 'exit 130' INT TERM
go -C bench test -c -o "$tmp/bench.test" .
go -C bench build -o "$tmp/report" ./report

# Results go to $OUT, and the lines that mark progress to the terminal too.
{
	echo "go: $(go env GOVERSION)"
	sed -n '/^model name/{s/.*: */cpu: /p;q;}' /proc/cpuinfo 2>/dev/null || true
	"$tmp/bench.test" -test.run '^TestCompare$' -rounds "$ROUNDS" -sample "$BENCHTIME" \
		-cores "$CPU" -workload "$WORKLOAD" -limiter "$LIMITER" || : >"$tmp/failed"
} | tee "$OUT" | grep '^# ' >&2 || true
if [ -e "$tmp/failed" ]; then
	grep -v '^Benchmark' "$OUT" >&2
	exit 1
fi
echo "For intervals: benchstat -col /limiter $OUT" >&2
"$tmp/report" -chart "${CHART:-}" <"$OUT"
