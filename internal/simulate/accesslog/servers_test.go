package accesslog

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestW3CValues(t *testing.T) {
	const fields, start = "#Fields: date time cs-uri-query c-ip cs(Cookie) sc-status", "2026-03-04 10:00:00 "
	o := Options{Key: "field:cs-uri-query,ip,header:Cookie"}
	for line, want := range map[string]string{
		start + "ids=1,2, 1.1.1.1 a 200":                     "ids=1,2,|1.1.1.1|Cookie=a",
		start + `q 1.1.1.1 "a=1; b=""2"" c" 200`:             `q|1.1.1.1|Cookie=a=1; b="2" c`,
		start + `"q 1.1.1.1 a" 200`:                          `"q|1.1.1.1|Cookie=a"`,
		start + "q 1.1.1.1 a, b 200":                         "q|1.1.1.1|Cookie=a, b",
		"2026-03-04\t10:00:00\tids=1,\t1.1.1.1\ta b; c\t200": "ids=1,|1.1.1.1|Cookie=a b; c",
		start + "q 1.1.1.1 a":                                skipped,
		start + "q 1.1.1.1 a b 200":                          skipped,
	} {
		assert.Equal(t, want, lastKey(t, fields, line, o), line)
	}
}

func TestACutW3CLineIsNotMadeWholeByItsSpaces(t *testing.T) {
	const fields = "#Fields: date time x-forwarded-for c-ip sc-status\n"
	for _, line := range []string{
		"2026-03-04 10:00:00 6.6.6.6, 7.7.7.7 1.1.1.1 200",
		`2026-03-04 10:00:00 "a 7.7.7.7" 1.1.1.1 200`,
		"2026-03-04\t10:00:00\ta 7.7.7.7\t1.1.1.1\t200",
	} {
		assert.Equal(t, skipped, lastKey(t, fields+line, line[:len(line)-len(" 200")], Options{}), line)
	}
}

func TestADateAndATimeOfDayAreJoined(t *testing.T) {
	for _, text := range []string{
		`{"date":"2026-03-04","time":"10:00:01","c-ip":"1.1.1.1","time-taken":"0.003"}`,
		`{"time":"10:00:01","c-ip":"1.1.1.1","date":"2026-03-04"}`,
		`{"date":"2020-01-01","time":"2026-03-04T10:00:01Z","c-ip":"1.1.1.1"}`,
		"#Fields: time c-ip date\n10:00:01 1.1.1.1 2026-03-04",
	} {
		events, _, err := readAll(strings.NewReader(text), Options{})
		assert.NoError(t, err, text)
		assert.Equal(t, []string{"1000 1.1.1.1 1"}, events, text)
	}
}

func TestADurationIsNotTakenForTheTime(t *testing.T) {
	for _, duration := range []string{`"request_time":"0.003"`, `"requestTime":12`} {
		assert.ErrorContains(t, failure(t, `{"when":1772618400,"ip":"::1",`+duration+`}`, Options{}), "--time-field")
	}
	assert.Equal(t, "1.1.1.1", lastKey(t, "", `{"requestTime":1772618400000,"ip":"1.1.1.1"}`, Options{}))
}

func TestCaddysConsoleFormat(t *testing.T) {
	const request = `{"request": {"remote_ip": "203.0.113.17", "uri": "/a"}, "status": 502}`
	log := strings.Join([]string{
		"TIME\tINFO\tusing config from file\t{\"file\": \"Caddyfile\"}",
		"TIME\tINFO\tadmin\tadmin endpoint started\t{\"address\": \"localhost:2019\"}",
		"TIME\tINFO\tserving initial configuration",
		"TIME\tERROR\thttp.log.error\tdial tcp: refused\t" + request,
		"TIME\tERROR\thttp.log.access.log0\thandled request\t" + request,
	}, "\n")
	for _, stamp := range []string{"2026/03/04 10:00:00.100", "1.7726184001e+09", "2026-03-04T10:00:00.100Z"} {
		for name, edit := range map[string]*strings.Replacer{
			"plain":      strings.NewReplacer(),
			"coloured":   strings.NewReplacer("INFO", "\x1b[34mINFO\x1b[0m", "ERROR", "\x1b[31mERROR\x1b[0m"),
			"lower case": strings.NewReplacer("INFO", "info", "ERROR", "error"),
			"journalctl": strings.NewReplacer("\t", "        "),
			"rsyslog":    strings.NewReplacer("\t", "#011", "INFO", "#033[34mINFO#033[0m"),
		} {
			text := edit.Replace(strings.ReplaceAll(log, "TIME", stamp))
			events, s, err := readAll(strings.NewReader(text), Options{Key: "ip,path"})
			require.NoError(t, err, "%s, %s", stamp, name)
			assert.Equal(t, []string{"100 203.0.113.17|/a 1"}, events, "%s, %s", stamp, name)
			assert.Empty(t, s.Problems, "%s, %s", stamp, name)
		}
	}
	assert.Equal(t, "1.1.1.1", lastKey(t, "", "2026-03-04 10:00:00\tINFO\t1.1.1.1", Options{}), "a table with a column of levels")
}

func TestSpellingsOfAHostShareAKey(t *testing.T) {
	for _, name := range []string{"Host", "X-Forwarded-Host"} {
		assert.Equal(t, name+"=shop.example", lastKey(t, "", `{"ts":1772618400,"`+name+`":"Shop.EXAMPLE."}`, Options{Key: "header:" + name}))
	}
}
