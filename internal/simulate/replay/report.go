// Package replay runs recorded requests through real limiters, on the
// requests' own time, and reports who would have been refused.
package replay

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"
)

// A Report is the outcome of one replay. Its times are in UTC. Keys, names and
// the text of problems come from the logs unchanged: they may hold any bytes,
// and whatever shows them must escape them.
type Report struct {
	// Allowed and Denied repeat those of the first policy.
	Allowed int64 `json:"allowed"`
	Denied  int64 `json:"denied"`

	Requests int64     `json:"requests"` // replayed: each policy's allowed, denied and invalid
	Clients  int64     `json:"clients"`  // distinct keys among them
	Start    time.Time `json:"start"`    // of the first request
	End      time.Time `json:"end"`      // of the last

	// Policies has at least one element. When only a suggestion was asked for,
	// it is the suggested rule.
	Policies   []Policy    `json:"policies"`
	Suggestion *Suggestion `json:"suggestion,omitempty"`

	Busiest  []Moment `json:"busiest"` // most requests first; at most 5
	Timeline Timeline `json:"timeline"`

	Inputs         []Input `json:"inputs"`
	Unreadable     int64   `json:"unreadable"` // the sum over Inputs
	Late           int64   `json:"late"`       // the sum over Inputs
	HorizonSeconds float64 `json:"horizon_seconds"`
	// Notes are sentences that qualify the totals. Show every one.
	Notes []string `json:"notes"`

	mostRequests int64 // of one client
	fingerprint  fingerprint
	fractions    bool // a time was not a whole second
}

// A Policy is the outcome for one set of stacked rules, or for a policy file.
type Policy struct {
	Name            string      `json:"name"`             // the rules' text, joined by " + ", or the file's name
	Rules           []RuleCount `json:"rules"`            // empty for a file
	Limits          []Limit     `json:"limits,omitempty"` // of a file
	Allowed         int64       `json:"allowed"`
	Denied          int64       `json:"denied"`
	Invalid         int64       `json:"invalid,omitempty"` // requests whose attributes a file refuses
	ClientsAffected int64       `json:"clients_affected"`  // denied at least once
	MostDenied      []Client    `json:"most_denied"`       // most denials first
}

// A Limit is the outcome for one limit of a policy file. Where several refuse a request, the
// one with the longest wait has the denial.
type Limit struct {
	Name      string      `json:"name"`
	Shadow    bool        `json:"shadow,omitempty"`
	Allowed   int64       `json:"allowed"`              // the requests that were charged to it
	Denied    int64       `json:"denied"`               // by its rules and its bans
	Banned    int64       `json:"banned"`               // those of them that came during a ban
	WouldDeny int64       `json:"would_deny,omitempty"` // but for shadow mode
	Rules     []RuleCount `json:"rules"`                // with the numbers of no plan
}

// A RuleCount is a rule and the denials put down to it. Where several rules
// refuse a request, the one with the longest wait has the denial.
type RuleCount struct {
	Rule      string `json:"rule"`
	Denied    int64  `json:"denied"`
	WouldDeny int64  `json:"would_deny,omitempty"` // but for shadow mode

	subsecond bool // the rule tells apart requests within one second
}

// A Client is one key's outcome under one policy.
type Client struct {
	Key     string `json:"key"`
	Allowed int64  `json:"allowed"`
	Denied  int64  `json:"denied"`
}

// A Moment is one second of traffic.
type Moment struct {
	Time     time.Time `json:"time"`
	Requests int64     `json:"requests"`
	Denied   []int64   `json:"denied"` // for each policy
}

// A Timeline counts requests in steps of equal length. Steps with no request
// are left out, so two points may be any distance apart.
type Timeline struct {
	StepSeconds int64   `json:"step_seconds"` // at least 1
	Points      []Point `json:"points"`       // in time order; at most MaxPoints
}

// MaxPoints bounds the points of a [Timeline].
const MaxPoints = 600

// A Point is one step of a [Timeline]. Policy i did not deny Requests − Denied[i].
type Point struct {
	Time     time.Time `json:"time"` // when the step begins
	Requests int64     `json:"requests"`
	Denied   []int64   `json:"denied"` // for each policy
}

// A Suggestion is the smallest limit for a period that denies nothing to a
// share of the clients.
type Suggestion struct {
	Rule          string  `json:"rule"` // as --rule takes it
	Algorithm     string  `json:"algorithm"`
	Limit         int64   `json:"limit"`
	PeriodSeconds float64 `json:"period_seconds"`
	Percent       float64 `json:"percent"`           // the share asked for, up to 100
	Untouched     int64   `json:"clients_untouched"` // of the report's Clients
}

// An Input is one file, or one generated pattern.
type Input struct {
	Name      string   `json:"name"`
	Format    string   `json:"format"`
	Wrappers  []string `json:"wrappers"`   // what was taken off its lines, such as syslog
	TimeField string   `json:"time_field"` // these three as the log names them
	KeyFields []string `json:"key_fields"`
	CostField string   `json:"cost_field"` // empty if each request costs 1
	// Attributes has the fields that each attribute of the policy files was found in.
	Attributes map[string]string `json:"attributes,omitempty"`
	Lines      int64             `json:"lines"`
	Requests   int64             `json:"requests"`   // read from it
	Unreadable int64             `json:"unreadable"` // lines skipped, with those too long
	TooLong    int64             `json:"too_long"`
	Late       int64             `json:"late"`     // requests too far out of order to be replayed
	Problems   []Problem         `json:"problems"` // the first few unreadable lines

	// Notes qualify how it was read. The report has them among its own.
	Notes []string `json:"-"`
	// Hidden is set if its text is kept out of the report, since it may hold credentials.
	Hidden bool `json:"-"`
}

// Reading says how the input was read, as in "haproxy in syslog; key: ip; cost: 1 each".
func (in Input) Reading() string {
	text := in.Format
	if len(in.Wrappers) > 0 {
		text += " in " + strings.Join(in.Wrappers, ", ")
	}
	if len(in.KeyFields) > 0 {
		text += "; key: " + strings.Join(in.KeyFields, ", ")
	}
	if in.CostField != "" || len(in.KeyFields) > 0 && in.Attributes == nil {
		text += "; cost: " + cmp.Or(in.CostField, "1 each")
	}
	for _, name := range slices.Sorted(maps.Keys(in.Attributes)) {
		text += "; " + name + ": " + in.Attributes[name]
	}
	return text
}

// A Problem is an unreadable line.
type Problem struct {
	Line   int64  `json:"line"`
	Reason string `json:"reason"`
	Text   string `json:"text"`
}
