package structure

import (
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// A call to any of these would cost the fast path about a nanosecond, and some
// are within a few points of the compiler's budget.
var mustInline = map[string][]string{
	".": {
		"(*Limiter).Take", "(*Limiter).TakeID", "(*Limiter).Peek", "(*Limiter).Settle", "(*table).shard", "(*table).arrayOf",
		"(*fastCheck).ticks", "(*fastCheck).mark", "(*fastCheck).level", "(*fastCheck).agrees", "(*fastCheck).refusesAgain", "(*fastCheck).untilDrained",
		"(*ruleSet).admits", "(*ruleSet).planFor", "hasBeenBlocked", "entry.load", "entry.second", "entry.tag", "miss",
		"(*plan).newCharges", "(*target).aim", "swapAll",
	},
	"internal/arith":   {"Divisor.Into"},
	"internal/keyhash": {"(*Hasher).Short", "(*Hasher).ID", "Scramble", "Word", "halfWord", "uint128.addProduct", "uint128.addMultiple"},
	"internal/slots":   {"Probe", "(*Array).Probe", "Home", "(*Directory).Shape", "(*Entry).Load", "Ref.Word", "(*Word).Load", "(*Word).CompareAndSwap"},
	"internal/tsc":     {"(*Calibration).Convert"},
}

func TestFastPathIsInlined(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("the costs differ between architectures")
	}
	for dir, names := range mustInline {
		build := exec.Command("go", "build", "-gcflags=-m", "./"+dir)
		build.Dir = "../.."
		out, err := build.CombinedOutput()
		require.NoError(t, err, "%s", out)
		for _, name := range names {
			if !strings.Contains(string(out), ": can inline "+name+"\n") {
				t.Errorf("%s in %s cannot be inlined", name, dir)
			}
		}
	}
}
