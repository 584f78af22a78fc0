package main

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A configMap is a directory as Kubernetes mounts one: each file is a link through ..data, which is swapped.
type configMap struct {
	t   *testing.T
	dir string
}

func (c configMap) set(name, text string) (path string) {
	version, err := os.MkdirTemp(c.dir, "..version")
	require.NoError(c.t, err)
	write(c.t, version, name, text)
	require.NoError(c.t, os.Symlink(filepath.Base(version), filepath.Join(c.dir, "..next")))
	require.NoError(c.t, os.Rename(filepath.Join(c.dir, "..next"), filepath.Join(c.dir, "..data")))
	path = filepath.Join(c.dir, name)
	if err := os.Symlink(filepath.Join("..data", name), path); !os.IsExist(err) {
		require.NoError(c.t, err)
	}
	return path
}

func (r rig) pollTwice() { r.server.poll(); r.server.poll() }

func quotaOf(n string) string { return "limits: [{name: a, key: tenant, rules: " + n + "/day}]" }

func TestAChangedConfigMapIsReloaded(t *testing.T) {
	rulesOf := func(n string) string {
		return "{domain: edge, descriptors: [{key: remote_address, rule: " + n + "/day}]}"
	}
	policies, rules, tokens := configMap{t, t.TempDir()}, configMap{t, t.TempDir()}, configMap{t, t.TempDir()}
	rules.set("edge", rulesOf("1"))
	r := newRig(t, "--policy", policies.set("policy.yaml", quotaOf("1")), "--envoy-config", rules.dir, "--token-file", tokens.set("token", "old"))
	expect := func(token string, statuses ...int) {
		t.Helper()
		for _, want := range statuses {
			assert.Equal(t, want, r.with(tokenHeader, token).take(acme).status)
			assert.Equal(t, want, r.with(tokenHeader, token).post("/json", edgeCall).status)
		}
	}
	expect("old", 200, 429)

	policies.set("policy.yaml", quotaOf("2"))
	rules.set("edge", rulesOf("2"))
	tokens.set("token", "new")
	r.pollTwice()
	expect("old", 401)
	expect("new", 200, 429)

	policies.set("policy.yaml", quotaOf("many"))
	rules.set("edge", rulesOf("many"))
	tokens.set("token", "")
	r.pollTwice()
	expect("", 401)
	expect("new", 429)
	for _, source := range []string{"policy", "envoy", "credentials"} {
		assert.Contains(t, r.get("/metrics").text, `weir_server_reload_failed{source="`+source+`"} 1`)
	}
	assert.Equal(t, "OK", r.get("/healthcheck").text)

	policies.set("policy.yaml", quotaOf("3"))
	rules.set("edge", rulesOf("3"))
	r.pollTwice()
	expect("new", 200, 429)
	metrics := r.get("/metrics").text
	assert.Contains(t, metrics, `weir_server_reload_failed{source="policy"} 0`)
	assert.Contains(t, metrics, `weir_decisions_total{limiter="a",outcome="allowed",reason="none",rule="a"} 3`)
	assert.Regexp(t, `weir_decisions_total\{limiter="edge.remote_address [^"]*",outcome="allowed",.*\} 3\n`, metrics)
}

func TestAFileThatIsBeingWrittenIsLeftAlone(t *testing.T) {
	const first, second = "limits:\n- {name: other, rules: 9/s}\n", "- {name: a, key: tenant, rules: 1/day}\n"
	dir := t.TempDir()
	r := newRig(t, "--policy", write(t, dir, "policy.yaml", first+second))
	require.True(t, r.take(acme).Allowed)
	write(t, dir, "policy.yaml", first)
	r.server.poll()
	write(t, dir, "policy.yaml", first+second+"- {name: third, rules: 9/s}\n")
	r.pollTwice()
	assert.Equal(t, []int64{1, 1, 0}, r.used(acme))
}

func TestAStoreChangesOnlyWithARestart(t *testing.T) {
	dir := t.TempDir()
	r := newRig(t, "--policy", write(t, dir, "policy.yaml", "store: {dir: "+t.TempDir()+"}"), "--envoy-config", exampleEnvoy)
	write(t, dir, "policy.yaml", quotaOf("1"))
	r.pollTwice()
	assert.Contains(t, r.get("/metrics").text, `weir_server_reload_failed{source="policy"} 1`)
	assert.Equal(t, http.StatusNotFound, r.take(acme).status)
}
