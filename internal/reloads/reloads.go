// Package reloads has the test that a policy loses nothing when it is reloaded under traffic. It is
// a package so that the root module can run it in memory, and another on Redis.
package reloads

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/policy"
)

const (
	workers = 3
	tenants = 8
	// held is how many tickets a worker keeps open. It also keeps its first until the end.
	held = 5
	// forever is a period whose edge a test will not cross.
	forever = 360 * 24 * time.Hour
	plenty  = 1_000_000_000
)

var plans = []string{"p0", "p1", "p2"}

type scene struct {
	*testing.T
	policy *policy.Policy
	store  policy.Store
	random *rand.Rand // for the reloads

	reloads atomic.Int64          // how many have begun
	calls   atomic.Int64          // requests that have been answered
	spanned atomic.Int64          // tickets that were open across a reload
	owed    [tenants]atomic.Int64 // the real costs of each tenant's requests
}

// Run reloads a policy on that store so many times, under traffic, and checks that every charge, ban
// and open ticket is kept, that no request is refused, and that no goroutine is left.
func Run(t *testing.T, store policy.Store, options policy.Options, reloads int) {
	goroutines := runtime.NumGoroutine()
	s := &scene{T: t, store: store, random: rand.New(rand.NewPCG(1, 2))}
	options.OnError = func(err error) { t.Error(err) }
	var err error
	s.policy, err = policy.Open(s.config(true), options)
	require.NoError(t, err)

	var traffic sync.WaitGroup
	var done atomic.Bool
	stop := func() { done.Store(true); traffic.Wait() }
	defer stop()
	for i := range workers {
		traffic.Go(func() { s.work(rand.New(rand.NewPCG(3, uint64(i))), &done) })
	}
	var banned []policy.Attributes
	most := 0
	for i := range reloads {
		if i%50 == 0 {
			banned = append(banned, s.earnBan(i))
		}
		calls := s.calls.Load()
		s.reloads.Add(1)
		require.NoError(t, s.policy.Reload(s.config(false)))
		for s.calls.Load() == calls {
			runtime.Gosched()
		}
		if most = max(most, runtime.NumGoroutine()); i == reloads/10 {
			require.Less(t, most, goroutines+60)
		}
	}
	stop()

	assert.Greater(t, s.spanned.Load(), int64(reloads/10), "tickets that were open across a reload")
	s.checkUsage()
	for _, client := range banned {
		ticket, err := s.policy.Acquire(t.Context(), client)
		require.NoError(t, err)
		assert.Equal(t, weir.ReasonBlocked, ticket.Reason, client)
	}
	require.NoError(t, s.policy.Close())
	s.policy = nil
	for deadline := time.Now().Add(20 * time.Second); runtime.NumGoroutine() > goroutines && time.Now().Before(deadline); {
		runtime.GC()
	}
	assert.LessOrEqual(t, runtime.NumGoroutine(), goroutines, "at most %d during the run", most)
}

// config returns another policy, under which every worker's request passes.
func (s *scene) config(first bool) policy.Config {
	r := s.random
	c := policy.Config{Store: s.store, Limits: []policy.Limit{
		s.quota(first),
		{
			Name: "login", Match: map[string][]string{"user": {"*"}}, Key: []string{"user"}, Cost: "tries", Ban: forever,
			Rules: []weir.Rule{weir.FixedWindow(10+r.Int64N(10), forever)},
			Plans: map[string][]weir.Rule{"p0": nil, "p1": nil, "p2": nil},
		},
	}}
	if r.IntN(3) > 0 {
		c.Limits = append(c.Limits, policy.Limit{
			Name: "upstream", Match: map[string][]string{"tenant": {"*"}}, Share: []string{"tenant"}, Cost: "tokens", MaxKeys: 100,
			Rules:   []weir.Rule{weir.TokenBucket(plenty+r.Int64N(9), time.Second, plenty)},
			Weights: map[string]float64{plans[r.IntN(len(plans))]: float64(1 + r.IntN(4))},
		})
	}
	r.Shuffle(len(c.Limits), func(i, j int) { c.Limits[i], c.Limits[j] = c.Limits[j], c.Limits[i] })
	return c
}

