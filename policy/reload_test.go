package policy_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/reloads"
	"github.com/weir/weir/policy"
	"github.com/weir/weir/statefile"
)

func TestAThousandReloadsUnderTrafficLoseNothing(t *testing.T) {
	reloads.Run(t, policy.Store{}, policy.Options{}, 1000)
}

func TestReloadsLoseNothingWhileTheCountsAreSaved(t *testing.T) {
	reloads.Run(t, policy.Store{Dir: t.TempDir(), SaveInterval: time.Millisecond}, policy.Options{}, 100)
}

func TestAReloadThatFailsChangesNothing(t *testing.T) {
	dir := t.TempDir()
	document := func(limits string) string {
		return `{"store": {"dir": ` + quote(dir) + `}, "limits": [` + limits + `]}`
	}
	const kept, raised = `{"name": "a", "rules": "2/day"}`, `{"name": "a", "rules": "9/day"}`
	r := openDocument(t, document(kept))
	r.pass(nil)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "damaged.snapshot"), []byte("no snapshot"), 0o600))
	for text, want := range map[string]string{
		document(raised + `, {"name": "b"}`): `limit "b": rules: there is no rule`,
		document(raised + `, {"name": "new", "rules": "1/s"}, {"name": "damaged", "rules": "1/s"}`): `damaged.snapshot" was left as it is`,
		document(`{"name": "a", "rules": "9/day", "max_keys": 5}`):                                  `limit "a": max_keys is 5, and was 0; a reload cannot change that, so restart`,
		`{"limits": [` + raised + `]}`:                                                              "store: it has changed",
	} {
		assert.ErrorContains(t, r.Reload(decode(t, text)), want)
		assert.Equal(t, []string{"a 2/day calendar: 1"}, r.usage(nil))
		assert.Len(t, r.Monitors(), 1)
	}
	assert.NoError(t, r.Reload(decode(t, document(kept+`, {"name": "new", "rules": "1/s"}`))), "the failed reload has let go of this file")
	require.NoError(t, r.Close())
	assert.ErrorContains(t, r.Reload(decode(t, document(kept))), "closed")
	assert.NoError(t, r.Close())
}

func TestAReloadMayChangeTheShapeOfARuleThatHasPlans(t *testing.T) {
	r := open(t, `{"name": "a", "rules": ["5/min", "1/1m concurrent"], "plans": {"pro": ["50/min", "2/1m concurrent"]}}`)
	ticket := r.pass(attrs{"plan": "pro"})
	r.reload(`{"name": "a", "rules": ["5/min log", "1/2m concurrent"], "plans": {"pro": ["70/min log", "3/2m concurrent"]}}`)
	assert.Equal(t, []string{"a 70/min log: 1", "a 3/2m concurrent: 1"}, r.usage(attrs{"plan": "pro"}))
	require.NoError(t, ticket.Cancel())
	assert.Equal(t, []string{"a 5/min log: 0", "a 1/2m concurrent: 0"}, r.usage(nil))
}

func TestARequestThatWaitsAcrossAReloadKeepsItsPlan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const before = `{"limits": [{"name": "a", "key": "ip", "cost": 5, "wait": "1h", "ban": "1h", "rules": ["1/min"], "plans": {"pro": ["5/min"]}}]}`
		after := strings.NewReplacer(`["1/min"]`, `["1/min", "1/day"]`, `["5/min"]`, `["5/min", "100/day"]`).Replace(before)
		p, err := policy.Open(decode(t, before), policy.Options{})
		require.NoError(t, err)
		defer p.Close()
		acquire := func() {
			ticket, err := p.Acquire(context.Background(), attrs{"plan": "pro", "ip": "192.0.2.1"})
			assert.NoError(t, err)
			assert.True(t, ticket.Allowed, "%+v", ticket.Decision)
		}
		acquire()
		go acquire()
		synctest.Wait()
		require.NoError(t, p.Reload(decode(t, after)))
		time.Sleep(2 * time.Hour)
		synctest.Wait()
		rules := p.Monitors()[0].Rules()
		assert.Equal(t, weir.Calendar(1, weir.Day, nil).Named("a-day"), rules[1], "the monitor has the limit's own numbers in the end")
	})
}

