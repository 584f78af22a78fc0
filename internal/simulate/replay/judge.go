package replay

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir"
)

const maxMostDenied = 10

// logClock is the time of the request being replayed.
type logClock struct{ at int64 }

func (c *logClock) Now() time.Time { return time.Unix(0, c.at) }

// A judge puts requests, in time order, to every policy.
type judge struct {
	clients *clients
	clock   logClock
	trials  []*trial

	requests int64
	start    int64
	byClient []int64
	history  history
}

func newJudge(policies [][]weir.Rule, c *clients) *judge {
	j := &judge{clients: c, history: newHistory(len(policies))}
	for _, rules := range policies {
		j.trials = append(j.trials, newTrial(rules, &j.clock))
	}
	return j
}

func (j *judge) add(batch []request) error {
	j.byClient = extend(j.byClient, j.clients.len())
	for _, t := range j.trials {
		if err := t.grow(j.clients.len()); err != nil {
			return err
		}
	}
	if j.requests == 0 {
		j.start = batch[0].at
	}
	j.requests += int64(len(batch))
	for _, r := range batch {
		j.clock.at = r.at
		j.byClient[r.client]++
		denied := j.history.count(r.at)
		for i, t := range j.trials {
			if err := t.take(r, &denied[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

// finish writes the outcome to r.
func (j *judge) finish(r *Report) {
	r.Requests, r.Clients = j.requests, int64(j.clients.len())
	r.mostRequests = slices.Max(j.byClient)
	r.Start, r.End = utc(j.start), utc(j.clock.at)
	for _, t := range j.trials {
		r.Policies = append(r.Policies, j.outcome(t))
	}
	r.Allowed, r.Denied = r.Policies[0].Allowed, r.Policies[0].Denied
	j.history.closeSecond()
	r.Busiest, r.Timeline = j.history.busiest, j.history.timeline
}

func (j *judge) outcome(t *trial) Policy {
	p := Policy{MostDenied: []Client{}}
	var names []string
	for i, rule := range t.config.Rules {
		names = append(names, rule.String())
		p.Rules = append(p.Rules, RuleCount{rule.String(), t.byRule[i], isSubsecond(rule)})
		p.Denied += t.byRule[i]
	}
	p.Name, p.Allowed = strings.Join(names, " + "), j.requests-p.Denied
	for n, denied := range t.byClient {
		if denied == 0 {
			continue
		}
		p.ClientsAffected++
		c := Client{string(j.clients.key(uint32(n))), j.byClient[n] - denied, denied}
		at, _ := slices.BinarySearchFunc(p.MostDenied, c, func(a, b Client) int {
			return cmp.Or(cmp.Compare(b.Denied, a.Denied), cmp.Compare(a.Key, b.Key))
		})
		p.MostDenied = insertTop(p.MostDenied, at, c, maxMostDenied)
	}
	return p
}

// insertTop puts v at a place in a ranking that keeps only its first few.
func insertTop[T Client | Moment](ranking []T, at int, v T, keep int) []T {
	if at >= keep {
		return ranking
	}
	return slices.Insert(ranking[:min(len(ranking), keep-1)], at, v)
}
