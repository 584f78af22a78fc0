package kvlimit

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLimitsFromEnv(t *testing.T) {
	for value, want := range map[string]windowLimits{
		"": {5, 20}, "7": {7, 7}, " 7\n": {7, 7}, `"7"`: {7, 7}, ` ' 7 ' `: {7, 7}, "010": {10, 10},
		"0": {1, 1}, "-3": {1, 1}, "100": {60, 100}, "99999999999999999999999": {60, 300},
	} {
		t.Setenv("RATE_PER_MINUTE", value)
		t.Setenv("RATE_PER_10_MINUTES", value)
		c, err := ConfigFromEnv()
		require.NoError(t, err, value)
		require.Equal(t, want, c.limits(), value)
	}
}

func TestBadVariableIsNamed(t *testing.T) {
	for _, name := range []string{"RATE_PER_MINUTE", "RATE_PER_10_MINUTES"} {
		for _, value := range []string{
			"five", "2.5", "1e1", "0x5", "1_0", "5 5", " ", `"`, `""`, `"5`, `"5'`,
			"99999999999999999999999x", strings.Repeat("1", 65),
		} {
			t.Setenv(name, value)
			_, err := ConfigFromEnv()
			require.ErrorContains(t, err, name, value)
		}
		t.Setenv(name, "")
	}
}
