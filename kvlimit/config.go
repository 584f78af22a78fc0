package kvlimit

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
)

// Config describes a [Limiter]. The zero value counts in process, with the
// default limits.
type Config struct {
	// Store holds the counts. If it is nil they are held in this process, for
	// up to 1<<20 clients; beyond that the least used are forgotten.
	Store Store
	// PerMinute is clamped to 1..60, and is 5 if nil. Per10Minutes is clamped
	// to 1..300, and is 20 if nil. So 0 means 1, not "unlimited".
	PerMinute, Per10Minutes *int
	// Clock replaces the system's clock.
	Clock weir.Clock
}

// windowLimits are a Config's limits, defaulted and clamped.
type windowLimits struct{ minute, ten int }

func (c Config) limits() windowLimits {
	return windowLimits{clampLimit(c.PerMinute, 5, 60), clampLimit(c.Per10Minutes, 20, 300)}
}

// The positions of the rules.
const (
	minuteRule = iota
	tenRule
)

// rules returns the budgets of so many clients together.
func (w windowLimits) rules(clients int) []weir.Rule {
	return []weir.Rule{
		minuteRule: weir.FixedWindow(int64(clients*w.minute), time.Minute),
		tenRule:    weir.FixedWindow(int64(clients*w.ten), 10*time.Minute),
	}
}

func clampLimit(n *int, unset, most int) int {
	if n == nil {
		return unset
	}
	return min(max(*n, 1), most)
}

// ConfigFromEnv returns a Config whose limits come from RATE_PER_MINUTE and
// RATE_PER_10_MINUTES. A variable that is unset or empty leaves the default.
// Otherwise it must be a whole decimal number, with or without spaces and a
// pair of quotes round it, in at most 64 bytes. Anything else is an error that
// names the variable.
func ConfigFromEnv() (Config, error) {
	minute, minuteErr := limitFromEnv("RATE_PER_MINUTE")
	ten, tenErr := limitFromEnv("RATE_PER_10_MINUTES")
	if err := errors.Join(minuteErr, tenErr); err != nil {
		return Config{}, err
	}
	return Config{PerMinute: minute, Per10Minutes: ten}, nil
}

const maxVariableBytes = 64

func limitFromEnv(name string) (*int, error) {
	value := os.Getenv(name)
	if value == "" {
		return nil, nil
	}
	if len(value) > maxVariableBytes {
		return nil, fmt.Errorf("kvlimit: %s is %d bytes long; the most is %d", name, len(value), maxVariableBytes)
	}
	s := strings.TrimSpace(value)
	if last := len(s) - 1; last > 0 && s[0] == s[last] && (s[0] == '"' || s[0] == '\'') {
		s = strings.TrimSpace(s[1:last])
	}
	// Atoi saturates on overflow, which clamps correctly, but reads no further.
	n, err := strconv.Atoi(s)
	if err != nil && (!errors.Is(err, strconv.ErrRange) || strings.Trim(s[1:], "0123456789") != "") {
		return nil, fmt.Errorf("kvlimit: %s is %q; set it to a whole number such as 5, or unset it", name, value)
	}
	return &n, nil
}
