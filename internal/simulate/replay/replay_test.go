package replay

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

const (
	second = int64(time.Second)
	epoch  = 1_767_225_600 * second
)

type events = []Event

type fakeLog struct {
	name   string
	events events
	read   int
}

func (l *fakeLog) Next() (Event, error) {
	if l.read == len(l.events) {
		return Event{}, io.EOF
	}
	l.read++
	return l.events[l.read-1], nil
}

func (l *fakeLog) Summary() Input {
	return Input{Name: l.name, Lines: int64(l.read)}
}

// traffic returns ten events a second from 100 uneven clients. Times are whole
// seconds, so that many tie, and trail by up to disorder seconds.
func traffic(seed uint64, n int, disorder int64) events {
	rng := rand.New(rand.NewPCG(seed, 0))
	all := make(events, n)
	for i := range all {
		all[i] = Event{
			UnixNano: epoch + (int64(i/10)-rng.Int64N(disorder+1))*second,
			Key:      fmt.Sprintf("c%d", rng.IntN(1+rng.IntN(100))),
			Cost:     rng.Int64N(4),
		}
	}
	return all
}

func sorted(all events) events {
	return slices.SortedStableFunc(slices.Values(all), func(a, b Event) int { return cmp.Compare(a.UnixNano, b.UnixNano) })
}

// denials counts each client's denials from the rules' definitions, by looking
// back over all that the client has been allowed.
func denials(all events, rules ...weir.Rule) (byKey map[string]int64, total int64) {
	byKey, allowed := map[string]int64{}, map[string]events{}
	for _, e := range sorted(all) {
		past := allowed[e.Key]
		if slices.ContainsFunc(rules, func(r weir.Rule) bool { return refuses(r, past, e) }) {
			byKey[e.Key]++
			total++
		} else {
			allowed[e.Key] = append(past, e)
		}
	}
	return byKey, total
}

func refuses(r weir.Rule, past events, e Event) bool {
	sum, period := e.Cost, int64(r.Period)
	for _, p := range slices.Backward(past) {
		age := e.UnixNano - p.UnixNano
		if r.Algorithm == weir.AlgorithmSlidingLog && age >= period ||
			r.Algorithm == weir.AlgorithmFixedWindow && p.UnixNano/period != e.UnixNano/period {
			break
		}
		// A bucket passes no more in any span than its burst and the refill.
		if sum += p.Cost; r.Algorithm == weir.AlgorithmTokenBucket && (sum-r.Burst)*(period/second) > r.Limit*(age/second) {
			return true
		}
	}
	return e.Cost > r.Capacity() || r.Algorithm != weir.AlgorithmTokenBucket && sum > r.Limit
}

func mustRun(t *testing.T, c Config, logs ...events) *Report {
	t.Helper()
	var sources []Source
	for i, l := range logs {
		sources = append(sources, &fakeLog{name: fmt.Sprint("log", i), events: l})
	}
	r, err := Run(t.Context(), c, sources...)
	require.NoError(t, err)
	return r
}

var perMinute = weir.SlidingLog(20, time.Minute)

func under(rule weir.Rule, horizon time.Duration) Config {
	return Config{Policies: [][]weir.Rule{{rule}}, Horizon: horizon}
}

