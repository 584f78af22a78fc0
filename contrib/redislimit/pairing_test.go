package redislimit_test

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
)

const pairInLua = `
local function list(text)
  local rules = {}
  for at = 1, #text, 20 do rules[#rules + 1] = {index = #rules, shape = parseShape(text:sub(at, at + 19))} end
  return rules
end
local pairing, to, result = newPairing(), list(ARGV[4]), {}
local match = pairing.pair(list(ARGV[3]), to, function(a, b) return pairing.namesAgree(a.shape, b.shape) end)
for j in ipairs(to) do result[j] = match[j] and match[j].index or -1 end
return result`

// randomRules returns rules that are often alike, and their shapes.
func randomRules(r *rand.Rand) ([]weir.Rule, string) {
	const day = 24 * time.Hour
	var shapes strings.Builder
	rules, names := make([]weir.Rule, 1+r.IntN(6)), r.Perm(12)
	for i := range rules {
		rule := weir.Rule{Algorithm: weir.Algorithm(pick(r, 0, 0, 1, r.IntN(7), r.IntN(7))), Limit: 1 + r.Int64N(2)}
		rule.Period = pick(r, 1500*time.Nanosecond, time.Second, time.Minute, time.Hour, day, day, 7*day, 49*day, 343*day)
		if rule.Algorithm == weir.AlgorithmCalendar {
			rule.Period, rule.Zone = pick(r, day, 7*day), pick(r, "", "UTC", "Europe/Paris")
		} else if rule.Algorithm <= weir.AlgorithmLeakyBucket {
			rule.Burst = 1 + r.Int64N(2)
		}
		if names[i] < 4 {
			rule.Name = string(rune('a' + names[i]))
		}
		rules[i] = rule
		shapes.WriteString(redislimit.Shape(rule))
	}
	return rules, shapes.String()
}

func TestScriptPairsRulesAsGoDoes(t *testing.T) {
	t.Parallel()
	s, r, moved := startRedis(t), rand.New(rand.NewPCG(1, 26)), 0
	hash, err := s.ScriptLoad(t.Context(), redislimit.PairingLua+pairInLua).Result()
	require.NoError(t, err)
	for range 5000 {
		from, fromShapes := randomRules(r)
		to, toShapes := randomRules(r)
		got, err := s.EvalSha(t.Context(), hash, nil, strings.Repeat("\x01", 8), "", fromShapes, toShapes).Int64Slice()
		require.NoError(t, err)
		for j, i := range redislimit.PairRules(from, to) {
			require.EqualValues(t, i, got[j], "rule %d, from %v to %v", j, from, to)
			if i >= 0 && i != j {
				moved++
			}
		}
	}
	require.Greater(t, moved, 1000)
}
