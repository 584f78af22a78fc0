package replay

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir"
)

const maxMostDenied = 10

// logClock is the time of the request being replayed.
type logClock struct{ at int64 }

func (c *logClock) Now() time.Time { return time.Unix(0, c.at) }

// A trial is one policy's limiter and its denials.
type trial struct {
	limiter  *weir.Limiter
	byRule   []int64
	byClient []int64
}

// A judge puts requests, in time order, to every policy.
type judge struct {
	clients *clients
	clock   logClock
	trials  []trial

	requests int64
	start    int64
	byClient []int64
	history  history
}

func newJudge(policies [][]weir.Rule, c *clients) (*judge, error) {
	j := &judge{clients: c, history: newHistory(len(policies))}
	for _, rules := range policies {
		// A table that is at most half full has room for every key.
		limiter, err := weir.New(weir.Config{
			Rules: rules, Clock: &j.clock, SweepInterval: -1, MaxKeys: 2 * maxClients, WhenFull: weir.DenyNewKeys,
		})
		if err != nil {
			return nil, err
		}
		j.trials = append(j.trials, trial{limiter: limiter, byRule: make([]int64, len(rules))})
	}
	return j, nil
}

func (j *judge) add(batch []request) error {
	keys := j.clients.keys
	j.byClient = extend(j.byClient, len(keys))
	for i := range j.trials {
		j.trials[i].byClient = extend(j.trials[i].byClient, len(keys))
	}
	if j.requests == 0 {
		j.start = batch[0].at
	}
	j.requests += int64(len(batch))
	for _, r := range batch {
		j.clock.at = r.at
		j.byClient[r.client]++
		denied := j.history.count(r.at)
		for i := range j.trials {
			t := &j.trials[i]
			d := t.limiter.Take(keys[r.client], r.cost)
			if d.Allowed {
				continue
			}
			if d.Reason == weir.ReasonFull {
				return errors.New("the limiter has no room for another client; choose a coarser --key, or fewer logs")
			}
			denied[i]++
			t.byRule[d.RuleIndex]++
			t.byClient[r.client]++
		}
	}
	return nil
}

// finish writes the outcome to r.
func (j *judge) finish(r *Report) {
	r.Requests, r.Clients = j.requests, int64(len(j.clients.keys))
	r.Start, r.End = utc(j.start), utc(j.clock.at)
	for _, t := range j.trials {
		r.Policies = append(r.Policies, j.outcome(t))
	}
	r.Allowed, r.Denied = r.Policies[0].Allowed, r.Policies[0].Denied
	j.history.closeSecond()
	r.Busiest, r.Timeline = j.history.busiest, j.history.timeline
}

func (j *judge) outcome(t trial) Policy {
	p := Policy{MostDenied: []Client{}}
	var names []string
	for i, rule := range t.limiter.Rules() {
		names = append(names, rule.String())
		p.Rules = append(p.Rules, RuleCount{rule.String(), t.byRule[i]})
		p.Denied += t.byRule[i]
	}
	p.Name, p.Allowed = strings.Join(names, " + "), j.requests-p.Denied
	for n, denied := range t.byClient {
		if denied == 0 {
			continue
		}
		p.ClientsAffected++
		c := Client{j.clients.keys[n], j.byClient[n] - denied, denied}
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