func TestAgainstAnIndependentCount(t *testing.T) {
	policies := [][]weir.Rule{
		{perMinute},
		{weir.FixedWindow(20, time.Minute)},
		{weir.TokenBucket(13, time.Minute, 7)},
		{weir.TokenBucket(1, time.Second, 3), weir.FixedWindow(100, 5*time.Minute)},
	}
	logs := []events{traffic(1, 9000, 90), traffic(2, 5000, 0), traffic(3, 7, 90)}
	all := slices.Concat(logs...)
	r := mustRun(t, Config{Policies: policies, Horizon: 90 * time.Second}, logs...)
	assert.Zero(t, r.Late)
	assert.EqualValues(t, len(all), r.Requests)
	assert.Equal(t, r.Policies[0].Denied, r.Denied)

	for i, p := range r.Policies {
		byKey, denied := denials(all, policies[i]...)
		require.Positive(t, denied)
		assert.Equal(t, denied, p.Denied, p.Name)
		assert.Equal(t, r.Requests-denied, p.Allowed, p.Name)
		assert.EqualValues(t, len(byKey), p.ClientsAffected, p.Name)
		require.Len(t, p.MostDenied, maxMostDenied)
		for _, c := range p.MostDenied {
			assert.Equal(t, byKey[c.Key], c.Denied)
			delete(byKey, c.Key)
			for _, other := range byKey {
				assert.LessOrEqual(t, other, c.Denied)
			}
		}
		for _, point := range r.Timeline.Points {
			denied -= point.Denied[i]
		}
		assert.Zero(t, denied, "the timeline holds every denial")
	}

	bySecond, byStep := map[int64]int64{}, map[int64]int64{}
	for _, e := range all {
		bySecond[e.UnixNano]++
		byStep[e.UnixNano/second/5*5]++
	}
	require.EqualValues(t, 5, r.Timeline.StepSeconds)
	assert.Len(t, r.Timeline.Points, len(byStep))
	for _, p := range r.Timeline.Points {
		assert.Equal(t, byStep[p.Time.Unix()], p.Requests)
	}
	require.Len(t, r.Busiest, maxBusiest)
	for _, m := range r.Busiest {
		assert.Equal(t, bySecond[m.Time.UnixNano()], m.Requests)
		delete(bySecond, m.Time.UnixNano())
		for _, other := range bySecond {
			require.LessOrEqual(t, other, m.Requests)
		}
	}
}

func TestManyClientsStayApart(t *testing.T) {
	const n = 20*groupSize + 1
	all := make(events, 3*n)
	for i := range all {
		all[i] = Event{UnixNano: epoch + int64(i), Key: strconv.Itoa(i % n), Cost: 1}
	}
	r := mustRun(t, under(weir.TokenBucket(1, time.Hour, 2), 0), all)
	assert.Equal(t, []int64{n, n, 2 * n, n}, []int64{r.Clients, r.Policies[0].ClientsAffected, r.Allowed, r.Denied})
}

func TestOrderOfSourcesDoesNotMatter(t *testing.T) {
	a, b := traffic(1, 3000, 5), traffic(2, 3000, 5)
	c := under(perMinute, time.Minute)
	backwards, err := Run(t.Context(), c, &fakeLog{name: "log1", events: b}, &fakeLog{name: "log0", events: a})
	require.NoError(t, err)
	assert.Equal(t, mustRun(t, c, a, b), backwards)
}

func TestStragglersAreReportedWithAHorizonThatWorks(t *testing.T) {
	all := traffic(1, 9000, 0)
	all[8000].UnixNano = epoch
	r := mustRun(t, under(perMinute, time.Minute), all)
	assert.EqualValues(t, 1, r.Late)
	_, denied := denials(slices.Delete(slices.Clone(all), 8000, 8001), perMinute)
	assert.Equal(t, []int64{8999 - denied, denied}, []int64{r.Allowed, r.Denied})
	require.Len(t, r.Notes, 1)
	require.Contains(t, r.Notes[0], "--horizon 11m6s")
	assert.Zero(t, mustRun(t, under(perMinute, 666*time.Second), all).Late)
}

func TestWildTimesSpoilNothingElse(t *testing.T) {
	clean := traffic(1, 5000, 30)
	stack := []weir.Rule{perMinute, weir.TokenBucket(13, time.Minute, 7), weir.FixedWindow(40, 3*time.Minute)}
	_, denied := denials(clean, stack...)
	c := Config{Policies: [][]weir.Rule{stack}, Horizon: 30 * time.Second}
	for _, year := range []int{1700, 1951, 1970, 2099, 2199, 2250} {
		for _, at := range []int{0, batchSize - 1, batchSize, 4000, len(clean)} {
			wild := Event{UnixNano: time.Date(year, 1, 1, 0, 0, 0, 0, time.UTC).UnixNano(), Key: "c0", Cost: 1}
			r := mustRun(t, c, slices.Insert(slices.Clone(clean), at, wild))
			assert.Equal(t, denied, r.Denied, "%d at %d", year, at)
			assert.EqualValues(t, len(clean)+1, r.Requests+r.Late+r.Unreadable)
			assert.LessOrEqual(t, r.Late+r.Unreadable, int64(1))
			assert.Equal(t, year == 1700 || year == 2250, r.Unreadable == 1)
			assert.EqualValues(t, 1, r.Timeline.StepSeconds)
		}
	}
}

