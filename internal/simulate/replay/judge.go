package replay

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

const maxMostDenied = 10

// logClock is the time of the request being replayed.
type logClock struct{ at int64 }

func (c *logClock) Now() time.Time { return time.Unix(0, c.at) }

// A judge puts requests, in time order, to every policy.
type judge struct {
	clients *clients
	clock   logClock
	files   []*fileTrial
	trials  []*trial
	values  *Values // the attributes of the batch that it is given

	requests int64
	start    int64
	byClient []int64
	history  history
}

func newJudge(c Config, m *merger) (*judge, error) {
	j := &judge{clients: m.clients, values: &m.values, history: newHistory(len(c.Files) + len(c.Policies))}
	for _, rules := range c.Policies {
		j.trials = append(j.trials, newTrial(rules, &j.clock))
	}
	width := 0
	for _, f := range c.Files {
		t, err := newFileTrial(f, &j.clock, m.clients.limit, c.ShowKeys)
		if err != nil {
			return nil, err
		}
		j.files, width = append(j.files, t), width+len(f.Attributes)
	}
	if width == 0 {
		return j, nil
	}
	return j, m.carry(width)
}

func (j *judge) add(batch []request) error {
	j.byClient = extend(j.byClient, j.clients.len())
	for _, t := range j.files {
		t.grow(j.clients.len())
	}
	for _, t := range j.trials {
		if err := t.grow(j.clients.len()); err != nil {
			return err
		}
	}
	if j.requests == 0 {
		j.start = batch[0].at
	}
	j.requests += int64(len(batch))
	values := *j.values
	for _, r := range batch {
		j.clock.at = r.at
		j.byClient[r.client]++
		denied := j.history.count(r.at)
		for i, t := range j.files {
			if err := t.take(r, &values, &denied[i]); err != nil {
				return err
			}
		}
		for i, t := range j.trials {
			if err := t.take(r, &denied[len(j.files)+i]); err != nil {
				return err
			}
		}
	}
	return nil
}

// finish writes the outcome to r.
func (j *judge) finish(r *Report) error {
	r.Requests, r.Clients = j.requests, int64(j.clients.len())
	r.mostRequests = slices.Max(j.byClient)
	r.Start, r.End = utc(j.start), utc(j.clock.at)
	for _, t := range j.files {
		if err := t.finish(); err != nil {
			return err
		}
		p := j.outcome(t.byClient, t.invalidByClient)
		p.Name, p.Limits = t.Name, t.limits
		r.Policies, r.Notes = append(r.Policies, p), append(r.Notes, t.notesOn(&p, j.clients.len())...)
	}
	for _, t := range j.trials {
		p := j.outcome(t.byClient, nil)
		var names []string
		for i, rule := range t.config.Rules {
			names = append(names, rule.String())
			p.Rules = append(p.Rules, RuleCount{Rule: rule.String(), Denied: t.byRule[i], subsecond: isSubsecond(rule)})
		}
		p.Name = strings.Join(names, " + ")
		r.Policies = append(r.Policies, p)
	}
	r.Allowed, r.Denied = r.Policies[0].Allowed, r.Policies[0].Denied
	j.history.closeSecond()
	r.Busiest, r.Timeline = j.history.busiest, j.history.timeline
	return nil
}

// outcome sums up each client's denied and invalid requests. The second list may be nil.
func (j *judge) outcome(deniedByClient, invalidByClient []int64) Policy {
	p := Policy{Rules: []RuleCount{}, MostDenied: []Client{}}
	for n, denied := range deniedByClient {
		var invalid int64
		if invalidByClient != nil {
			invalid = invalidByClient[n]
		}
		p.Denied, p.Invalid = p.Denied+denied, p.Invalid+invalid
		if denied == 0 {
			continue
		}
		p.ClientsAffected++
		c := Client{string(j.clients.key(uint32(n))), j.byClient[n] - denied - invalid, denied}
		at, _ := slices.BinarySearchFunc(p.MostDenied, c, func(a, b Client) int {
			return cmp.Or(cmp.Compare(b.Denied, a.Denied), cmp.Compare(a.Key, b.Key))
		})
		p.MostDenied = insertTop(p.MostDenied, at, c, maxMostDenied)
	}
	p.Allowed = j.requests - p.Denied - p.Invalid
	return p
}

// insertTop puts v at a place in a ranking that keeps only its first few.
func insertTop[T Client | Moment](ranking []T, at int, v T, keep int) []T {
	if at >= keep {
		return ranking
	}
	return slices.Insert(ranking[:min(len(ranking), keep-1)], at, v)
}
