package kvlimit

import (
	"encoding/hex"
	"flag"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var javascriptTable = flag.String("javascript", "testdata/javascript.tsv", "the output of testdata/javascript.mjs")

func TestAgreesWithJavaScript(t *testing.T) {
	table, err := os.ReadFile(*javascriptTable)
	require.NoError(t, err)
	rows := map[string]int{}
	for line := range strings.Lines(string(table)) {
		row := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		rows[row[0]]++
		if row[0] == "agent" {
			ua, err := hex.DecodeString(row[1])
			require.NoError(t, err)
			require.Equal(t, row[2], fmt.Sprintf("%08x", hashAgent(string(ua))), line)
			continue
		}
		value, err := strconv.Unquote(row[1])
		require.NoError(t, err, line)
		count := parseCount(value)
		require.Equal(t, row[2:], []string{formatCount(count), formatCount(count + 1)}, line)
	}
	t.Log(rows)
	require.GreaterOrEqual(t, rows["number"], 400)
	require.GreaterOrEqual(t, rows["agent"], 100)
}
