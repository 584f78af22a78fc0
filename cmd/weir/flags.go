package main

import (
	"errors"
	"flag"
	"io"

	"github.com/weir/weir"
)

// A usageError is a mistake in the command line.
type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

// newFlagSet returns flags that leave all printing to the caller.
func newFlagSet() *flag.FlagSet {
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	return flags
}

const ruleHelp = `A RULE is [name=]LIMIT/PERIOD [algorithm] [burst N], such as 100/min or
"10/s burst 20". With no algorithm and no burst, a day or more is a quota, as
1000/day is. Less is a token bucket, whose burst is its limit. The algorithms:
  token     token bucket: a steady rate with room for bursts
  leaky     leaky bucket: here it admits what a token bucket does
  fixed     fixed window: a count that renews at set times, as "100/hour fixed"
  sliding   sliding window: a count with no fresh allowance at a window's edge
  log       sliding log: never more than LIMIT in any PERIOD, as "5/10m log"
  calendar  a quota for each day, week or month, in UTC or the zone that follows,
            as "1000/day Europe/Paris" or 1000/month
`

// ruleFlag collects the values of a repeated --rule.
type ruleFlag []string

func (f *ruleFlag) add(text string) error {
	*f = append(*f, text)
	return nil
}

// parse returns the rate limits, and apart from them the concurrency rules, which cannot
// share their limiter.
func (f *ruleFlag) parse() (rates, concurrent []weir.Rule, err error) {
	if len(*f) == 0 {
		return nil, nil, errors.New(`no rule; give at least one, such as --rule "10/s burst 20"`)
	}
	for _, text := range *f {
		var rule weir.Rule
		if err := rule.UnmarshalText([]byte(text)); err != nil {
			return nil, nil, err
		}
		if rule.Algorithm == weir.AlgorithmConcurrency {
			concurrent = append(concurrent, rule)
		} else {
			rates = append(rates, rule)
		}
	}
	if len(rates) > 0 {
		err = weir.Config{Rules: rates}.Validate()
	}
	return rates, concurrent, err
}
