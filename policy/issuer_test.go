package policy_test

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/policy"
)

type costs = map[string]int64

// An issuing is a rig with an Issuer.
type issuing struct {
	*rig
	issuer *policy.Issuer
}

func issue(t *testing.T, limits string) issuing {
	r := open(t, limits)
	issuer, err := policy.NewIssuer(r.Policy, policy.IssuerConfig{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, issuer.Close()) })
	return issuing{r, issuer}
}

func (s issuing) take(a attrs) (policy.Answer, http.Header) {
	s.t.Helper()
	h := http.Header{}
	answer, err := s.issuer.Take(s.t.Context(), a, h)
	require.NoError(s.t, err)
	return answer, h
}

func (s issuing) ticket(a attrs) string {
	s.t.Helper()
	answer, _ := s.take(a)
	require.True(s.t, answer.Allowed, "denied by %q", answer.DeniedBy)
	return answer.Ticket
}

func (s issuing) settle(ticket string, c costs) (first bool) {
	s.t.Helper()
	first, err := s.issuer.Settle(s.t.Context(), ticket, c)
	require.NoError(s.t, err)
	return first
}

func (s issuing) renew(ticket string) string {
	s.t.Helper()
	answer, err := s.issuer.Renew(s.t.Context(), ticket)
	require.NoError(s.t, err)
	return answer.Ticket
}

func (s issuing) used(a attrs, limits ...string) (used []int64) {
	s.t.Helper()
	usage, err := s.Usage(s.t.Context(), a, limits...)
	require.NoError(s.t, err)
	for _, u := range usage {
		used = append(used, u.Used)
	}
	return used
}

const sealedLimits = `
	{"name": "requests", "key": "tenant", "rules": ["100/day", "2/1m concurrent"]},
	{"name": "words", "key": "tenant", "cost": "n", "rules": "1000/day", "plans": {"pro": "9000/day"}},
	{"name": "ceiling", "cost": "n", "rules": "20000/day", "hidden": true}`

var acme = attrs{"tenant": "acme", "n": "900"}

func TestASealedTicketIsSettledOnce(t *testing.T) {
	s := issue(t, sealedLimits)
	ticket, other := s.ticket(acme), s.ticket(attrs{"tenant": "acme", "n": "50"})
	require.Equal(t, []int64{2, 2, 950}, s.used(acme))

	assert.True(t, s.settle(ticket, costs{"n": 130, "ceiling": 7}))
	assert.Equal(t, []int64{2, 1, 180, 57}, s.used(acme, "requests", "words", "ceiling"), "a limit's name goes before its cost's")
	assert.False(t, s.settle(ticket, costs{"n": 0}))
	_, err := s.issuer.Renew(t.Context(), ticket)
	assert.ErrorIs(t, err, policy.ErrSettled)
	assert.Equal(t, []int64{2, 1, 180}, s.used(acme))

	assert.True(t, s.settle(other, nil))
	assert.Equal(t, []int64{2, 0, 180}, s.used(acme), "with no cost, the estimate stands")
}

func TestOfManySettlementsAtOnceOnlyOneCounts(t *testing.T) {
	p, err := policy.Open(decode(t, withLimits(`{"name": "n", "cost": "n", "rules": "1000000/1000d log"}`)), policy.Options{})
	require.NoError(t, err)
	defer p.Close()
	s := issuing{rig: &rig{Policy: p, t: t}}
	s.issuer, err = policy.NewIssuer(p, policy.IssuerConfig{})
	require.NoError(t, err)
	tickets := make([]string, 5000) // more than one block of numbers
	for i := range tickets {
		tickets[i] = s.ticket(attrs{"n": "10"})
	}
	var firsts atomic.Int64
	var settlers sync.WaitGroup
	for range 4 {
		settlers.Go(func() {
			for _, ticket := range tickets {
				if first, err := s.issuer.Settle(t.Context(), ticket, costs{"n": 13}); assert.NoError(t, err) && first {
					firsts.Add(1)
				}
			}
		})
	}
	settlers.Wait()
	assert.EqualValues(t, len(tickets), firsts.Load())
	assert.Equal(t, []int64{13 * int64(len(tickets))}, s.used(nil))
}

func TestATicketCanBeNeitherReadNorForged(t *testing.T) {
	s := issue(t, sealedLimits)
	ticket := s.ticket(acme)
	sealed, err := base64.RawURLEncoding.DecodeString(ticket)
	require.NoError(t, err)
	for _, secret := range []string{"acme", "words", "ceiling"} {
		assert.NotContains(t, string(sealed), secret)
	}
	forged := []string{"", "x", ticket + "AA", ticket + "=", strings.Repeat("A", 1<<20), issue(t, sealedLimits).ticket(acme)}
	for i := range ticket {
		forged = append(forged, ticket[:i], ticket[:i]+map[bool]string{true: "B", false: "A"}[ticket[i] == 'A']+ticket[i+1:])
	}
	for _, text := range forged {
		_, err := s.issuer.Settle(t.Context(), text, costs{"n": 0})
		require.ErrorIs(t, err, policy.ErrTicket)
		_, err = s.issuer.Renew(t.Context(), text)
		require.ErrorIs(t, err, policy.ErrTicket)
	}
	assert.Equal(t, []int64{1, 1, 900}, s.used(acme))
}

