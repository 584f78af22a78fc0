package ruletext

import (
	"fmt"
	"math"
	"math/big"
	"strings"
	"time"
)

// PerSecond returns the simplest limit and period, in whole seconds, that give
// rate to within a float64's rounding. If that period would be too long, it
// returns a close approximation. The rate must be from 1 per year to 10^10.
func PerSecond(rate float64) (limit int64, period time.Duration) {
	// p/q runs through the convergents of the rate's continued fraction.
	p, q, lastP, lastQ := int64(1), int64(0), int64(0), int64(1)
	for rest := new(big.Rat).SetFloat64(rate); ; rest.Inv(rest) {
		term := new(big.Int).Quo(rest.Num(), rest.Denom())
		if q > 0 && term.Cmp(big.NewInt((int64(MaxPeriod/time.Second)-lastQ)/q)) > 0 {
			break
		}
		p, q, lastP, lastQ = term.Int64()*p+lastP, term.Int64()*q+lastQ, p, q
		rest.Sub(rest, new(big.Rat).SetInt(term))
		if rest.Sign() == 0 || math.Abs(float64(p)/float64(q)-rate) <= rate*0x1p-51 {
			break
		}
	}
	return p, time.Duration(q) * time.Second
}

// limit consumes a limit, which may have a fraction, and returns it as
// units/periods in lowest terms.
func (t *tokens) limit() (units, periods int64, err error) {
	if !isNumberToken(t.peek()) || !strings.Contains(t.peek(), ".") {
		units, err = t.count("limit")
		return units, 1, err
	}
	digits, err := t.number("limit")
	if err != nil {
		return 0, 0, err
	}
	whole, fraction, _ := strings.Cut(digits, ".")
	if len(fraction) == 3 && fraction[2] == '0' && strings.Trim(whole, "0") != "" {
		return 0, 0, fmt.Errorf("the point in limit %.40q is ambiguous; write thousands as a whole number, as in 1500, and a fraction with no zero at its end, as in 1.5", digits)
	}
	n, ok := new(big.Rat).SetString(digits)
	if !ok || n.Sign() < 0 || !n.Num().IsInt64() || !n.Denom().IsInt64() {
		return 0, 0, fmt.Errorf("limit %.40q is out of range; use a positive number of at most 18 digits, as in 10 or 0.5", digits)
	}
	return n.Num().Int64(), n.Denom().Int64(), nil
}

// stretch lengthens the period of a rule whose Limit is for so many periods.
// written is the limit as the text gave it.
func (r *Rule) stretch(periods int64, written string) error {
	switch {
	case periods == 1:
		return nil
	case !r.isBucket():
		return fmt.Errorf("limit %.40q has a fraction, which only buckets can have; use a whole number, as in 1/2s fixed", written)
	case r.Period > MaxPeriod/time.Duration(periods):
		return fmt.Errorf("limit %.40q comes to a whole number only in over five years; use fewer decimal places", written)
	}
	r.Period *= time.Duration(periods)
	return nil
}
