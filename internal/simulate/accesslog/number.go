package accesslog

import (
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
)

const (
	maxCostDigits = 18

	errCost problem = "the cost is not a whole number of 0 or more, in at most 18 digits"
)

// grouped matches a number whose thousands are set apart beyond doubt: by
// spaces or apostrophes, more than once, or before another decimal mark.
var grouped = regexp.MustCompile(`^(?:(\d{1,3}(?:[ '\x{a0}\x{202f}]\d{3})+)(?:[.,](\d+))?` +
	`|(\d{1,3}(?:,\d{3})+)\.(\d+)|(\d{1,3}(?:\.\d{3})+),(\d+)|(\d{1,3}(?:(?:,\d{3}){2,}|(?:\.\d{3}){2,}))())$`)

var (
	scientific = regexp.MustCompile(`^\d+([.,]\d+)?[eE]\+?\d\d?$`)
	nonDigit   = regexp.MustCompile(`\D`)
)

// isNumeric reports whether s is one or more of the digits and the given marks.
func isNumeric(s, marks string) bool { return s != "" && strings.Trim(s, "0123456789"+marks) == "" }

// splitNumber returns the digits before and after the decimal point or comma of
// a number, which may have an exponent or separators between its thousands.
func splitNumber(s string) (whole, fraction string, ok bool) {
	whole, fraction, found := strings.Cut(strings.Replace(s, ",", ".", 1), ".")
	if isNumeric(whole, "") && (!found || isNumeric(fraction, "")) {
		return whole, fraction, true
	}
	if len(s) < 40 && scientific.MatchString(s) {
		exact, _ := new(big.Rat).SetString(strings.Replace(s, ",", ".", 1))
		return strings.Cut(exact.FloatString(9), ".")
	}
	m := grouped.FindStringSubmatch(s) // a whole part and a fraction for each way of grouping
	for i := 1; i < len(m); i += 2 {
		if m[i] != "" {
			return nonDigit.ReplaceAllString(m[i], ""), m[i+1], true
		}
	}
	return "", "", false
}

// parseCost reads a whole number. An empty cost is 1.
func parseCost(s string) (int64, error) {
	if s = strings.TrimPrefix(strings.TrimSpace(s), "+"); s == "" {
		return 1, nil
	}
	whole, fraction, ok := splitNumber(s)
	if !ok {
		return 0, errCost
	}
	if mayBeThousands := len(fraction) == 3 && len(whole) <= 3 && s[0] != '0'; mayBeThousands {
		return 0, fmt.Errorf("the cost %s could have thousands or decimals; write it in digits alone", s)
	}
	if len(whole) > maxCostDigits || strings.Trim(fraction, "0") != "" {
		return 0, errCost
	}
	return strconv.ParseInt(whole, 10, 64)
}
