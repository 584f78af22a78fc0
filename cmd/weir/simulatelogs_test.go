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
	require.Len(t, rows, 25)
	for _, row := range rows {
		cells := strings.Split(row, "\t") // file, flags, allowed, denied, clients
		t.Run(cells[0]+" "+cells[1], func(t *testing.T) {
			args := []string{"--rule", "5/min fixed", cells[0]}
			if flag, value, ok := strings.Cut(cells[1], " "); ok {
				args = append(args, flag, strings.Trim(value, "'"))
			}
			if cells[2] == "error" {
				status, _, stderr := simulate(t, args...)
				assert.Equal(t, 1, status)
				assert.Contains(t, stderr, "Its fields are ip, ")
				return
			}
			r := simulateJSON(t, args...)
			assert.Equal(t, strings.Join(cells[2:], " "), fmt.Sprint(r.Allowed, r.Denied, r.Clients))
			if !strings.HasPrefix(cells[1], "--key") {
				assert.Equal(t, "203.0.113.7", r.Policies[0].MostDenied[0].Key)
			}
			assert.Zero(t, r.Unreadable)
			assert.Empty(t, r.Notes)
		})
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
}

func TestSimulateTakesACostOnlyWhenAsked(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, c := range []struct{ header, line, field string }{
		{"", `{"ts":1767225600,"user":"ann","weight":2500}`, "weight"},
		{"", `{"ts":1767225600,"user":"ann","cost":2500}`, "cost"},
		{"time,key,tokens\n", "1767225600,ann,2500", "tokens"},
		{"when,who,weight\n", "1767225600,ann,2500", "weight"},
		{"time,key,cost (ms)\n", "1767225600,ann,2500", "cost (ms)"},
	} {
		writeLog(t, "a.log", c.header+c.line+"\n"+c.line+"\n")
		r := simulateJSON(t, "--rule", "3000/min", "a.log")
		assert.Zero(t, r.Denied+r.Unreadable, c)
		assert.Empty(t, r.Inputs[0].CostField, c)
		assert.Contains(t, strings.Join(r.Notes, ""), fmt.Sprintf("--cost-field %q", c.field), c)

		r = simulateJSON(t, "--rule", "3000/min", "--cost-field", c.field, "a.log")
		assert.EqualValues(t, 1, r.Denied, c)
		assert.Equal(t, c.field, r.Inputs[0].CostField, c)
		assert.Empty(t, r.Notes, c)
		assert.Empty(t, simulateJSON(t, "--rule", "3000/min", "--cost-field", "none", "a.log").Notes, c)
	}
}

func TestSimulateTakesAColumnNamedCost(t *testing.T) {
	t.Chdir(t.TempDir())
	writeLog(t, "a.csv", "time,key,Cost\n1767225600,ann,2500\n1767225600,ann,2500\n")
	_, text, _ := simulate(t, "--rule", "3000/min", "a.csv")
	assert.Contains(t, text, "(CSV; key: key; cost: Cost)")
	assert.Contains(t, text, "--cost-field none")
	assert.EqualValues(t, 1, simulateJSON(t, "--rule", "3000/min", "a.csv").Denied)
	assert.Zero(t, simulateJSON(t, "--rule", "3000/min", "--cost-field", "none", "a.csv").Denied)
}

func TestSimulateDoesNotAdviseAFlagThatWasGiven(t *testing.T) {
	writeRequests(t, `"ip":"192.0.2.1"`)
	notes := strings.Join(simulateJSON(t, "--rule", "1/s", "--trusted-proxy", "192.0.2.1", "a.log").Notes, "\n")
	assert.Contains(t, notes, "a.log: no line has an X-Forwarded-For")
	assert.Contains(t, notes, "10 of 10 requests have the same key")
	assert.NotContains(t, notes, "give --trusted-proxy")
}

func TestSimulateNamesServicesThatMayLogARequestTwice(t *testing.T) {
	t.Chdir(t.TempDir())
	line := logLines("192.0.2.1", 1)
	writeLog(t, "a.log", "web-1  | "+line+"web-2  | "+line+"db-1  | ready\n")
	assert.Empty(t, simulateJSON(t, "--rule", "9/s", "a.log").Notes)
	writeLog(t, "a.log", "web-1  | "+line+"gateway-1  | "+line)
	assert.Contains(t, strings.Join(simulateJSON(t, "--rule", "9/s", "a.log").Notes, ""), "services web and gateway")
}

func TestSimulateSaysWhenWholeSecondsAreTooCoarse(t *testing.T) {
	t.Chdir(t.TempDir())
	writeLog(t, "a.log", logLines("192.0.2.1", 1, 1, 1))
	for _, rule := range []string{"10/s burst 2", "2/100ms fixed"} {
		assert.Contains(t, strings.Join(simulateJSON(t, "--rule", rule, "a.log").Notes, ""), "whole seconds", rule)
	}
	for _, rule := range []string{"2/s", "2/s fixed", "60/min burst 1", "10/s burst 3"} {
		assert.Empty(t, simulateJSON(t, "--rule", rule, "a.log").Notes, rule)
	}
	writeLog(t, "a.log", strings.Repeat("1767225600.5,ann\n", 3))
	assert.Empty(t, simulateJSON(t, "--rule", "10/s burst 2", "a.log").Notes)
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