func TestFullBuffer(t *testing.T) {
	const limit = 10_000
	small := func(all events) *merger {
		m := newMerger([]Source{&fakeLog{events: all}}, int64(time.Hour))
		m.limit = limit
		return m
	}
	all := traffic(1, 20_000, 5)
	m, n := small(all), 0
	require.NoError(t, m.each(t.Context(), func(batch []request) error {
		n += len(batch)
		assert.Less(t, m.held, limit+5*batchSize)
		return nil
	}))
	assert.True(t, m.overflowed)
	assert.Equal(t, len(all), n, "mild disorder loses nothing")

	all[19_000].UnixNano = epoch
	r, err := under(perMinute, time.Hour).run(t.Context(), small(all))
	require.NoError(t, err)
	require.EqualValues(t, 1, r.Late)
	assert.Contains(t, r.Notes[0], "filled the buffer")
}

func TestSuggestionIsTheSmallestLimit(t *testing.T) {
	all := traffic(1, 6000, 20)
	for _, algorithm := range []weir.Algorithm{weir.AlgorithmSlidingLog, weir.AlgorithmFixedWindow} {
		for _, percent := range []float64{50, 90.5, 100} {
			c := Config{Suggest: &Goal{algorithm, time.Minute, percent}, Horizon: time.Minute}
			alone := mustRun(t, c, all)
			rule, err := weir.ParseRule(alone.Suggestion.Rule)
			require.NoError(t, err)
			require.Equal(t, algorithm, rule.Algorithm)
			less := rule
			less.Limit--
			c.Policies = [][]weir.Rule{{rule}, {less}}
			r := mustRun(t, c, all)
			assert.Equal(t, alone.Suggestion, r.Suggestion)
			assert.Equal(t, alone.Policies[0], r.Policies[0])

			needed := percent * float64(r.Clients) / 100
			assert.Equal(t, r.Clients-r.Policies[0].ClientsAffected, r.Suggestion.Untouched)
			assert.GreaterOrEqual(t, float64(r.Suggestion.Untouched), needed, rule)
			assert.Less(t, float64(r.Clients-r.Policies[1].ClientsAffected), needed, less)
		}
	}
}

func TestErrors(t *testing.T) {
	_, err := Run(t.Context(), under(perMinute, 0), &fakeLog{name: "a", events: traffic(1, 5, 0)}, &fakeLog{name: "b"})
	assert.EqualError(t, err, "b has no readable line: the file is empty")

	costly := slices.Repeat(events{{UnixNano: epoch, Cost: 1 << 62}}, 20_000)
	_, err = Run(t.Context(), Config{Suggest: &Goal{weir.AlgorithmSlidingLog, time.Hour, 100}}, &fakeLog{events: costly})
	assert.ErrorContains(t, err, "no limit is large enough")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = Run(ctx, under(perMinute, 0), &fakeLog{events: costly})
	assert.ErrorIs(t, err, context.Canceled)

	c := newClients()
	c.room = 1
	_, err = c.number("a")
	require.NoError(t, err)
	_, err = c.number("b")
	assert.ErrorContains(t, err, "coarser --key")
	full := peaks{goal: Goal{weir.AlgorithmSlidingLog, time.Hour, 100}, clients: c, held: maxSpan}
	assert.ErrorContains(t, full.add(make([]request, 2)), `--suggest "1h0m0s fixed"`)
}

func TestSuggestRefusesOtherAlgorithms(t *testing.T) {
	_, err := Run(t.Context(), Config{Suggest: &Goal{weir.AlgorithmSlidingWindow, time.Hour, 100}}, &fakeLog{events: events{{UnixNano: epoch, Cost: 1}}})
	assert.ErrorContains(t, err, "no limit can be suggested for the algorithm sliding")
}
