package kvlimit

import (
	"math"
	"math/big"
	"regexp"
	"strconv"
	"strings"
)

// jsSpace is what JavaScript trims from a number. It differs from Unicode's
// White_Space in having U+FEFF and lacking U+0085.
const jsSpace = "\t\n\v\f\r \u00a0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006" +
	"\u2007\u2008\u2009\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"

// The forms that Number() reads. Go's parsers take more, such as "1_0" and "0x1p2".
var (
	jsDecimal  = regexp.MustCompile(`^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$`)
	jsPrefixed = regexp.MustCompile(`^0([xX][0-9a-fA-F]+|[oO][0-7]+|[bB][01]+)$`)
)

// parseCount returns JavaScript's Number(s) if that is finite, and otherwise 0.
func parseCount(s string) float64 {
	s = strings.Trim(s, jsSpace)
	var count float64
	switch {
	case jsDecimal.MatchString(s):
		count, _ = strconv.ParseFloat(s, 64) // fails only by overflow, to an infinity
	case jsPrefixed.MatchString(s):
		whole, _ := new(big.Int).SetString(s, 0)
		count, _ = whole.Float64()
	}
	if math.IsInf(count, 0) {
		return 0
	}
	return count
}

// formatCount returns JavaScript's String(count), for a finite count.
func formatCount(count float64) string {
	switch size := math.Abs(count); {
	case size == 0:
		return "0"
	case size >= 1e-6 && size < 1e21:
		return strconv.FormatFloat(count, 'f', -1, 64)
	}
	// Go pads the exponent to two digits.
	return strings.Replace(strconv.FormatFloat(count, 'e', -1, 64), "e-0", "e-", 1)
}
