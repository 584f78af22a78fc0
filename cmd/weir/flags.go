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
"10/s burst 20". The default is a token bucket whose burst is its limit.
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
