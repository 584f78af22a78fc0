package integration

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var fencedCode = regexp.MustCompile("(?ms)^```(?:go|nginx|haproxy)\n(.*?)^```$")

// Every snippet must be a run of whole lines, indentation aside, from a file
// that the tests compile or load.
func TestDocsShowTestedCode(t *testing.T) {
	for page, patterns := range map[string][]string{
		"configuration.md": {"configuration/*.go", "examples/reload/main.go"},
		"fleet.md":         {"examples/fleet/gateway.go"},
		"http.md":          {"frameworks/*.go"},
		"migrating.md":     {"clientgo/*.go"},
		"proxy.md":         {"proxy/testdata/*.conf"},
	} {
		t.Run(page, func(t *testing.T) {
			var tested string
			for _, pattern := range patterns {
				files, err := filepath.Glob(pattern)
				require.NoError(t, err)
				for _, file := range files {
					tested += unindent(read(t, file))
				}
			}
			snippets := fencedCode.FindAllStringSubmatch(read(t, "../docs/"+page), -1)
			require.NotEmpty(t, snippets)
			for _, snippet := range snippets {
				if !strings.Contains(tested, unindent(snippet[1])) {
					assert.Failf(t, "stale snippet", "not in %s:\n%s", patterns, snippet[1])
				}
			}
		})
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func unindent(text string) string {
	lines := []string{""}
	for line := range strings.Lines(text) {
		lines = append(lines, strings.TrimSpace(line))
	}
	return strings.Join(lines, "\n") + "\n"
}
