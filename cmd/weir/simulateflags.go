package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/simulate/accesslog"
	"github.com/weir/weir/internal/simulate/replay"
)

const (
	maxPolicies = 8
	maxFiles    = 1000
)

const simulateHelp = `Usage: weir simulate --rule RULE [--rule RULE ...] [flags] [FILE ...]
       weir simulate --policy FILE [flags] [FILE ...]

Replays access logs through the limiter, on the logs' own time, and says who
would have been refused. It reads the logs of common servers and gateways, JSON
lines and CSV, plain or gzipped. Files are merged by time; "-" or no FILE is
standard input.

What to try:
  --rule RULE              a limit for each key; repeat it to stack up to 16
  --policy FILE            a whole policy, in JSON; repeat it to compare several.
                           Its store is never touched, and its concurrency rules
                           and waits are left out
  --compare POLICY         another candidate, tried in the same pass: a RULE, or
                           several joined by "+"; repeat it for up to 8 in all
  --suggest PERIOD         find the smallest sliding-log limit for PERIOD that
                           denies nothing to a share of the clients, or with
                           "PERIOD fixed" a fixed window's; needs no --rule
  --share PERCENT          that share (default 99%)

Input:
  --format NAME            common, combined, combined-xff, ingress-nginx, traefik,
                           haproxy, haproxy-tcp, envoy, istio, alb, elb, w3c,
                           caddy-console, json or csv (default: what fits)
  --log-format STRING      any other format, as nginx's log_format has it
  --key PART[,PART...]     what has a budget of its own: ip (default), path,
                           user-agent, header:NAME or field:NAME; for a policy
                           file, only who the report calls a client
  --trusted-proxy NETS     proxies whose X-Forwarded-For is believed: addresses
                           or networks, joined by commas
  --ipv6-prefix BITS       how much of an IPv6 address is a client (default 64)
  --time-field NAME        the field, or CSV column (name or number), of the time
  --ip-field NAME          the field of the client's address
  --cost-field NAME        the field of a request's cost, or "none" (default: that
                           of CSV as time,key,cost; else each counts as 1)
  --attribute NAME=FIELD   the field of a policy's attribute, if it has another
                           name: tenant=remote_user, tenant=header:X-Tenant, or
                           plan=none if no request has it; repeat it for more
  --time-zone ZONE         for times without one: Europe/Paris, +02:00 (default UTC)
  --date-order dmy|mdy     how to read dates such as 01/02/2026
  --max-clients N          stop at more keys than this, each of which takes about
                           135 bytes for a bucket (default and most: 16777216)
  --horizon DURATION       how far out of order a line may be (default 5m); lines
                           that miss their turn are counted and left out
  --generate PATTERN       in place of logs, traffic scaled to the first rule:
                           steady, bursts, or edge (a burst across a window's edge)

Output:
  --json                   print one JSON object in place of the text
  --html FILE              also write a page with a chart
  --show-keys              show keys and unreadable lines as they are; by default
                           only addresses are, since the rest may be credentials

` + ruleHelp + `
Examples:
  weir simulate --rule "10/s burst 20" --rule 300/min access.log access.log.1.gz
  weir simulate --policy policy.json --attribute tenant=remote_user access.log
  weir simulate --suggest 1m --share 99.9% access.log
  weir simulate --generate edge --rule "100/min fixed" --compare "100/min log"
`

type simulateOptions struct {
	replay   replay.Config
	log      accesslog.Options
	files    []string // "-" is standard input
	generate string   // empty: read logs
	json     bool
	html     string // empty: no page

	policyPaths     []string
	attributeFields map[string]string
}

