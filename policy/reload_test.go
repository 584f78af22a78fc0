package policy_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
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
		document(raised + `, {"name": "new", "rules": "1/s"}, {"name": "damaged", "rules": "1/s"}`): `limit "damaged": statefile:`,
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
	assert.ErrorContains(t, err, `limit "a": statefile: cannot save the counts`)
	assert.True(t, errors.Is(err, os.ErrNotExist), err)
}