// quota returns a limit whose rules "total" and "places" stay, among others that come and go.
func (s *scene) quota(hasEveryPlan bool) policy.Limit {
	r := s.random
	shapes := []weir.Rule{weir.FixedWindow(0, forever).Named("total"), weir.Concurrency(0, time.Hour).Named("places")}
	// On Redis each shape has a record of its own, which is seeded only once. So only a limiter in
	// memory can go to and fro.
	if s.store.Redis == "" && r.IntN(10) == 0 {
		shapes[0].Algorithm, shapes[1].Period = weir.AlgorithmSlidingWindow, 2*time.Hour
	}
	for _, extra := range []weir.Rule{
		weir.TokenBucket(0, time.Second, 0), weir.TokenBucket(0, time.Hour, 0), weir.Calendar(0, weir.Day, nil),
		{Algorithm: []weir.Algorithm{weir.AlgorithmFixedWindow, weir.AlgorithmSlidingWindow}[r.IntN(2)], Period: time.Minute},
	} {
		if r.IntN(2) == 0 {
			shapes = append(shapes, extra)
		}
	}
	sized := func(size int64) []weir.Rule {
		rules := make([]weir.Rule, len(shapes))
		for i, j := range r.Perm(len(shapes)) {
			rules[i] = shapes[j]
			if rules[i].Limit = size + r.Int64N(size); rules[i].Algorithm == weir.AlgorithmTokenBucket {
				rules[i].Burst = rules[i].Limit
			}
		}
		return rules
	}
	l := policy.Limit{
		Name: "quota", Match: map[string][]string{"tenant": {"*"}}, Key: []string{"tenant"}, Cost: "tokens", MaxKeys: 1000,
		Rules: sized(plenty), Plans: map[string][]weir.Rule{},
	}
	// If every request has a plan, the limit's own numbers can be too small for any. A request that
	// was ever held to them would be denied.
	if hasEveryPlan = hasEveryPlan || r.IntN(2) == 0; hasEveryPlan {
		l.Rules = sized(1)
	}
	for _, plan := range plans {
		if hasEveryPlan || r.IntN(2) == 0 {
			l.Plans[plan] = sized(plenty)
		}
	}
	for _, tenant := range r.Perm(tenants)[:r.IntN(4)] {
		l.Overrides = append(l.Overrides, policy.Override{Key: []string{tenantName(tenant)}, Rules: sized(plenty)})
	}
	return l
}

func tenantName(i int) string { return "t" + strconv.Itoa(i) }

// An open is a ticket that has yet to be settled.
type open struct {
	*policy.Ticket
	tenant  int
	reloads int64
}

// work makes requests until done, each with an estimate of 10.
func (s *scene) work(r *rand.Rand, done *atomic.Bool) {
	var tickets []open
	for !done.Load() {
		o := open{tenant: r.IntN(tenants), reloads: s.reloads.Load()}
		var err error
		o.Ticket, err = s.policy.Acquire(s.Context(), policy.Attributes{"tenant": tenantName(o.tenant), "plan": plans[r.IntN(len(plans))], "tokens": "10"})
		s.calls.Add(1)
		if !s.Failed() && (!assert.NoError(s, err) || !assert.True(s, o.Allowed, "%+v", o.Decision)) {
			continue
		}
		if tickets = append(tickets, o); len(tickets) > held {
			s.end(tickets[1], r.Int64N(20))
			tickets = append(tickets[:1], tickets[2:]...)
		}
		runtime.Gosched()
	}
	for _, o := range tickets {
		s.end(o, r.Int64N(20))
	}
}

func (s *scene) end(o open, cost int64) {
	assert.NoError(s, o.Settle("tokens", cost))
	assert.NoError(s, o.Release())
	if s.owed[o.tenant].Add(cost); s.reloads.Load() != o.reloads {
		s.spanned.Add(1)
	}
}

// earnBan has a new user exceed the limit on logins. It returns a request of that user's that
// only the ban denies.
func (s *scene) earnBan(n int) policy.Attributes {
	client := policy.Attributes{"user": fmt.Sprint("u", n), "tries": "10"}
	for _, want := range []bool{true, false} {
		ticket, err := s.policy.Acquire(s.Context(), client)
		require.NoError(s, err)
		require.Equal(s, want, ticket.Allowed)
	}
	client["tries"] = "0"
	return client
}

func (s *scene) checkUsage() {
	for i := range tenants {
		usage, err := s.policy.Usage(s.Context(), policy.Attributes{"tenant": tenantName(i), "plan": plans[0]}, "quota")
		require.NoError(s, err)
		used := map[string]int64{}
		for _, u := range usage {
			if u.Rule.Name == "total" || u.Rule.Name == "places" {
				used[u.Rule.Name] = u.Used
			}
		}
		assert.Positive(s, s.owed[i].Load())
		assert.Equal(s, map[string]int64{"total": s.owed[i].Load(), "places": 0}, used, tenantName(i))
	}
}