func TestMonitorsKeepTheirCountsThroughAReload(t *testing.T) {
	r := open(t, `{"name": "a", "rules": "r=1/day"}`)
	r.pass(nil)
	r.deny(nil, "a")
	r.reload(`{"name": "b", "rules": ["1/s", "1/1m concurrent"], "match": {"x": "*"}}, {"name": "a", "rules": "r=1/day", "shadow": true}`)
	r.pass(nil)
	var names []string
	for _, m := range r.Monitors() {
		names = append(names, m.Name())
	}
	assert.Equal(t, []string{"b (concurrent)", "b", "a"}, names)
	counts := r.Monitors()[2].Snapshot().Rules[0]
	assert.Equal(t, []int64{1, 1, 1}, []int64{counts.Allowed, counts.Denied.Total(), counts.Shadowed.Total()})
}

func TestUsageAndBansOutlastARestartAndALimitsAbsence(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "made", "here")
	const other, limit = `{"name": "other", "rules": "9/s"}`, `{"name": "a/b", "key": "ip", "ban": "1h", "cost": "n",
		"rules": ["10/month", "1/1m concurrent"], "plans": {"pro": "100/month"}}`
	document := func(limits string) string {
		return `{"store": {"dir": ` + quote(dir) + `}, "limits": [` + limits + `]}`
	}
	payer, hog := attrs{"ip": "192.0.2.1", "plan": "pro", "n": "60"}, attrs{"ip": "192.0.2.2", "n": "1"}
	check := func(r *rig) {
		assert.Equal(t, "a/b 100/month: 60", r.usage(payer, "a/b")[0])
		assert.Equal(t, weir.ReasonBlocked, r.deny(hog, "a/b").Reason)
	}
	r := openDocument(t, document(limit))
	r.pass(payer)
	r.pass(hog)
	r.deny(hog, "a/b")
	_, err := policy.Open(decode(t, document(limit)), policy.Options{})
	assert.ErrorIs(t, err, statefile.ErrTaken)
	require.NoError(t, r.Close())
	assert.FileExists(t, filepath.Join(dir, "a%2Fb.snapshot"))

	r = openDocument(t, document(limit))
	check(r)
	require.NoError(t, r.Reload(decode(t, document(other))))
	require.NoError(t, r.Reload(decode(t, document(limit))))
	check(r)
}

func TestCloseReturnsASaveThatFailed(t *testing.T) {
	dir := t.TempDir()
	r := openDocument(t, `{"store": {"dir": `+quote(dir)+`}, "limits": [{"name": "a", "rules": "5/day"}]}`)
	r.pass(nil)
	require.NoError(t, os.RemoveAll(dir))
	err := r.Close()
	assert.ErrorContains(t, err, `limit "a": cannot save the counts`)
	assert.True(t, errors.Is(err, os.ErrNotExist), err)
}

func TestASuspendedTenantDoesNotGetAnotherPlansNumbersDuringAReload(t *testing.T) {
	limit := func(period string) string {
		return strings.ReplaceAll(`{"name": "a", "key": "t", "rules": "5/P", "plans": {"pro": "unlimited/P", "suspended": "0/P"}}`, "P", period)
	}
	r := open(t, limit("day"))
	for i := range 20_000 { // so that a rebuild takes a while
		r.pass(attrs{"t": fmt.Sprint(i)})
	}
	var calls, passed atomic.Int64
	var done atomic.Bool
	var caller sync.WaitGroup
	caller.Go(func() {
		for ; !done.Load(); calls.Add(1) {
			if ticket, err := r.Acquire(t.Context(), attrs{"t": "x", "plan": "suspended"}); err != nil || ticket.Allowed {
				passed.Add(1)
			}
		}
	})
	var reloads int64
	for ; reloads < 6 || calls.Load() < 100; reloads++ {
		r.reload(limit([]string{"day fixed", "day"}[reloads%2]))
	}
	done.Store(true)
	caller.Wait()
	assert.Zero(t, passed.Load())
}

func TestABanOutlastsTheKindOfRuleThatEarnedIt(t *testing.T) {
	limit := func(rules string) string { return `{"name": "a", "key": "t", "ban": "1h", "rules": ` + rules + `}` }
	r := open(t, limit(`"1/1m concurrent"`))
	ann, bob, cy := attrs{"t": "ann"}, attrs{"t": "bob"}, attrs{"t": "cy"}
	for _, client := range []attrs{ann, bob, cy} {
		ticket := r.pass(client)
		r.deny(client, "a")
		require.NoError(t, ticket.Release())
	}
	r.reload(limit(`"9/s"`))
	assert.Equal(t, time.Hour, r.deny(ann, "a").RetryAfter)
	require.NoError(t, r.Block(t.Context(), cy, 0))
	r.reload(limit(`"9/1m concurrent"`))
	for _, client := range []attrs{ann, bob} {
		assert.Equal(t, weir.ReasonBlocked, r.deny(client, "a").Reason)
	}
	r.pass(cy)
}

