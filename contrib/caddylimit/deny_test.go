package caddylimit_test

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The filter is as people write it for caddy-ratelimit, with fail2ban's <HOST> spelt out.
func TestFilterForFail2banFindsEveryAddress(t *testing.T) {
	filter := regexp.MustCompile(`"logger":"http\.handlers\.rate_limit","msg":"rate limit exceeded","zone":"api","wait":[\d.]+,"remote_ip":"([\d.]+)"\}`)
	c := start(t, directive(zone("api", "key {remote_host}", "events 1", "window 1h"), zone("trial", "rule 1/hour", "shadow"))+"respond hello")
	const flood = 1000
	for address, n := range map[string]int{noisy: flood, bystander: 31, "127.0.0.4": 1} {
		for range n {
			c.statusFrom(address, "/")
		}
	}
	lines := map[string]int{}
	for _, match := range filter.FindAllStringSubmatch(c.Output(), -1) {
		lines[match[1]]++
	}
	assert.Equal(t, 30, lines[bystander])
	assert.GreaterOrEqual(t, lines[noisy], 100)
	assert.Less(t, lines[noisy], flood-1)
	assert.Len(t, lines, 2)
}

func TestLoginExampleInTheManualSeesThePathBeforeItIsRewritten(t *testing.T) {
	page, err := os.ReadFile("../../docs/caddy.md")
	require.NoError(t, err)
	snippet := regexp.MustCompile("(?s)```caddyfile\n(@limited.*?)```").FindSubmatch(page)
	require.NotNil(t, snippet)
	root := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(root, "index.html"), []byte("the app"), 0o600))
	c := start(t, "root * "+root+"\n"+string(snippet[1]))
	require.Equal(t, "the app", c.get("/login").body)
	for range 5 {
		require.Equal(t, http.StatusMethodNotAllowed, fetch(t, http.MethodPost, c.URL()+"/login", "").status)
	}
	assert.Equal(t, "Over the limit of login.", fetch(t, http.MethodPost, c.URL()+"/login", "").body)
}
