package configfile_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/cmd/weir-server/internal/configfile"
)

func TestTheOneDocumentIsFoundHoweverItWasSaved(t *testing.T) {
	for _, text := range []string{"a: b", "---\n# none\n---\na: b\n---\n", "\ufeffa: b\r\n", "\xff\xfea\x00:\x00 \x00b\x00"} {
		document, err := configfile.ParseYAML([]byte(text))
		require.NoError(t, err, "%q", text)
		var got map[string]string
		require.NoError(t, document.Decode(&got))
		require.Equal(t, map[string]string{"a": "b"}, got)
	}
}

// fieldsOf returns a mapping of n fields.
func fieldsOf(n int) string {
	var text strings.Builder
	for i := range n {
		fmt.Fprintf(&text, "f%d: 1\n", i)
	}
	return text.String()
}

// aliasesOf returns a document of so many lines, each of which has the last ten times.
func aliasesOf(lines int) string {
	text := "- &a1 text\n"
	for i := 1; i < lines; i++ {
		text += fmt.Sprintf("- &a%d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 10))
	}
	return text
}

func TestBadOrCostlyYAMLIsRefused(t *testing.T) {
	for _, c := range [][2]string{
		{"", "the file is empty"},
		{"---\n# none\n", "the file is empty"},
		{"a: b\n---\nc: d", "line 2: a second document begins"},
		{"a:\n\tb: c", "line 2: found character that cannot start any token; write YAML, indented with spaces"},
		{strings.Repeat("[", 1<<20), "exceeded max depth"},
		{"a:\n" + strings.Repeat("  b: 1\n", 5000), `line 3: "b" is on line 2 too`},
		{fieldsOf(10_001), "line 1: a mapping has 10001 fields, and the most is 10000"},
		{"a: b\nc: &self [*self]", "line 2: the alias *self is inside its own anchor"},
		{aliasesOf(40), "line 7: aliases make the file more than 4 MiB and 10 times its size"},
	} {
		_, err := configfile.ParseYAML([]byte(c[0]))
		assert.ErrorContains(t, err, c[1])
	}
	for _, text := range []string{fieldsOf(10_000), aliasesOf(6)} {
		_, err := configfile.ParseYAML([]byte(text))
		require.NoError(t, err)
	}
}
