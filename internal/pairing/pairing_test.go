package pairing

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/ruletext"
)

func parse(t *testing.T, list string) (rules []Rule) {
	for text := range strings.SplitSeq(list, ", ") {
		r, err := ruletext.Parse(text)
		require.NoError(t, err)
		rules = append(rules, r)
	}
	return rules
}

func TestPair(t *testing.T) {
	for _, c := range []struct {
		why, from, to string
		want          []int
	}{
		{"a name comes first", "a=1/s, b=2/min", "b=1/s, a=2/min", []int{1, 0}},
		{"a name holds across algorithms", "q=1/min log, 5/month", "q=5/month", []int{0}},
		{"identical rules", "1/s, 2/s", "3/s, 1/s", []int{1, 0}},
		{"a limit is no part of a rule", "1000/month", "10/s, 1200/month", []int{-1, 0}},
		{"the same algorithm first", "1/min log, 1/min fixed", "2/min fixed, 2/min sliding", []int{1, 0}},
		{"the same zone first", "1/month, 1/month UTC+01:00", "2/month UTC+01:00", []int{1}},
		{"a period before a bucket", "1/s, 1/min fixed", "2/min", []int{1}},
		{"the nearest ratio", "1/s, 1/hour", "1/30m, 1/2s", []int{1, 0}},
		{"the nearest ratio of all, not the first", "1/10s", "1/s, 1/20s", []int{-1, 0}},
		{"position breaks a tie", "1/s, 2/s", "1/min log, 3/s", []int{-1, 1}},
		{"windows of other periods", "1/min fixed", "1/hour fixed", []int{-1}},
		{"any hold", "5/1m concurrent", "9/1h concurrent", []int{0}},
		{"concurrency keeps to itself", "q=5/1m concurrent", "q=5/1m", []int{-1}},
	} {
		require.Equal(t, c.want, Pair(parse(t, c.from), parse(t, c.to), nil), c.why)
	}
}

func TestPairPassesOverWhatIsRefused(t *testing.T) {
	require.Equal(t, []int{0}, Pair(parse(t, "1/s, 1/min fixed"), parse(t, "2/min"), SameShape))
}

func TestKeeps(t *testing.T) {
	for list, want := range map[string]bool{
		"1/min fixed, 1/hour fixed": true, "1/hour fixed, 1/min fixed": false,
		"1/hour fixed, 1/min": false, "1/hour, 1/min log": false, "1/hour, 1/min leaky": true,
		"1/1h concurrent, 1/1m concurrent": true, "1/day fixed, 1/day calendar": true,
	} {
		rules := parse(t, list)
		require.Equal(t, want, Keeps(rules[0], rules[1]), list)
	}
}
