package simulate

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/program"
)

const clients = 8

type totals struct {
	Allowed  int64 `json:"allowed"`
	Denied   int64 `json:"denied"`
	Affected int64 `json:"clients_affected"`
}

type report struct {
	Allowed, Denied, Clients, Unreadable, Late int64
	Policies                                   []totals
}

func TestTotalsOnNginxLogs(t *testing.T) {
	dir, sent := writeLogs(t)
	weir := buildWeir(t)
	// The first client's mean rate, cut to a third, is sure to deny it something
	// on a machine of any speed.
	combined := readLog(t, filepath.Join(dir, "combined.log"), parseCombined)
	first := combined[address(0)]
	limit := max(1, int64(len(first))/((first[len(first)-1]-first[0])/1000+1)*period/3000)

	for name, parse := range map[string]func(*testing.T, string) (string, int64){
		"combined.log": parseCombined, "json.log": parseJSON,
	} {
		path := filepath.Join(dir, name)
		times := readLog(t, path, parse)
		for i, n := range sent {
			require.Equal(t, n, len(times[address(i)]), "lines of %s in %s", address(i), name)
		}
		for algorithm, count := range map[string]counter{"fixed": fixedWindow, "log": slidingLog, "token": tokenBucket} {
			t.Run(name+"/"+algorithm, func(t *testing.T) {
				var want totals
				for _, each := range times {
					allowed := count(each, limit)
					denied := int64(len(each)) - allowed
					want = totals{want.Allowed + allowed, want.Denied + denied, want.Affected + min(denied, 1)}
				}
				require.Positive(t, want.Denied)
				rule := fmt.Sprintf("%d/%dms %s", limit, period, algorithm)
				assert.Equal(t,
					report{Allowed: want.Allowed, Denied: want.Denied, Clients: clients, Policies: []totals{want}},
					simulate(t, weir, "--rule", rule, path))
				t.Logf("%s: %+v of %d lines", rule, want, want.Allowed+want.Denied)
			})
		}
	}
}

func buildWeir(t *testing.T) string {
	t.Helper()
	return program.Build(t, "github.com/weir/weir/cmd/weir")
}

func simulate(t *testing.T, weir string, args ...string) (r report) {
	t.Helper()
	require.NoError(t, json.Unmarshal(simulateJSON(t, weir, args...), &r))
	return r
}

func simulateJSON(t *testing.T, weir string, args ...string) []byte {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), weir, append([]string{"simulate", "--json"}, args...)...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	return out
}

// writeLogs loads an nginx for three seconds. It returns the directory of the
// finished logs, and how many requests each client made.
func writeLogs(t *testing.T) (dir string, sent [clients]int) {
	server, dir := serveWith(t, "nginx.conf", nginx(t))
	var group errgroup.Group
	for i := range clients {
		group.Go(func() (err error) {
			sent[i], err = load(address(i), server.URL(), 3*time.Second, time.Duration(i*i)*50*time.Microsecond)
			return err
		})
	}
	require.NoError(t, group.Wait())

	// nginx logs a request after it has replied, but before it reads the next.
	_, err := load("127.0.0.1", server.URL()+"/unlogged", 0, 0)
	require.NoError(t, err)
	return dir, sent
}

func address(client int) string { return fmt.Sprint("127.0.0.", client+2) }

// load makes requests from a loopback address, at least one, with a pause after each.
func load(from, url string, length, pause time.Duration) (sent int, err error) {
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}
	client := http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}, Timeout: time.Minute}
	defer client.CloseIdleConnections()
	for start := time.Now(); sent == 0 || time.Since(start) < length; sent++ {
		res, err := client.Get(fmt.Sprintf("%s/items/%d?q=a%%20b", url, sent))
		if err != nil {
			return sent, err
		}
		_, err = io.Copy(io.Discard, res.Body)
		if err = errors.Join(err, res.Body.Close()); err != nil {
			return sent, err
		}
		time.Sleep(pause)
	}
	return sent, nil
}
