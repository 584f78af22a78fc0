package envoy_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// This file compares a Service with the rules written out plainly, for fixed windows.

// A modelLimit is a node's or an override's.
type modelLimit struct {
	requests       int
	unit           string
	name, replaces string
	isShadow       bool
}

type modelDescriptor struct {
	key, value string
	cost       int // -1 for the call's
	isRefund   bool
	override   *modelLimit
}

type model struct {
	nodes  map[string]modelLimit // by "key=value", where the value may be empty
	counts map[string]int
	seen   map[string]int // how often each rare thing has happened
}

var modelUnits = map[string]time.Duration{"MINUTE": time.Minute, "HOUR": time.Hour}

// change gives m new nodes, and returns them as text. Each key has a node of each unit, so an override always
// has the same counter.
func (m *model) change(random *rand.Rand) (nodes []string) {
	m.nodes = map[string]modelLimit{}
	for _, key := range []string{"a", "b", "c"} {
		for i, value := range []string{"", "x", "y"} {
			l := modelLimit{requests: random.IntN(12), unit: []string{"MINUTE", "HOUR"}[i%2], name: key, isShadow: random.IntN(5) == 0}
			if value == "y" && random.IntN(2) == 0 {
				continue
			}
			replaces := ""
			if key != "a" && random.IntN(4) == 0 {
				l.replaces, replaces = "a", "{name: a}"
			}
			m.nodes[key+"="+value] = l
			nodes = append(nodes, fmt.Sprintf("{key: %s, value: '%s', shadow_mode: %t, rate_limit: {name: %s, unit: %s, requests_per_unit: %d, replaces: [%s]}}",
				key, value, l.isShadow, l.name, l.unit, l.requests, replaces))
		}
	}
	return nodes
}

func (m *model) limitOf(d modelDescriptor) modelLimit {
	if d.override != nil {
		return *d.override
	}
	if l, ok := m.nodes[d.key+"="+d.value]; ok {
		return l
	}
	return m.nodes[d.key+"="]
}

// decide returns the statuses of descriptors that all differ, as a rig's send does.
func (m *model) decide(now time.Time, addend int, call []modelDescriptor) string {
	words := make([]string, len(call))
	var charges []func() // made if the call passes
	for i, d := range call {
		l, cost := m.limitOf(d), d.cost
		if cost < 0 {
			cost = max(addend, 1)
		}
		key := fmt.Sprint(d.key, d.value, l.unit, now.Truncate(modelUnits[l.unit]))
		count := m.counts[key]
		switch {
		case l.name != "" && slices.ContainsFunc(call, func(o modelDescriptor) bool { return m.limitOf(o).replaces == l.name }):
			words[i] = "none"
			m.seen["replaced"]++
		case d.isRefund:
			m.counts[key] = max(count-cost, 0)
			words[i] = fmt.Sprint(max(l.requests-m.counts[key], 0))
			m.seen[fmt.Sprint("refund beyond the room for debt: ", count > 2*l.requests+1)]++
		case count+cost <= l.requests:
			words[i] = fmt.Sprint(l.requests - count)
			charges = append(charges, func() { m.counts[key], words[i] = count+cost, fmt.Sprint(l.requests-count-cost) })
		default:
			if words[i] = "over"; l.isShadow {
				words[i] = "0"
			}
			if d.cost > 0 {
				m.counts[key] = max(count, min(count+cost, max(2*l.requests, 1)))
			}
			m.seen[fmt.Sprint("over in shadow mode: ", l.isShadow, ", cost: ", min(d.cost, 1))]++
		}
	}
	if !slices.Contains(words, "over") {
		for _, charge := range charges {
			charge()
		}
	}
	return strings.Join(words, " ")
}

func randomCall(random *rand.Rand) (call []modelDescriptor, texts []string) {
	for _, i := range random.Perm(9)[:1+random.IntN(3)] {
		d := modelDescriptor{key: "abc"[i/3:][:1], value: "xyz"[i%3:][:1], cost: -1, isRefund: random.IntN(5) == 0}
		text := d.key + "=" + d.value
		if random.IntN(2) == 0 {
			d.cost = []int{0, 0, 1, 2, 5, 30}[random.IntN(6)]
			text += fmt.Sprint(" cost=", d.cost)
		}
		if d.isRefund {
			text += " refund"
		}
		if random.IntN(5) == 0 {
			d.override = &modelLimit{requests: random.IntN(20), unit: []string{"MINUTE", "HOUR"}[random.IntN(2)]}
			text += fmt.Sprintf(" limit=%d/%s", d.override.requests, d.override.unit)
		}
		call, texts = append(call, d), append(texts, text)
	}
	return call, texts
}

func TestRandomCallsAgreeWithAModel(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		random := rand.New(rand.NewPCG(1, 2))
		m := &model{counts: map[string]int{}, seen: map[string]int{}}
		r.open(m.change(random)...)
		for step := range 3000 {
			switch random.IntN(60) {
			case 0:
				r.reload(m.change(random)...)
			case 1, 2:
				// Half a minute of each window is always left, since Redis expires keys in real time.
				r.clock.Advance(time.Duration(1+random.IntN(20)) * time.Minute)
			}
			descriptors, texts := randomCall(random)
			call := callOf(texts...)
			call.HitsAddend = random.Uint32N(4)
			want := m.decide(r.clock.Now(), int(call.GetHitsAddend()), descriptors)
			require.Equal(t, want, r.send(call), "step %d: %q, each %d, under %v", step, texts, call.GetHitsAddend(), m.nodes)
		}
		require.Len(t, m.seen, 9, "%v", m.seen)
	})
}
