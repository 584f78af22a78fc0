package monitor

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/weir/weir"
)

// lookupTimeout bounds the time that one backend may take to report a key's usage.
const lookupTimeout = 2 * time.Second

// A keyReport is what one Monitor knows of a key that was looked up.
type keyReport struct {
	Limiter string      `json:"limiter"`
	Key     string      `json:"key"` // its name
	Denials int64       `json:"denials"`
	Usage   []ruleUsage `json:"usage,omitempty"`
	Error   string      `json:"error,omitempty"` // why there is no usage
}

// A ruleUsage is where a key stands under one rule. The times are in seconds.
type ruleUsage struct {
	Rule       string  `json:"rule"`
	Limit      int64   `json:"limit"`
	Used       int64   `json:"used"`
	Remaining  int64   `json:"remaining"`
	Reason     string  `json:"reason"` // why a call would be denied now
	RetryAfter float64 `json:"retry_after"`
	ResetAfter float64 `json:"reset_after"`
	Fallback   bool    `json:"fallback,omitempty"` // the backend is down, and its stand-in answered
}

// IsUnlimited tells the page to show a word in place of Limit and Remaining.
func (u ruleUsage) IsUnlimited() bool { return u.Limit == weir.Unlimited }

// lookUp reports on the recently denied key that typed stands for, or else on typed itself.
func (m *Monitor) lookUp(ctx context.Context, typed string) keyReport {
	key, denials := m.findDenied(typed)
	report := keyReport{Limiter: m.Name(), Key: m.KeyName(key), Denials: denials}
	usage, err := m.usage(ctx, key)
	if err != nil {
		report.Error = m.names.errorText(err, key)
		return report
	}
	for i, d := range usage {
		report.Usage = append(report.Usage, ruleUsage{
			Rule:       m.rules.find(d.Rule, uint8(i)).label,
			Limit:      d.Limit,
			Used:       d.Limit - d.Remaining + d.Debt,
			Remaining:  d.Remaining,
			Reason:     d.Reason.String(),
			RetryAfter: d.RetryAfter.Seconds(),
			ResetAfter: d.ResetAfter.Seconds(),
			Fallback:   d.Fallback,
		})
	}
	return report
}

// usage asks the backend directly, so that m counts nothing, not even a failure.
func (m *Monitor) usage(ctx context.Context, key string) ([]weir.Decision, error) {
	reader, ok := m.Unwrap().(interface {
		UsageContext(context.Context, string) ([]weir.Decision, error)
	})
	if !ok {
		return nil, fmt.Errorf("a %T has no UsageContext; give it one, or build it with weir.Wrap", m.Unwrap())
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	return reader.UsageContext(ctx, key)
}

// findDenied returns the recently denied key that is typed, or else the most denied one that is
// typed after a label. If there is neither, it returns typed and 0.
func (m *Monitor) findDenied(typed string) (key string, denials int64) {
	if m.top == nil {
		return typed, 0
	}
	_, denied := m.top.merge()
	if k, ok := denied[m.names.hash(typed)]; ok {
		return typed, k.denials
	}
	labels := map[string]bool{}
	for _, k := range denied {
		for _, label := range labelsOf(k.start) {
			labels[label] = true
		}
	}
	key = typed
	for label := range labels {
		if k := denied[m.names.hash(label+typed)]; k.denials > denials {
			key, denials = label+typed, k.denials
		}
	}
	return key, denials
}

// labelsOf returns what may come before a token in key. For "Authorization=Bearer abc" that is
// "Authorization=" and "Authorization=Bearer ".
func labelsOf(key string) []string {
	name, value, ok := strings.Cut(key, "=")
	if !ok {
		return nil
	}
	labels := []string{name + "="}
	if scheme, _, ok := strings.Cut(value, " "); ok {
		labels = append(labels, name+"="+scheme+" ")
	}
	return labels
}
