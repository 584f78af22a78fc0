package apitest

import (
	"github.com/weir/weir"

	"encoding/json"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// ruleSpellings lists ways to write each rule, the canonical one first.
var ruleSpellings = map[weir.Rule][]string{
	weir.TokenBucket(100, time.Minute, 100): {
		"100/min", "100/m", "100/M", "100r/m", "100 requests per minute", "100 req/MIN", "100 PER Minute", "100rpm",
		" 100\t/\u00a0min\r\n", "100/60s", "100/1m0s", "100 every 1 minute", "100/min token bucket", "100/min burst 100", "0100/min",
	},
	weir.TokenBucket(10, time.Second, 20): {
		"10/s burst 20", "10r/s burst=20", "10/sec BURST = 20", "10 per second, burst: 20", "10 rps burst=20",
		"10/seconds token-bucket burst20", "10/1000ms burst 20 gcra", "10/s TokenBucket burst of 20",
	},
	weir.LeakyBucket(50, time.Second, 10):                  {"50/s leaky burst 10", "50/s leaky bucket capacity 10", "50/s burst=10 leaky_bucket"},
	weir.LeakyBucket(50, time.Second, 50):                  {"50/s leaky"},
	weir.FixedWindow(5, 10*time.Minute):                    {"5/10m fixed", "5 per 10 minutes fixed window", "5/600s, Fixed-Window"},
	weir.FixedWindow(1, 90*time.Minute):                    {"1/90m fixed", "1/1h30m fixed", "1/1.5h fixed", "1 per 1 hour 30 mins fixed"},
	weir.FixedWindow(1, 1500*time.Millisecond):             {"1/1500ms fixed", "1/1.5s fixed", "1/1.500000000000000000000000s fixed", "1/.025m fixed"},
	weir.FixedWindow(1, 7*24*time.Hour):                    {"1/week fixed", "1/7d fixed", "1/1wk fixed", "1/168hrs fixed"},
	weir.FixedWindow(1, time.Microsecond):                  {"1/us fixed", "1/\u00b5s fixed", "1/\u03bcs fixed", "1/1_000 nanoseconds fixed"},
	weir.FixedWindow(9, 100_000_000*time.Second+1):         {"9/100000000000000001ns fixed", "9/100000000.000000001s fixed"}, // beyond a float64
	weir.SlidingLog(3, 24*time.Hour):                       {"3/day log", "3/d sliding log", "3/24h sliding window log", "3/day SlidingLog"},
	weir.SlidingWindow(1000, time.Hour).Named("api"):       {"api=1000/hour sliding", " api = 1_000/h sliding window", `"api" = 1000/hr sliding window counter`},
	weir.TokenBucket(1, time.Second, 2).Named("burst"):     {"burst=1/s burst 2", "burst=1/s burst=2"},
	weir.TokenBucket(1, time.Second, 2).Named("2FA"):       {"2FA=1/s burst 2", "2FA=1/S BURST=2"},
	weir.TokenBucket(1, time.Second, 1).Named("Free plan"): {`"Free plan"=1/s`, "Free plan = 1/s"},
	weir.TokenBucket(1, time.Second, 1).Named("/v1/pay"):   {`"/v1/pay"=1/s`, "/v1/pay=1/s"},
	weir.TokenBucket(1, time.Second, 1).Named(` a="b" `):   {`" a=\"b\" "=1/s`},
	weir.TokenBucket(1, time.Second, 1).Named("10rps"):     {`"10rps"=1/s`},
	weir.TokenBucket(1, time.Second, 1).Named("débit"):     {"débit=1/s", `"d\u00e9bit"=1/s`},

	weir.PerSecond(0.5, 1):                {"1/2s", "0.5/s", ".5 rps", "0.500/s"},
	weir.PerSecond(2, 2):                  {"2/s", "2.0/s"},
	weir.PerSecond(0.333, 1):              {"333/1000s burst 1", "0.333/s"},
	weir.TokenBucket(5, 2*time.Minute, 3): {"5/2m burst 3", "2.5/min"},
	weir.LeakyBucket(5, 2*time.Minute, 9): {"5/2m leaky burst 9", "2.5/min leaky burst 9"},

	// With no algorithm and no burst, a day or more is a quota.
	weir.Calendar(1000, weir.Day, nil):           {"1000/day calendar", "1000/day", "1000 requests per day", "1000/24h", "1000/86400s", "1000.0/day", "1000/day UTC"},
	weir.FixedWindow(9, 24*time.Hour+1):          {"9/86400000000001ns fixed", "9/1d1ns"},
	weir.FixedWindow(9, 14*24*time.Hour):         {"9/2w fixed", "9/2w", "9/14d"},
	weir.TokenBucket(9, 24*time.Hour-1, 9):       {"9/86399999999999ns"},
	weir.TokenBucket(1000, 24*time.Hour, 1000):   {"1000/day token", "1000/day burst 1000", "1000/24h gcra"},
	weir.TokenBucket(1000, 24*time.Hour, 50):     {"1000/day token burst 50", "1000/day burst 50"},
	weir.TokenBucket(1000, 30*24*time.Hour, 1e3): {"1000/30d token"},
	weir.TokenBucket(5, 48*time.Hour, 3):         {"5/2d token burst 3", "2.5/day"},
	weir.TokenBucket(1, 24*time.Hour, 1):         {"1/day token", "0.5/12h"},

	weir.FixedWindow(1, 30*24*time.Hour).Named("month"):               {"month=1/30d fixed", "month=1/30d"},
	weir.Calendar(1000, weir.Month, nil):                              {"1000/month", "1000 per Month", "1000/1mo", "1000/month calendar", "1000/month UTC", "1000/month utc"},
	weir.Calendar(500, weir.Week, nil):                                {"500/week calendar", "500/7d CALENDAR UTC", "500/week", "500/7d", "500/168h"},
	weir.Calendar(1000, weir.Day, zoneNamed("Europe/Paris")):          {"1000/day calendar Europe/Paris", "1000/24h, calendar,Europe/Paris ", "1000/day Europe/Paris"},
	weir.Calendar(1000, weir.Month, zoneNamed("America/New_York")):    {"1000/month America/New_York", "1000/month calendar America/New_York"},
	weir.Calendar(1, weir.Month, zoneNamed("America/Port-au-Prince")): {"1/month America/Port-au-Prince"},
	weir.Calendar(1, weir.Month, zoneNamed("Etc/GMT+5")).Named("q"):   {"q=1/month Etc/GMT+5"},
	weir.Calendar(1, weir.Month, zoneNamed("EST5EDT")):                {"1/month EST5EDT", "1/1 month EST5EDT"},
	weir.Calendar(1, weir.Day, time.FixedZone("", -12600)):            {"1/day calendar UTC-03:30", "1/day UTC-03:30"},
}

// badRuleTexts maps text to a part of the error that it must get.
var badRuleTexts = map[string]string{
	"":                         "LIMIT/PERIOD",
	"ten/s":                    `found "ten"`,
	"10":                       `expected "/" or "per"`,
	"10k/s":                    `found "k"; write the limit in plain digits`,
	"1 000/s":                  "plain digits",
	"1__0/s":                   "plain digits",
	"1,000/s":                  `"1,000" is ambiguous; write thousands as 1000 or 1_000`,
	"1/1,5s":                   `"1,5" is ambiguous`,
	"1.000/s":                  "whole number",
	"0.5/s fixed":              `"0.5" has a fraction, which only buckets`,
	"0.5/month":                "only buckets",
	"-0.5/s":                   `limit "-0.5" is out of range`,
	"1.2.3/s":                  `limit "1.2.3"`,
	"1.0001/week":              "fewer decimal places",
	"1/s burst 1.5":            "whole number",
	"unlimited sliding":        `"/" or "per" after the limit`,
	"10/s burst unlimited":     "burst is 9223372036854775807",
	"-5/s":                     "limit is -5",
	"9223372036854775808/s":    "out of range",
	"10000000001/s":            "10^10 per second",
	"10/":                      "expected a unit of time",
	"10/60":                    "expected a unit of time",
	"10/1h30":                  "expected a unit of time",
	"10/fortnight":             `found "fortnight"; use ns, us`,
	"10/3 months":              `"months" varies in length`,
	"10/month fixed":           "write 30d",
	"10/month burst 5":         "only buckets",
	"10/30d calendar":          "write month",
	"10/hour calendar":         "period is 1h0m0s",
	"10/hour Europe/Paris":     "only calendar rules have a zone",
	"10/30d Europe/Paris":      "only calendar rules have a zone",
	"10/day token CET":         "only calendar rules have a zone",
	"10/day burst 5 CET":       "only calendar rules have a zone",
	"0.5/day CET":              "only calendar rules have a zone",
	"10/day Mars/Olympus":      "time/tzdata",
	"10/day fixd":              `found "fixd"; use token, leaky`,
	"10/day, 100/week":         "a text of its own",
	"10/month Mars/Olympus":    "time/tzdata",
	"10/month CET calendar":    "zone comes last",
	"10/2 years":               `"years" varies in length`,
	"10/0s":                    "period is 0s",
	"10/-1s":                   `period is "-1" times 1s`,
	"10/1h-30m":                `period is "-30"`,
	"10/1.5ns":                 "whole nanoseconds",
	"10/1.2.3s":                `"1.2.3"`,
	"10/99999999999w":          "five years",
	"10/18446744073709551617s": "five years",
	"10/261w30d":               "five years",
	"10/30m1h":                 "largest first",
	"10/1s 1s":                 "repeated",
	"10/s,":                    "ends with a comma",
	"10/s 20":                  `found "20"`,
	"10/s, 100/min":            "a text of its own",
	"10/s x=100/min":           `found "x"`,
	"10/s brust=20":            `found "brust"`,
	"10/s window":              "token, leaky, fixed, sliding, log",
	"10/s fixed log":           "two algorithms are given, fixed and log",
	"10/s burst":               "a number for the burst",
	"10/s burst 0":             "burst is 0",
	"10/s burst -1":            "burst is -1",
	"10/s burst 1 burst 2":     "twice",
	"10/s fixed burst 0":       "only buckets",
	"1/day burst 1831":         "from 1 to 1830",
	"=10/s":                    "is empty",
	"a=b=10/s":                 `found "b"`,
	`"10/s"`:                   "only a name may be quoted",
	`"api=10/s`:                "only a name may be quoted",
	"\"\xff\"=10/s":            "only a name may be quoted",
	"\xff=10/s":                "not plain text",
	"a\x1b[2J=10/s":            `"a\x1b[2J" is not plain text`,

	strings.Repeat("n", 129) + "=1/s": "use at most 128",
	"1/s" + strings.Repeat(" ", 1022): "1025 bytes long; use at most 1024",
}

func TestParseRuleSpellings(t *testing.T) {
	for want, texts := range ruleSpellings {
		assert.Equal(t, texts[0], want.String())
		for _, text := range texts {
			got, err := weir.ParseRule(text)
			require.NoError(t, err)
			assert.Equal(t, want, got, "%q", text)
		}
	}
}

func TestParseRuleErrors(t *testing.T) {
	for text, want := range badRuleTexts {
		r, err := weir.ParseRule(text)
		require.ErrorContains(t, err, want, "%q", text)
		assert.Zero(t, r)
	}
	_, err := weir.ParseRule(strings.Repeat("9", 1<<20))
	require.Error(t, err)
	assert.Less(t, len(err.Error()), 300)
}

// The text of a valid rule parses back to it, and that of an invalid one is refused.
func TestRuleTextRoundTrip(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	number := func() int64 {
		if rng.IntN(20) == 0 {
			return []int64{0, -1, math.MinInt64, math.MaxInt64}[rng.IntN(4)]
		}
		return rng.Int64() >> rng.IntN(63)
	}
	pieces := []string{"a", "1", "/", "=", " ", `"`, `\`, "-", ".", "per", "rps", "burst", "\u00a0", "\u2028", "世", "\ufffd", "\xff", "\n"}
	const rounds = 10_000
	valid := 0
	for range rounds {
		r := weir.Rule{Algorithm: weir.Algorithm(rng.IntN(7)), Limit: number()}
		r.Period = time.Duration(number()>>rng.IntN(40)) * []time.Duration{1, time.Microsecond, time.Millisecond, time.Second, time.Minute, time.Hour, 24 * time.Hour, 7 * 24 * time.Hour}[rng.IntN(8)]
		r.Burst = []int64{0, r.Limit, number()}[rng.IntN(3)]
		for range rng.IntN(4) {
			r.Name += pieces[rng.IntN(len(pieces))]
		}
		got, err := weir.ParseRule(r.String())
		if validate(r) != nil {
			require.Error(t, err, "%#v", r)
			continue
		}
		valid++
		require.NoError(t, err)
		require.Equal(t, r, got)
	}
	assert.Greater(t, valid, rounds/20)

	longest := weir.LeakyBucket(1e18, maxPeriod-1, 1e18-1).Named(strings.Repeat("\u00a0", 128/2))
	got, err := weir.ParseRule(longest.String())
	require.NoError(t, err)
	assert.Equal(t, longest, got)
}

func TestRuleJSON(t *testing.T) {
	const text = `["10/s burst 20","api=5/10m fixed"]`
	var rules []weir.Rule
	require.NoError(t, json.Unmarshal([]byte(text), &rules))
	assert.Equal(t, []weir.Rule{weir.TokenBucket(10, time.Second, 20), weir.FixedWindow(5, 10*time.Minute).Named("api")}, rules)
	out, err := json.Marshal(rules)
	require.NoError(t, err)
	assert.JSONEq(t, text, string(out))
}

func TestMarshalTextRefusesInvalidRule(t *testing.T) {
	text, err := weir.Rule{}.MarshalText()
	require.EqualError(t, err, `weir: rule "0/0s": period is 0s; it must be from 1ns to five years`)
	assert.Nil(t, text)
}

func TestFailedUnmarshalTextChangesNothing(t *testing.T) {
	want := weir.SlidingLog(3, time.Hour).Named("kept")
	r := want
	require.Error(t, r.UnmarshalText([]byte("other=10/s burst 0")))
	assert.Equal(t, want, r)
}

func FuzzParseRule(f *testing.F) {
	for _, texts := range ruleSpellings {
		for _, text := range texts {
			f.Add(text)
		}
	}
	for text := range badRuleTexts {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		rules := []weir.Rule{weir.TokenBucket(1, time.Second, 1).Named(text)}
		if r, err := weir.ParseRule(text); err != nil {
			require.False(t, strings.ContainsFunc(err.Error(), unicode.IsControl), "%q", err)
		} else {
			require.NoError(t, validate(r))
			rules = append(rules, r)
		}
		for _, r := range rules {
			if again, err := weir.ParseRule(r.String()); validate(r) == nil {
				require.NoError(t, err)
				require.Equal(t, r, again)
			} else {
				require.Error(t, err)
			}
		}
	})
}
