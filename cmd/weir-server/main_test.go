package main

import (
	"flag"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCommandLines(t *testing.T) {
	t.Setenv("STATE_DIRECTORY", t.TempDir())
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	unused := filepath.Join(t.TempDir(), "unused")
	onRedis := file(t, "store: {redis: 'unix://"+unused+"'}\n"+quotaOf("1"))
	check := func(args ...string) []string { return append([]string{"--check", "--policy", examplePolicy}, args...) }
	for _, c := range []struct {
		args   []string
		status int
		want   string
	}{
		{[]string{"--help"}, 0, "Usage: weir-server"},
		{[]string{"--version"}, 0, "weir-server "},
		{check("--envoy-config", exampleEnvoy), 0, "valid"},
		{check("--policy", write(t, t.TempDir(), "p.json", "{\n\t\"limits\": [{\"name\": \"a\\/b\", \"rules\": [\"1/s\"]}]}")), 0, "valid"},
		{check("--policy", file(t, "---\nstore: {dir: "+unused+"}\n"+quotaOf("1")+"\n---\n")), 0, "valid"},
		{check("--policy", onRedis), 0, "valid"},

		{nil, 2, "give --policy, --envoy-config or both"},
		{check("extra"), 2, `unexpected argument "extra"`},
		{check("--http", "8080"), 2, "write HOST:PORT"},
		{check("--token-file", ""), 2, "it is empty"},
		{check("--tls-cert", "x"), 2, "needs both"},
		{check("--headers", "x"), 2, "use ietf"},

		{check("--policy", unused), 1, "no such file"},
		{check("--policy", file(t, "# nothing yet\n")), 1, "the file is empty"},
		{check("--policy", file(t, "store: {dir: x}")), 1, "limits: there is none"},
		{check("--policy", file(t, "store: {nodes: 3}"), "--envoy-config", exampleEnvoy), 1, "add redis"},
		{check("--policy", file(t, quotaOf("many"))), 1, `file: limit "a": rules:`},
		{check("--policy", file(t, "limits:\n\t- name: a")), 1, "line 2"},
		{check("--policy", file(t, quotaOf("1")+"\n---\n"+quotaOf("2"))), 1, "a second document"},
		{check("--policy", file(t, "store: {redis: 'unix://"+unused+"'}\nlimits: [{name: a, share: t, rules: 9/1m concurrent}]")), 1, "move the concurrency rule"},
		{check("--envoy-config", t.TempDir()), 1, "has no files"},
		{check("--token-file", file(t, " \n")), 1, "is empty"},
		{check("--token-file", file(t, "\xff\xfea\x00")), 1, "save it as UTF-8"},
		{check("--token-file", file(t, strings.Repeat("x", 5000))), 1, "more than 4096 bytes"},
		{check("--token-file", file(t, "same"), "--admin-token-file", file(t, "same\n")), 1, "the admin token too"},
		{check("--tls-cert", examplePolicy, "--tls-key", examplePolicy), 1, "--tls-cert and --tls-key"},
		{check("--policy", onRedis, "--ticket-key-file", file(t, "short")), 1, "at least 16 bytes"},
		{[]string{"--policy", onRedis, "--http", taken.Addr().String()}, 1, "--ticket-key-file"},
		{[]string{"--policy", examplePolicy, "--http", taken.Addr().String()}, 1, "give another address in --http"},
	} {
		var out strings.Builder
		assert.Equal(t, c.status, run(c.args, &out, &out), c.args)
		assert.Contains(t, out.String(), c.want, c.args)
	}
	assert.NoDirExists(t, unused, "--check opens no store")
}

func TestTheAddressesAreLoopbackUnlessTold(t *testing.T) {
	o, err := parseOptions([]string{"--envoy-config", "dir"})
	require.NoError(t, err)
	assert.Equal(t, []string{"127.0.0.1:8080", "127.0.0.1:8081"}, []string{o.httpAddr, o.grpcAddr})
	o, err = parseOptions([]string{"--policy", "file"})
	require.NoError(t, err)
	assert.Empty(t, o.grpcAddr)
	_, err = parseOptions([]string{"-h"})
	assert.ErrorIs(t, err, flag.ErrHelp)
}

func TestTheManualShowsTheExampleAndEveryFlag(t *testing.T) {
	page, err := os.ReadFile("../../docs/server.md")
	require.NoError(t, err)
	example, err := os.ReadFile(exampleEnvoy + "/edge.yaml")
	require.NoError(t, err)
	assert.Contains(t, string(page), string(example))
	example, err = os.ReadFile(examplePolicy)
	require.NoError(t, err)
	assert.Contains(t, string(page), string(regexp.MustCompile(`(?m)^#.*\n`).ReplaceAll(example, nil)))
	flags := regexp.MustCompile(`(?m)^  (--[a-z-]+)`).FindAllStringSubmatch(help, -1)
	require.NotEmpty(t, flags)
	for _, match := range flags {
		assert.Contains(t, string(page), "`"+match[1])
	}
}