func TestABadCostLeavesTheTicketOpen(t *testing.T) {
	s := issue(t, sealedLimits)
	ticket := s.ticket(acme)
	for want, c := range map[string]costs{`nothing to settle as "wrods"`: {"wrods": 1, "n": 1}, `the cost of "n" is -1`: {"n": -1}} {
		_, err := s.issuer.Settle(t.Context(), ticket, c)
		require.ErrorIs(t, err, policy.ErrAttributes)
		assert.ErrorContains(t, err, want)
	}
	assert.Equal(t, []int64{1, 1, 900}, s.used(acme))
	assert.True(t, s.settle(ticket, costs{"words": 5}))
}

func TestRenewingKeepsAPlaceThatWouldLapse(t *testing.T) {
	s := issue(t, sealedLimits)
	answer, _ := s.take(acme)
	first, kept := answer.Ticket, answer.Ticket
	assert.Equal(t, 30*time.Second, answer.RenewAfter)
	s.ticket(attrs{"tenant": "acme", "n": "0"})
	for range 100 { // for much longer than one ticket lasts
		s.clock.Advance(answer.RenewAfter)
		kept = s.renew(kept)
	}
	assert.Equal(t, []int64{2, 1, 900}, s.used(acme))

	_, err := s.issuer.Settle(t.Context(), first, nil)
	require.ErrorIs(t, err, policy.ErrTicket)
	assert.ErrorContains(t, err, "expired")
	twin := s.renew(kept)
	assert.True(t, s.settle(kept, costs{"n": 10}))
	assert.False(t, s.settle(twin, costs{"n": 0}), "it has the same id")
	assert.Equal(t, []int64{2, 0, 10}, s.used(acme))
}

func TestAnOlderTicketFindsItsPlace(t *testing.T) {
	s := issue(t, sealedLimits)
	free := attrs{"tenant": "acme", "n": "0"}
	old, other := s.ticket(free), s.ticket(free)
	for range 5 {
		s.clock.Advance(time.Minute)
		for range 3 { // as if each answer had been lost
			s.renew(old)
		}
		other = s.renew(other)
		require.Equal(t, []int64{2, 2, 0}, s.used(acme))
	}
	s.clock.Advance(time.Minute)
	s.settle(old, nil)
	assert.Equal(t, []int64{2, 1, 0}, s.used(acme))
	s.settle(other, nil)
	assert.Equal(t, []int64{2, 0, 0}, s.used(acme))
}

func TestARenewalThatRacesTheSettlementLeavesNoPlaceOut(t *testing.T) {
	s := issue(t, `{"name": "places", "rules": "9/1m concurrent"}`)
	renewed := 0
	for range 2000 {
		ticket, other := s.ticket(nil), s.ticket(nil)
		s.clock.Advance(time.Minute)
		var calls sync.WaitGroup
		var errs [2]error
		for i := range errs {
			calls.Go(func() { _, errs[i] = s.issuer.Renew(t.Context(), ticket) })
		}
		runtime.Gosched()
		s.settle(ticket, nil)
		if calls.Wait(); errs[0] == nil {
			renewed++
		}
		require.Equal(t, []int64{1}, s.used(nil))
		s.settle(other, nil)
		require.Equal(t, []int64{0}, s.used(nil))
	}
	assert.Positive(t, renewed)
}

func TestATicketExpiresBeforeItsSettlementIsForgotten(t *testing.T) {
	s := issue(t, `{"name": "n", "cost": "n", "rules": "1000000/day"}`)
	answer, _ := s.take(attrs{"n": "10"})
	require.True(t, s.settle(answer.Ticket, costs{"n": 20}))
	for range 5000 { // so that the later ones do not keep its block of numbers
		s.ticket(attrs{"n": "0"})
	}
	s.clock.Advance(15*time.Minute - time.Second)
	s.settle(s.ticket(attrs{"n": "0"}), nil) // which sweeps
	assert.False(t, s.settle(answer.Ticket, costs{"n": 20}))
	s.clock.Advance(time.Second)
	_, err := s.issuer.Settle(t.Context(), answer.Ticket, costs{"n": 20})
	assert.ErrorIs(t, err, policy.ErrTicket)
	assert.Equal(t, []int64{20}, s.used(nil))
}