func parseSimulateFlags(args []string) (o simulateOptions, err error) {
	var (
		rules, compare ruleFlag
		suggest, share string
		client         clientFlags
	)
	flags := newFlagSet()
	flags.Func("rule", "", rules.add)
	flags.Func("compare", "", compare.add)
	flags.StringVar(&suggest, "suggest", "", "")
	flags.StringVar(&share, "share", "99%", "")
	client.define(flags)
	o.definePolicyFlags(flags)
	for name, value := range map[string]*string{
		"format": &o.log.Format, "log-format": &o.log.LogFormat, "time-zone": &o.log.TimeZone, "date-order": &o.log.DateOrder,
		"time-field": &o.log.TimeField, "ip-field": &o.log.IPField, "cost-field": &o.log.CostField,
	} {
		flags.StringVar(value, name, "", "")
	}
	flags.IntVar(&o.replay.MaxClients, "max-clients", replay.MaxClients, "")
	horizon := flags.String("horizon", "5m", "")
	flags.StringVar(&o.generate, "generate", "", "")
	flags.BoolVar(&o.json, "json", false, "")
	flags.BoolVar(&o.log.ShowKeys, "show-keys", false, "")
	flags.StringVar(&o.html, "html", "", "")
	if o.files, err = parseAmongFiles(flags, args); err != nil {
		return o, err
	}
	given := map[string]bool{}
	flags.Visit(func(f *flag.Flag) { given[f.Name] = true })

	if o.replay.Policies, err = parsePolicies(rules, compare, given["suggest"] || given["policy"]); err != nil {
		return o, err
	}
	if given["suggest"] {
		if o.replay.Suggest, err = parseGoal(suggest, share); err != nil {
			return o, err
		}
	}
	o.log.Key, o.log.IP, o.log.Several = strings.Join(client.keys, ","), client.ip, len(o.files) > 1
	if err := o.checkPolicyFlags(given); err != nil {
		return o, err
	}
	o.replay.Horizon, err = time.ParseDuration(*horizon)
	switch {
	case err != nil || o.replay.Horizon < 0 || o.replay.Horizon > replay.MaxHorizon:
		return o, fmt.Errorf("--horizon is %q; write a duration from 0 to %.0fh, such as 90s, 10m or 24h", *horizon, replay.MaxHorizon.Hours())
	case o.replay.MaxClients < 1 || o.replay.MaxClients > replay.MaxClients:
		return o, fmt.Errorf("--max-clients is %d; use 1 to %d", o.replay.MaxClients, replay.MaxClients)
	case given["share"] && !given["suggest"]:
		return o, errors.New("--share is for a suggestion; add --suggest PERIOD, such as --suggest 1m")
	case given["html"] && (o.html == "" || o.html[0] == '-'):
		return o, fmt.Errorf("--html is %q; name a file, such as report.html", o.html)
	case given["generate"] && o.generate == "":
		return o, errors.New(`--generate is ""; name a pattern, such as steady`)
	case given["generate"] && len(o.files) > 0:
		return o, fmt.Errorf("--generate takes the place of logs; remove it or %q", o.files[0])
	case given["generate"] && len(o.replay.Policies) == 0:
		return o, errors.New("--generate scales its traffic to a rule; add one, such as --rule 100/min")
	case len(o.files) > maxFiles:
		return o, fmt.Errorf("%d files; name at most %d", len(o.files), maxFiles)
	}
	return o, cmp.Or(client.validate(), o.log.Validate())
}

// parseAmongFiles parses flags wherever they stand before a "--", and returns
// the other arguments.
func parseAmongFiles(flags *flag.FlagSet, args []string) (files []string, err error) {
	var last []string
	if i := slices.Index(args, "--"); i >= 0 {
		args, last = args[:i], args[i+1:]
	}
	for {
		if err := flags.Parse(args); err != nil {
			return nil, err
		}
		if flags.NArg() == 0 {
			return append(files, last...), nil
		}
		files, args = append(files, flags.Arg(0)), flags.Args()[1:]
	}
}

func parsePolicies(rules, compare ruleFlag, optional bool) (policies [][]weir.Rule, err error) {
	var texts []ruleFlag
	if len(rules) > 0 || len(compare) == 0 && !optional {
		texts = append(texts, rules)
	}
	for _, policy := range compare {
		texts = append(texts, strings.Split(policy, "+"))
	}
	policies = make([][]weir.Rule, len(texts))
	for i := range texts {
		var concurrent []weir.Rule
		if policies[i], concurrent, err = texts[i].parse(); err != nil {
			return nil, err
		}
		if len(concurrent) > 0 {
			return nil, fmt.Errorf("rule %q limits requests in flight, and a replay does not know when each ended; leave it out, and try it on live traffic with weir proxy --shadow", concurrent[0])
		}
	}
	return policies, nil
}

func parseGoal(period, share string) (*replay.Goal, error) {
	rule, err := weir.ParseRule("1/" + period + " log")
	if err != nil {
		rule, err = weir.ParseRule("1/" + period)
	}
	if err != nil || rule.Algorithm != weir.AlgorithmSlidingLog && rule.Algorithm != weir.AlgorithmFixedWindow {
		return nil, fmt.Errorf(`--suggest is %q; write a period of up to a year, such as 1m for a sliding log or "1d fixed" for a fixed window`, period)
	}
	number, isPercent := strings.CutSuffix(share, "%")
	percent, err := strconv.ParseFloat(number, 64)
	if err == nil && !isPercent && percent <= 1 {
		percent, err = strconv.ParseFloat(number+"e2", 64) // exact, as a product is not
	}
	if err != nil || !(percent > 0 && percent <= 100) {
		return nil, fmt.Errorf("--share is %q; write a percentage above 0 and up to 100, such as 99.9%%", share)
	}
	return &replay.Goal{Algorithm: rule.Algorithm, Period: rule.Period, Percent: percent}, nil
}
