package integration

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	fencedCode = regexp.MustCompile("(?ms)^```go\n(.*?)^```$")
	anyFence   = regexp.MustCompile("(?ms)^```.*?^```$")
	omission   = regexp.MustCompile(`(?m)^\s*\.\.\.( //.*)?\n`)
	link       = regexp.MustCompile(`\]\(([^)#:]*)(?:#([^)]*))?\)`)
	heading    = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInSlug  = regexp.MustCompile(`[^\pL\d _-]`)
)

// snippetSources are the files whose code the tests run, and from which the manual may quote.
var snippetSources = []string{
	"../example*_test.go", "../*/*example*_test.go", "../contrib/*/example_test.go",
	"clientgo/*.go", "configuration/*.go", "frameworks/*.go", "manual/*.go",
	"examples/fleet/gateway.go", "examples/tutorial/*/main.go",
}

// Every snippet must be runs of whole lines from one such file, with "..." between them.
func TestDocsShowTestedCode(t *testing.T) {
	var sources []string
	for _, file := range glob(t, snippetSources...) {
		sources = append(sources, unindent(read(t, file)))
	}
	snippets := 0
	for _, page := range glob(t, "../README.md", "../docs/*.md") {
		for _, snippet := range fencedCode.FindAllStringSubmatch(read(t, page), -1) {
			snippets++
			quotes := func(source string) bool { return hasInOrder(source, omission.Split(snippet[1], -1)) }
			assert.True(t, slices.ContainsFunc(sources, quotes), "%s has code that no test runs:\n%s", page, snippet[1])
		}
	}
	require.NotZero(t, snippets)
}

func TestProxyPageShowsTheTestedNginx(t *testing.T) {
	snippet := regexp.MustCompile("(?s)```nginx\n(.*?)```").FindStringSubmatch(read(t, "../docs/proxy.md"))
	require.NotNil(t, snippet)
	assert.Contains(t, unindent(read(t, "proxy/testdata/nginx.conf")), unindent(snippet[1]))
}

func TestLinksLeadSomewhere(t *testing.T) {
	links := 0
	for _, page := range glob(t, "../*.md", "../bench/*.md", "../docs/*.md", "../docs/*/*.md") {
		for _, found := range link.FindAllStringSubmatch(anyFence.ReplaceAllString(read(t, page), ""), -1) {
			links++
			target, anchor := filepath.Join(filepath.Dir(page), found[1]), found[2]
			if found[1] == "" {
				target = page
			}
			_, err := os.Stat(target)
			if assert.NoError(t, err, page) && anchor != "" {
				assert.Contains(t, anchorsOf(read(t, target)), anchor, "%s links to %s", page, target)
			}
		}
	}
	require.NotZero(t, links)
}

// anchorsOf returns the names that GitHub gives a page's headings.
func anchorsOf(page string) (anchors []string) {
	for _, found := range heading.FindAllStringSubmatch(anyFence.ReplaceAllString(page, ""), -1) {
		anchors = append(anchors, strings.ReplaceAll(notInSlug.ReplaceAllString(strings.ToLower(found[1]), ""), " ", "-"))
	}
	return anchors
}

func hasInOrder(source string, runs []string) bool {
	for _, run := range runs {
		_, rest, found := strings.Cut(source, unindent(run))
		if !found {
			return false
		}
		source = "\n" + rest
	}
	return true
}

func glob(t *testing.T, patterns ...string) (files []string) {
	t.Helper()
	for _, pattern := range patterns {
		found, err := filepath.Glob(pattern)
		require.NoError(t, err)
		require.NotEmpty(t, found, pattern)
		files = append(files, found...)
	}
	return files
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// unindent returns text between line ends, with no spaces but one between words.
func unindent(text string) string {
	lines := []string{""}
	for line := range strings.Lines(text) {
		lines = append(lines, strings.Join(strings.Fields(line), " "))
	}
	return strings.Join(lines, "\n") + "\n"
}
