package replay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/policy"
)

// defaultShareKeys is how many keys package fair keeps the usage of, unless it is told otherwise.
const defaultShareKeys = 1 << 16

// A fileTrial is the policy of one file at work, and its denials.
type fileTrial struct {
	*PolicyFile
	policy     *policy.Policy
	attributes policy.Attributes // of the request being decided
	maxKeys    int               // of each limit
	showKeys   bool

	limits          []Limit // in the file's order, as its monitors are
	byName          map[string]*Limit
	byClient        []int64
	invalidByClient []int64
	firstInvalid    string
}

// newFileTrial opens f's policy in memory. It needs no closing, since nothing runs in the background.
func newFileTrial(f *PolicyFile, clock weir.Clock, maxKeys int, showKeys bool) (t *fileTrial, err error) {
	t = &fileTrial{PolicyFile: f, attributes: policy.Attributes{}, maxKeys: maxKeys, showKeys: showKeys, byName: map[string]*Limit{}}
	t.policy, err = policy.Open(f.config, policy.Options{Clock: clock, Local: t.newLimiter, Monitor: monitor.Config{TopKeys: -1}})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.Name, err)
	}
	t.limits = make([]Limit, len(f.config.Limits))
	for i, m := range t.policy.Monitors() {
		l := &t.limits[i]
		l.Name, l.Shadow, t.byName[m.Name()] = m.Name(), m.Shadow(), l
		for _, rule := range m.Rules() {
			l.Rules = append(l.Rules, RuleCount{Rule: rule.Named("").String(), subsecond: isSubsecond(rule)})
		}
	}
	return t, nil
}

// newLimiter returns one that evicts no key. A table that is at most half full has room for every one.
func (t *fileTrial) newLimiter(_ string, c weir.Config) (*weir.Limiter, func() error, error) {
	c.MaxKeys, c.WhenFull, c.SweepInterval = 2*t.maxKeys, weir.DenyNewKeys, -1
	l, err := weir.New(c)
	return l, l.Close, err
}

// grow makes room for n clients.
func (t *fileTrial) grow(n int) {
	t.byClient, t.invalidByClient = extend(t.byClient, n), extend(t.invalidByClient, n)
}

// take decides r at the clock's time, and counts a denial in denied too. It takes the values
// of its attributes from the front of values.
func (t *fileTrial) take(r request, values *Values, denied *int64) error {
	for i := range t.Attributes {
		t.attributes[t.Attributes[i].Name] = values.cut()
	}
	ticket, err := t.policy.Acquire(context.Background(), t.attributes)
	switch {
	case errors.Is(err, policy.ErrAttributes) || errors.Is(err, weir.ErrInvalidClaims):
		if t.invalidByClient[r.client]++; t.firstInvalid == "" {
			t.firstInvalid = fmt.Sprintf("The first, at %s UTC: %s", utc(r.at).Format(time.DateTime), t.cause(err))
		}
		return nil
	case err != nil:
		return fmt.Errorf("%s: %w", t.Name, err)
	case ticket.Allowed:
		return nil
	}
	l := t.byName[ticket.DeniedBy]
	switch ticket.Reason {
	case weir.ReasonFull:
		return t.full(l)
	case weir.ReasonBlocked:
		l.Banned++
	default: // the ticket's own Decision does not name the rule of a hidden limit
		l.Rules[ticket.Decisions()[ticket.Claim].RuleIndex].Denied++
	}
	*denied++
	l.Denied++
	t.byClient[r.client]++
	return nil
}

func (t *fileTrial) full(l *Limit) error {
	return fmt.Errorf("%s: limit %q has more than %d keys in use (--max-clients); give it a coarser key, or replay fewer logs", t.Name, l.Name, t.maxKeys)
}

var quoted = regexp.MustCompile(`"(?:[^"\\]|\\.)+"|""`)

// cause returns the text of a policy's error. That quotes a request's values, which may be
// credentials, so by default the only quotations kept are the file's own names.
func (t *fileTrial) cause(err error) string {
	text := strings.TrimPrefix(err.Error(), policy.ErrAttributes.Error()+": ")
	return quoted.ReplaceAllStringFunc(text, func(quotation string) string {
		word, _ := strconv.Unquote(quotation)
		if t.showKeys || quotation == `""` || t.byName[word] != nil || slices.Contains(t.plans, word) {
			return quotation
		}
		return "(hidden)"
	})
}

// finish adds to the limits what only their monitors have seen.
func (t *fileTrial) finish() error {
	for i, m := range t.policy.Monitors() {
		l := &t.limits[i]
		for j, counts := range m.Snapshot().Rules {
			if counts.Denied.Full+counts.Shadowed.Full > 0 {
				return t.full(l)
			}
			l.Rules[j].WouldDeny = counts.Shadowed.Total()
			l.WouldDeny += counts.Shadowed.Total()
			l.Allowed += counts.Allowed
		}
	}
	return nil
}

// notesOn returns what qualifies p, which is t's outcome for so many clients.
func (t *fileTrial) notesOn(p *Policy, clients int) []string {
	notes := slices.Clone(t.notes)
	for _, l := range t.config.Limits {
		if most := cmp.Or(l.MaxKeys, defaultShareKeys); len(l.Share) > 0 && clients > most {
			notes = append(notes, fmt.Sprintf("%s: the share %s forgets its least used keys beyond %d (max_keys), as it would live.", t.Name, l.Name, most))
		}
	}
	if p.Invalid > 0 {
		notes = append(notes, fmt.Sprintf("%s: %d of %d requests are invalid, which a server answers with 400, and count as neither allowed nor denied. %s.",
			t.Name, p.Invalid, p.Invalid+p.Allowed+p.Denied, t.firstInvalid))
	}
	return notes
}