func TestASealedTicketOutlastsAReload(t *testing.T) {
	s := issue(t, sealedLimits)
	pro := attrs{"tenant": "acme", "plan": "pro", "n": "5000"}
	ticket := s.ticket(pro)
	s.reload(`
		{"name": "words", "key": "tenant", "cost": "n", "rules": ["10/s", "2000/day"], "plans": {"pro": "8000/day"}},
		{"name": "requests", "key": "tenant", "rules": "3/1m concurrent"}`)
	assert.True(t, s.settle(ticket, costs{"n": 4000, "ceiling": 1, "requests": 1}))
	assert.Equal(t, []int64{0, 4000, 0}, s.used(pro))

	small := attrs{"tenant": "acme", "plan": "pro", "n": "5"}
	renamed, dropped := s.ticket(small), s.ticket(small)
	s.reload(`{"name": "words", "key": "tenant", "cost": "m", "rules": "9000/day"}, {"name": "requests", "key": "tenant", "rules": "3/1m concurrent"}`)
	assert.True(t, s.settle(renamed, costs{"n": 1}))
	assert.Equal(t, []int64{4006, 1}, s.used(acme))
	s.reload(`{"name": "requests", "key": "tenant", "rules": "3/1m concurrent"}`)
	assert.True(t, s.settle(s.renew(dropped), costs{"n": 1}))
	assert.Equal(t, []int64{0}, s.used(acme))
}

func TestARefundByASealedTicketIsThatOfATicket(t *testing.T) {
	for _, rule := range []string{"100/min", "100/min leaky", "100/min fixed", "100/min sliding", "100/min log"} {
		for _, pause := range []time.Duration{0, 20 * time.Second, 70 * time.Second} {
			limits := `{"name": "n", "cost": "n", "rules": ["1000/day", "` + rule + `"]}`
			sealed, held := issue(t, limits), issue(t, limits)
			text, ticket := sealed.ticket(attrs{"n": "50"}), held.pass(attrs{"n": "50"})
			for _, s := range []issuing{sealed, held} {
				s.clock.Advance(pause)
				s.pass(attrs{"n": "40"})
			}
			sealed.settle(text, costs{"n": 5})
			require.NoError(t, ticket.Settle("n", 5))
			assert.Equal(t, held.used(nil), sealed.used(nil), "%s after %v", rule, pause)
		}
	}
}

func TestAnIssuerHidesBansAndShadows(t *testing.T) {
	s := issue(t, `
		{"name": "own", "key": "tenant", "cost": "n", "rules": "10/day", "ban": "48h"},
		{"name": "trial", "key": "tenant", "cost": "n", "rules": "3/day", "shadow": true},
		{"name": "ceiling", "cost": "n", "rules": "12/day", "hidden": true}`)
	s.ticket(attrs{"tenant": "a", "n": "2"})
	answer, h := s.take(attrs{"tenant": "a", "n": "6"})
	assert.Equal(t, http.Header{"Ratelimit": {`"own";r=2;t=43200`}, "Ratelimit-Policy": {`"own";q=10;w=86400`}}, h)
	s.settle(answer.Ticket, costs{"n": 5})
	assert.Equal(t, []int64{7, 2}, s.used(attrs{"tenant": "a"}), "the shadow had charged nothing")

	answer, h = s.take(attrs{"tenant": "b", "n": "6"})
	assert.Equal(t, policy.Answer{DeniedBy: "ceiling", RetryAfter: 12 * time.Hour}, answer)
	assert.Equal(t, http.Header{"Retry-After": {"43200"}}, h)

	answer, h = s.take(attrs{"tenant": "a", "n": "4"})
	assert.Equal(t, policy.Answer{DeniedBy: "own", RetryAfter: 48 * time.Hour}, answer)
	assert.Equal(t, `"own";r=0;t=172800`, h.Get("RateLimit"))
}

func TestNothingIsChargedWithoutATicket(t *testing.T) {
	var limits []string
	for i := range 8 {
		limits = append(limits, fmt.Sprintf(`{"name": "l%d", "key": "tenant", "rules": "5/day"}`, i))
	}
	s := issue(t, strings.Join(limits, ","))
	long := attrs{"tenant": strings.Repeat("x", 4000)}
	_, err := s.issuer.Take(t.Context(), long, http.Header{})
	require.ErrorIs(t, err, policy.ErrAttributes)
	assert.Equal(t, []int64{0}, s.used(long, "l0"))
	assert.True(t, s.settle(s.ticket(attrs{"tenant": strings.Repeat("x", 3000)}), nil))

	gone, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = s.issuer.Take(gone, acme, http.Header{})
	require.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, []int64{0}, s.used(acme, "l0"))
}
