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
"10/s burst 20". A bucket's burst is its limit unless given. The algorithms:
  token     token bucket, the default: a steady rate with room for bursts
  leaky     leaky bucket: here it admits what a token bucket does
  fixed     fixed window: a quota that renews at set times, as "1000/day fixed"
  sliding   sliding window: a count with no fresh allowance at a window's edge
  log       sliding log: never more than LIMIT in any PERIOD, as "5/10m log"
  calendar  a quota for each day, week or month, in UTC or the zone that follows,
            as "1000/day calendar Europe/Paris" or 1000/month
`

// ruleFlag collects the values of a repeated --rule.
type ruleFlag []string

func (f *ruleFlag) add(text string) error {
	*f = append(*f, text)
	return nil
}

func (f *ruleFlag) parse() ([]weir.Rule, error) {
	if len(*f) == 0 {
		return nil, errors.New(`no rule; give at least one, such as --rule "10/s burst 20"`)
	}
	rules := make([]weir.Rule, len(*f))
	for i, text := range *f {
		if err := rules[i].UnmarshalText([]byte(text)); err != nil {
			return nil, err
		}
	}
	return rules, weir.Config{Rules: rules}.Validate()
}