func TestARestartKeepsUsageThatItsFirstPlansOrARefusedConfigWouldCut(t *testing.T) {
	dir := t.TempDir()
	document := func(limits string) string {
		return `{"store": {"dir": ` + quote(dir) + `}, "limits": [` + limits + `]}`
	}
	r := openDocument(t, document(`{"name": "a", "cost": 40, "rules": ["100/hour", "100/month"]}`))
	r.pass(nil)
	require.NoError(t, r.Close())

	require.NoError(t, os.WriteFile(filepath.Join(dir, "damaged.snapshot"), nil, 0o600))
	_, err := policy.Open(decode(t, document(`{"name": "a", "rules": "1/s"}, {"name": "damaged", "rules": "1/s"}`)), policy.Options{Clock: r.clock})
	require.Error(t, err)

	r = openDocument(t, document(`{"name": "a", "rules": ["5/hour", "100/month"], "plans": {"pro": "100/hour"}}`))
	pro := attrs{"plan": "pro"}
	assert.Equal(t, []string{"a 100/hour: 40", "a 100/month: 40"}, r.usage(pro))
	r.clock.Advance(6 * time.Minute)
	assert.Equal(t, "a 100/hour: 30", r.usage(pro)[0], "it refills at the rate that it had")
}

func TestALimitMayBecomeAShareAndBack(t *testing.T) {
	const keyed = `{"name": "a", "key": "t", "rules": ["9/day token", "9/1m concurrent"], "plans": {"pro": "20/day token"}}`
	shared := func(rule string) string {
		return `{"name": "a", "share": "t", "rules": "` + rule + `", "weights": {"pro": 2}}`
	}
	r := open(t, keyed)
	ann, bob := attrs{"t": "ann", "plan": "pro"}, attrs{"t": "bob"}
	ticket := r.pass(ann)
	r.reload(shared("0/day token"))
	assert.Equal(t, weir.ReasonImpossible, r.deny(bob, "a").Reason)
	r.reload(shared("unlimited/day token"))
	r.pass(bob)
	r.reload(shared("1000/day token"))
	assert.Equal(t, "a 1000/day token", strings.Split(r.usage(bob)[0], ":")[0])
	assert.EqualValues(t, 1000, r.pass(bob).Limit)
	assert.Less(t, r.drain(bob), 900, "it must leave some for the others")
	r.pass(ann)
	r.reload(keyed)
	assert.Equal(t, "a 20/day token: 1", r.usage(ann)[0])
	require.NoError(t, ticket.Cancel())
	assert.Equal(t, "a 20/day token: 0", r.usage(ann)[0])
}

func TestARequestThatWaitsAcrossAReloadDoesNotGetAnotherPlansNumbers(t *testing.T) {
	limit := func(own, pro string) policy.Config {
		return decode(t, withLimits(`{"name": "a", "wait": "1h", "rules": [`+own+`], "plans": {"pro": [`+pro+`]}}`))
	}
	for _, overHTTP := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			p, err := policy.Open(limit(`"1/min"`, `"1000/min"`), policy.Options{})
			require.NoError(t, err)
			defer p.Close()
			middleware, err := p.Middleware(httplimit.Config{}, nil)
			require.NoError(t, err)
			passes := func() bool {
				if overHTTP {
					return send(middleware(http.NotFoundHandler()), "GET /", "192.0.2.1").Code == http.StatusNotFound
				}
				ticket, err := p.Acquire(t.Context(), nil)
				return assert.NoError(t, err) && ticket.Allowed
			}
			require.True(t, passes())
			began, passed := time.Now(), make(chan bool)
			go func() { passed <- passes() }()
			synctest.Wait()
			require.NoError(t, p.Reload(limit(`"1/min"`, `"2000/min"`))) // so that the waiter's table is not the last
			require.NoError(t, p.Reload(limit(`"1/min log"`, `"1000/min log"`)))
			assert.True(t, <-passed)
			assert.GreaterOrEqual(t, time.Since(began), time.Minute)
			usage, err := p.Usage(t.Context(), nil)
			require.NoError(t, err)
			assert.EqualValues(t, 1, usage[0].Used, "it is charged once")
		})
	}
}
