package apitest

import (
	"github.com/weir/weir"

	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// requireVerdict checks that Validate and New both accept c, if want is empty,
// or else give the same error, which contains want.
func requireVerdict(t *testing.T, c weir.Config, want string) {
	t.Helper()
	l, err := weir.New(c)
	if want == "" {
		require.NoError(t, err)
		require.NoError(t, l.Close())
		require.NoError(t, c.Validate())
		return
	}
	require.ErrorContains(t, err, want)
	require.EqualError(t, c.Validate(), err.Error())
	require.Nil(t, l)
}

func TestRuleRanges(t *testing.T) {
	const s = time.Second
	plain := weir.TokenBucket(1, s, 1)
	for name, c := range map[string]struct {
		rule weir.Rule
		want string
	}{
		"slowest rate":         {weir.TokenBucket(1, year, 1), ""},
		"below slowest rate":   {weir.TokenBucket(1, year+1, 1), "from 1 per year"},
		"one per 250 years":    {weir.TokenBucket(1, 250*year, 2), "from 1ns to five years"},
		"fastest rate":         {weir.TokenBucket(1e10, s, 1), ""},
		"above fastest rate":   {weir.TokenBucket(1e10+1, s, 1), "rate is 10000000001 per 1s"},
		"largest limit":        {weir.TokenBucket(math.MaxInt64-1, maxPeriod, 1), "10^10 per second"},
		"0, negative burst":    {weir.TokenBucket(0, s, -1), "burst is -1"},
		"negative limit":       {weir.FixedWindow(math.MinInt64, s), "limit is -9223372036854775808"},
		"zero rule":            {weir.Rule{}, "period is 0s"},
		"shortest period":      {weir.TokenBucket(10, 1, 1), ""},
		"zero period":          {weir.TokenBucket(5, 0, 5), "period is 0s"},
		"negative period":      {weir.SlidingLog(5, -s), "period is -1s"},
		"longest period":       {weir.TokenBucket(5, maxPeriod, 5), ""},
		"above longest period": {weir.TokenBucket(6, maxPeriod+1, 1), "from 1ns to five years"},
		"zero burst":           {weir.TokenBucket(5, s, 0), "burst is 0"},
		"negative capacity":    {weir.LeakyBucket(5, s, -1), "burst is -1"},
		"longest refill":       {weir.LeakyBucket(1, year, 5), ""},
		"above longest refill": {weir.LeakyBucket(1, year, 6), "burst is 6; it must be from 1 to 5"},
		"largest burst":        {weir.TokenBucket(1e10, s, 10*int64(maxPeriod)), ""},
		"above largest burst":  {weir.TokenBucket(1e10, s, 10*int64(maxPeriod)+1), "from 1 to 1581120000000000000"},
		"above largest window": {weir.SlidingWindow(1e15+1, year), "from 0 to 10^15"},
		"window with a burst":  {weir.Rule{Algorithm: weir.AlgorithmFixedWindow, Limit: 1, Period: s, Burst: 1}, "only buckets"},
		"unknown algorithm":    {weir.Rule{Algorithm: 99, Limit: 1, Period: s}, "algorithm 99 is unknown"},
		"longest name":         {plain.Named(strings.Repeat("é", 64)), ""},
		"above longest name":   {plain.Named(strings.Repeat("n", 129)), "129 bytes long; use at most 128"},
		"name with a newline":  {plain.Named("a\nb"), `"a\nb" is not plain text`},
		"name not in UTF-8":    {plain.Named("\xff"), `"\xff" is not plain text`},
	} {
		t.Run(name, func(t *testing.T) { requireVerdict(t, weir.Config{Rules: []weir.Rule{c.rule}}, c.want) })
	}
}

func TestWindowRulesAreValid(t *testing.T) {
	for _, window := range []func(int64, time.Duration) weir.Rule{weir.FixedWindow, weir.SlidingWindow, weir.SlidingLog} {
		for _, r := range []weir.Rule{window(1, 1), window(1, year), window(1e15, maxPeriod)} {
			require.NoError(t, validate(r), "%v", r)
		}
	}
}

func TestConfigValidate(t *testing.T) {
	r := weir.TokenBucket(10, time.Second, 20)
	one := []weir.Rule{r}
	for name, c := range map[string]struct {
		config weir.Config
		want   string
	}{
		"defaults":         {weir.Config{Rules: one}, ""},
		"no rules":         {weir.Config{}, "no rules"},
		"most rules":       {weir.Config{Rules: slices.Repeat(one, 16)}, ""},
		"too many rules":   {weir.Config{Rules: slices.Repeat(one, 17)}, "17 rules; a limiter takes from 1 to 16"},
		"distinct names":   {weir.Config{Rules: []weir.Rule{r.Named("a"), r.Named("A")}}, ""},
		"duplicate names":  {weir.Config{Rules: []weir.Rule{r.Named("a"), r, r.Named("a")}}, `rule 3 ("a=10/s burst 20"): duplicate name "a"`},
		"bad second rule":  {weir.Config{Rules: []weir.Rule{r, weir.TokenBucket(5, time.Second, 0)}}, `rule 2 ("5/s burst 0"): burst is 0`},
		"one key":          {weir.Config{Rules: one, MaxKeys: 1}, ""},
		"most keys":        {weir.Config{Rules: one, MaxKeys: 1 << 30}, ""},
		"too many keys":    {weir.Config{Rules: one, MaxKeys: 1<<30 + 1}, "MaxKeys is 1073741825"},
		"negative keys":    {weir.Config{Rules: one, MaxKeys: -1}, "MaxKeys is -1"},
		"strict":           {weir.Config{Rules: one, WhenFull: weir.DenyNewKeys}, ""},
		"unknown policy":   {weir.Config{Rules: one, WhenFull: 2}, "WhenFull is 2"},
		"no sweeps":        {weir.Config{Rules: one, SweepInterval: -1}, ""},
		"fastest sweeps":   {weir.Config{Rules: one, SweepInterval: time.Millisecond}, ""},
		"sweeps too close": {weir.Config{Rules: one, SweepInterval: 10}, "SweepInterval is 10ns"},
	} {
		t.Run(name, func(t *testing.T) { requireVerdict(t, c.config, c.want) })
	}
}

func TestRuleCapacity(t *testing.T) {
	assert.EqualValues(t, 20, weir.TokenBucket(10, time.Second, 20).Capacity())
	assert.EqualValues(t, 3, weir.LeakyBucket(10, time.Second, 3).Capacity())
	assert.EqualValues(t, 10, weir.SlidingLog(10, time.Second).Capacity())
}

const (
	year      = 366 * 24 * time.Hour
	maxPeriod = 5 * year
)

func validate(r weir.Rule) error { return weir.Config{Rules: []weir.Rule{r}}.Validate() }
