package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSimulateGatewayLogs(t *testing.T) {
	t.Chdir("testdata/logs")
	table, err := os.ReadFile("expected.tsv")
	require.NoError(t, err)
	rows := strings.Split(strings.TrimSpace(string(table)), "\n")[1:]
	require.Len(t, rows, 12)
	for _, row := range rows {
		cells := strings.Split(row, "\t") // file, flags, allowed, denied, clients
		args := append(strings.Fields(cells[1]), "--rule", "5/min fixed", cells[0])
		if cells[2] == "error" {
			status, _, stderr := simulate(t, args...)
			assert.Equal(t, 1, status, row)
			assert.Contains(t, stderr, "Its fields are ip, ", row)
			continue
		}
		r := simulateJSON(t, args...)
		assert.Equal(t, strings.Join(cells[2:], " "), fmt.Sprint(r.Allowed, r.Denied, r.Clients), row)
		assert.Zero(t, r.Unreadable, row)
		assert.Empty(t, r.Notes, row)
	}
}

// writeRequests writes ten JSON lines, each with fields that may use its number.
func writeRequests(t *testing.T, fields string) {
	t.Chdir(t.TempDir())
	var b strings.Builder
	for i := range 10 {
		printf(&b, `{"ts":%d,%s}`+"\n", 1767225600+i, strings.NewReplacer("EACH", fmt.Sprint(i), "HALF", fmt.Sprint(i%2)).Replace(fields))
	}
	writeLog(t, "a.log", b.String())
}

func TestSimulateSaysHowItRead(t *testing.T) {
	_, text, _ := simulate(t, "--rule", "1/s", "--key", "ip,path", "testdata/logs/compose-caddy.log")
	assert.Contains(t, text, "(JSON in Compose; key: request.client_ip, request.uri; cost: 1 each)")

	writeRequests(t, `"user":"uHALF","tokens":500`)
	_, text, _ = simulate(t, "--rule", "600/min", "a.log")
	assert.Contains(t, text, "(JSON; key: user; cost: tokens)")
	assert.Contains(t, text, "--cost-field none")
	r := simulateJSON(t, "--rule", "600/min", "a.log")
	assert.Equal(t, []string{"ts", "user", "tokens"}, []string{r.Inputs[0].TimeField, r.Inputs[0].KeyFields[0], r.Inputs[0].CostField})
	assert.Contains(t, strings.Join(r.Notes, ""), "--cost-field none")
	r = simulateJSON(t, "--rule", "600/min", "--cost-field", "none", "a.log")
	assert.Zero(t, r.Denied)
	assert.Empty(t, r.Inputs[0].CostField)
	assert.Empty(t, r.Notes)
}

func TestSimulateWarnsOfUnlikelyKeys(t *testing.T) {
	writeRequests(t, `"ip":"192.0.2.1","id":EACH`)
	assert.Contains(t, strings.Join(simulateJSON(t, "--rule", "1/s", "a.log").Notes, ""), "10 of 10 requests have the same key")
	_, text, _ := simulate(t, "--rule", "1/s", "--key", "field:id", "a.log")
	assert.Contains(t, text, "10 requests have 10 keys")
	assert.Empty(t, simulateJSON(t, "--rule", "10/s", "--generate", "steady").Notes)
}

func TestSimulateRefusesRedactedKeys(t *testing.T) {
	writeRequests(t, `"request":{"client_ip":"192.0.2.EACH","headers":{"Authorization":["REDACTED"]}}}`+"\n"+`{"ts":1767225600,"ip":"::1"`)
	status, _, stderr := simulate(t, "--rule", "1/s", "--key", "header:Authorization", "a.log")
	assert.Equal(t, 1, status)
	assert.Contains(t, stderr, "log_credentials")
}

func TestSimulateMaxClients(t *testing.T) {
	writeRequests(t, `"key":"kEACH"`)
	assert.EqualValues(t, 10, simulateJSON(t, "--rule", "1/s", "--max-clients", "10", "a.log").Clients)
	status, _, stderr := simulate(t, "--rule", "1/s", "--max-clients", "9", "a.log")
	assert.Equal(t, 1, status)
	assert.Contains(t, stderr, "more than 9 clients (--max-clients)")
}
