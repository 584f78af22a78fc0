package tutorial

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// Each step's console block is run against that step's program, and must print what the page shows.
func TestEveryStepPrintsWhatThePageShows(t *testing.T) {
	page, err := os.ReadFile("../../../docs/tutorial.md")
	require.NoError(t, err)
	send := regexp.MustCompile("(?s)```sh\n(send\\(\\).*?)```").FindSubmatch(page)
	require.NotNil(t, send)
	sessions := regexp.MustCompile("(?s)```console\n(.*?)```").FindAllSubmatch(page, -1)
	require.Len(t, sessions, 5)

	for i, session := range sessions {
		step := fmt.Sprint("step", i+1)
		t.Run(step, func(t *testing.T) {
			program.Find(t, "curl")
			binary := program.Build(t, "./"+step)
			commands, want := splitSession(string(session[1]))
			commands = strings.ReplaceAll(commands, "go run .", binary)
			var env []string
			if i == len(sessions)-1 {
				env = append(env, "REDIS_URL=redis://"+program.Redis(t).Addr)
			}
			commands = regexp.MustCompile(`\b808[01]\b`).ReplaceAllStringFunc(commands, servers(t, binary, env))

			got, err := exec.Command("sh", "-c", string(send[1])+commands).CombinedOutput()
			require.NoError(t, err, "%s", got)
			assert.Equal(t, want, regexp.MustCompile(`[ \r]+\n`).ReplaceAllString(string(got), "\n"))
		})
	}
}

// splitSession returns the commands of a console block, and their output.
func splitSession(session string) (commands, output string) {
	for line := range strings.Lines(session) {
		if command, ok := strings.CutPrefix(line, "$ "); ok {
			commands += command
		} else {
			output += line
		}
	}
	return commands, output
}

// servers returns a function that gives the real port of the server that the page has on some
// port. It starts that server when it is first named.
func servers(t *testing.T, binary string, env []string) func(pagePort string) string {
	ports := map[string]string{}
	return func(pagePort string) string {
		if ports[pagePort] == "" {
			server := program.Serve(t, func(addr, _ string) *exec.Cmd {
				cmd := exec.Command(binary, addr)
				cmd.Env = env
				return cmd
			})
			_, ports[pagePort], _ = net.SplitHostPort(server.Addr)
		}
		return ports[pagePort]
	}
}
