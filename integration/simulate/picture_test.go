package simulate

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDocumentedCommandGivesThePicturesNumbers(t *testing.T) {
	page, err := os.ReadFile("../../docs/algorithms.md")
	require.NoError(t, err)
	svg, err := os.ReadFile("../../docs/algorithms.svg")
	require.NoError(t, err)
	command := regexp.MustCompile("weir simulate --generate edge ([^`]*)").FindSubmatch(page)
	require.NotNil(t, command)
	var flags []string
	for _, word := range regexp.MustCompile(`'[^']*'|[^\s\\]+`).FindAll(command[1], -1) {
		flags = append(flags, strings.Trim(string(word), "'"))
	}

	weir := buildWeir(t)
	for _, pattern := range []string{"steady", "bursts", "edge"} {
		policies := simulate(t, weir, append([]string{"--generate", pattern}, flags...)...).Policies
		require.Len(t, policies, 5)
		for i, p := range policies {
			cell := regexp.MustCompile(fmt.Sprintf(`(?s)<g id="%s-%d".*?</g>`, pattern, i+1)).Find(svg)
			assert.Contains(t, string(cell), fmt.Sprintf(">%d allowed, %d denied<", p.Allowed, p.Denied))
		}
	}
}
