package accesslog

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/httplimit"
)

const skipped = "skipped"

var (
	behindProxy = Options{IP: httplimit.IPConfig{TrustedProxies: []string{"192.0.2.0/24"}}}
	byForwarded = Options{IPField: "x-forwarded-for"}

	// afterAddress is a combined line without its address.
	afterAddress = strings.TrimPrefix(curlLine, "203.0.113.17")
)

// lastKey returns the key of a line that follows others, all of which can be read.
func lastKey(t *testing.T, before, line string, o Options) string {
	t.Helper()
	events, s, err := readAll(strings.NewReader(before+"\n"+line+"\n"), o)
	require.NoError(t, err, line)
	if s.Unreadable > 0 {
		require.Equal(t, []int64{1, s.Lines}, []int64{s.Unreadable, s.Problems[0].Line}, line)
		return skipped
	}
	return strings.TrimSuffix(strings.TrimPrefix(events[len(events)-1], "0 "), " 1")
}

func TestAListIsReadHoweverItsServerSpellsIt(t *testing.T) {
	const w3c = "#Fields: date time c-ip x-forwarded-for sc-status"
	for _, comma := range []string{",", ", ", ",+", "+,++", `,\x20`, ",%20", ",%2520", "%2C%20", `,\x09`} {
		for client, want := range map[string]string{
			"203.0.113.7": "203.0.113.7", "203.0.113.7:5123": "203.0.113.7", "2001:db8::1": "2001:db8::/64", "[2001:db8::1]:443": "2001:db8::/64",
		} {
			for _, layout := range [][2]string{
				{w3c, "2026-03-04 10:00:00 192.0.2.1 %s 200"},
				{w3c, `2026-03-04 10:00:00 192.0.2.1 "%s" 200`},
				{w3c, "2026-03-04\t10:00:00\t192.0.2.1\t%s\t200"},
				{"", `{"date":"2026-03-04","time":"10:00:00","c-ip":"192.0.2.1","x-forwarded-for":%q}`},
				{"time,c-ip,x-forwarded-for", `1772618400,192.0.2.1,"%s"`},
			} {
				list := "6.6.6.6" + comma + client
				assert.Equal(t, want, lastKey(t, layout[0], fmt.Sprintf(layout[1], list), byForwarded), list)
				assert.Equal(t, want, lastKey(t, layout[0], fmt.Sprintf(layout[1], list+comma+"192.0.2.9"), behindProxy), list)
			}
		}
	}
}

func TestAListThatEndsInNoAddressIsNoKey(t *testing.T) {
	for _, list := range []string{"6.6.6.6, unknown", "junk", "6.6.6.6,"} {
		assert.Equal(t, skipped, lastKey(t, curlLine+` "1.1.1.1"`, curlLine+` "`+list+`"`, Options{IPField: "x-forwarded-for", Format: "combined-xff"}), list)
	}
}

func TestAListBesideTheAddress(t *testing.T) {
	const forgedLine = `6.6.6.6 - - [01/Jan/2020:00:00:00 +0000] \"GET / HTTP/1.1\" 200 1`
	for _, layout := range []string{"%s 192.0.2.1", "(%s) 192.0.2.1", `"%s" 192.0.2.1`, "192.0.2.1 (%s)", `192.0.2.1 "%s"`} {
		line := func(list string) string { return fmt.Sprintf(layout, list) + afterAddress }
		before := line("6.6.6.6, 203.0.113.1") + "\n" + line("203.0.113.2")
		for list, want := range map[string]string{
			"203.0.113.7":                     "203.0.113.7",
			"-":                               "192.0.2.1",
			"6.6.6.6, 2001:db8::1, 192.0.2.9": "2001:db8::/64",
			"a b, 203.0.113.7":                "203.0.113.7",
			"6.6.6.6 7.7.7.7, 203.0.113.7":    "203.0.113.7",
			`a\" \"b, 203.0.113.7`:            "203.0.113.7",
			"a) - (b, 203.0.113.7":            "203.0.113.7",
		} {
			assert.Equal(t, want, lastKey(t, before, line(list), behindProxy), line(list))
			assert.Equal(t, "192.0.2.1", lastKey(t, before, line(list), Options{}), line(list))
		}
		assert.Equal(t, "203.0.113.7", lastKey(t, before, line("a b, 203.0.113.7"), byForwarded), layout)
		for _, forged := range []string{forgedLine, "x " + forgedLine, "6.6.6.6) - x", "6.6.6.6 192.0.2.1 - x"} {
			forged = line(forged + ", 203.0.113.7")
			assert.Contains(t, []string{"203.0.113.7", skipped}, lastKey(t, before, forged, behindProxy), forged)
			assert.Contains(t, []string{"192.0.2.1", skipped}, lastKey(t, before, forged, Options{}), forged)
		}
		forgedUser := strings.Replace(line("203.0.113.7"), " - - ", " - 6.6.6.6) 6.6.6.6 192.0.2.1 - - ", 1)
		assert.Contains(t, []string{"203.0.113.7", skipped}, lastKey(t, before, forgedUser, behindProxy), forgedUser)

		assert.Equal(t, "203.0.113.7", lastKey(t, line("203.0.113.1"), line("203.0.113.7"), behindProxy), "lists of one entry in "+layout)
	}
}

func TestAHostIsNotTakenForAList(t *testing.T) {
	line := func(host string) string { return host + " 192.0.2.1" + afterAddress }
	assert.Equal(t, "192.0.2.1", lastKey(t, line("a.example")+"\n"+line("b.example"), line("10.0.0.1"), behindProxy))
	assert.Equal(t, "10.0.0.2", lastKey(t, line("10.0.0.1"), line("10.0.0.2"), Options{Key: "field:host"}))

	assert.Equal(t, "192.0.2.1", lastKey(t, line("10.0.0.1:80"), line("10.0.0.2:443"), behindProxy))

	unclear := line("10.0.0.1") + "\n" + line("10.0.0.1")
	assert.Equal(t, "192.0.2.1", lastKey(t, "", unclear, Options{}))
	assert.ErrorContains(t, failure(t, unclear, behindProxy), "--log-format")
}

func TestThePeerIsNotTakenForAList(t *testing.T) {
	for _, layout := range []string{"192.0.2.1 %s", "%s (192.0.2.1)"} {
		line := func(list string) string { return fmt.Sprintf(layout, list) + afterAddress }
		assert.Equal(t, "203.0.113.7", lastKey(t, line("203.0.113.1"), line("203.0.113.7"), behindProxy), layout)
		assert.ErrorContains(t, failure(t, line("203.0.113.1")+"\n"+line("203.0.113.7"), byForwarded), "Its fields are", layout)
	}
}

func TestAListWithoutQuotesCannotHideItsEnd(t *testing.T) {
	custom := behindProxy
	custom.LogFormat = `$http_x_forwarded_for $remote_addr - $remote_user [$time_local] $more`
	for _, c := range []struct {
		layout, forged string
		o              Options
		want           string
	}{
		{curlLine + " %s", "6.6.6.6 x", byForwarded, "203.0.113.7"},
		{"%s" + afterAddress, "a b", Options{}, "203.0.113.7"},
		{"%s" + afterAddress, "6.6.6.6 - x", Options{}, skipped},
		{"%s 192.0.2.1" + afterAddress, "6.6.6.6 x", custom, "203.0.113.7"},
		{"%s 192.0.2.1" + afterAddress, "x 6.6.6.6 - x", custom, skipped},
	} {
		before := fmt.Sprintf(c.layout, "1.1.1.1, 203.0.113.1")
		assert.Equal(t, c.want, lastKey(t, before, fmt.Sprintf(c.layout, c.forged+", 203.0.113.7"), c.o), c)
	}
}

func TestAQuoteInEnvoysLineDoesNotChooseTheClient(t *testing.T) {
	const client = "203.0.113.17"
	for _, c := range []struct{ format, old, forged, want string }{
		{"envoy", "9.9.9.9", `6.6.6.6" "x`, skipped},
		{"envoy", "9.9.9.9", `6.6.6.6" "a" "b" "c" "d`, skipped},
		{"envoy", "9.9.9.9", `x" "y`, skipped},
		{"envoy", "9.9.9.9", `6.6.6.6"x`, client},
		{"envoy", "/a/b", `/" 200 - 0 0 0 0 "6.6.6.6" "x`, skipped},
		{"envoy", "curl/8", `a" "b`, client},
		{"istio", "9.9.9.9", `x" "a" "b" "c" "d" e - - 6.6.6.6:1 - x`, skipped},
		{"istio", "curl/8", `a" "b`, skipped},
	} {
		line := formatSamples[c.format].line
		assert.Equal(t, c.want, lastKey(t, line, strings.Replace(line, c.old, c.forged, 1), Options{}), c)
	}
}

func TestAHeaderWithASimilarNameIsAnotherHeader(t *testing.T) {
	for _, c := range []struct{ layout, real string }{
		{`{"ts":1772618400,"request":{"remote_ip":"192.0.2.1","headers":{%s}}}`, `"X-Forwarded-For":["203.0.113.7"]`},
		{`{"started_at":1772618400000,"client_ip":"192.0.2.1","request":{"headers":{%s}}}`, `"x-forwarded-for":"203.0.113.7"`},
		{`{"StartUTC":1772618400,"ClientHost":"192.0.2.1",%s}`, `"request_X-Forwarded-For":"203.0.113.7"`},
	} {
		before := fmt.Sprintf(c.layout, c.real)
		for _, mark := range []string{"_", "", ".", "--"} {
			forged := strings.NewReplacer("-", mark, "203.0.113.7", "6.6.6.6").Replace(c.real)
			assert.Equal(t, "192.0.2.1", lastKey(t, before, fmt.Sprintf(c.layout, forged), behindProxy), forged)
			for _, o := range []Options{behindProxy, byForwarded, {IPField: "x_forwarded_for"}} {
				assert.Equal(t, "203.0.113.7", lastKey(t, before, fmt.Sprintf(c.layout, forged+","+c.real), o), forged)
			}
		}
	}
	const caddy = `{"ts":1772618400,"request":{"remote_ip":"192.0.2.1","headers":{"X_api_key":["b"],"X-Api-Key":["a","6.6.6.6"]}}}`
	assert.Equal(t, "X-Api-Key=a", lastKey(t, "", caddy, Options{Key: "header:X-Api-Key"}))
	assert.Equal(t, "X_Api_Key=b", lastKey(t, "", caddy, Options{Key: "header:X_Api_Key"}))
	const renamed = `{"ts":1772618400,"ip":"192.0.2.1","request":{"headers":{"x_forwarded_for":"203.0.113.7"}}}`
	assert.Equal(t, "203.0.113.7", lastKey(t, "", renamed, behindProxy), "a logger that writes every hyphen as an underscore")
}

func TestALineWhoseListCannotBeFoundIsNotKeyedOnTheProxy(t *testing.T) {
	for _, start := range []string{"203.0.113.7, 192.0.2.9 192.0.2.1", "192.0.2.1 (203.0.113.7, 192.0.2.9)"} {
		before := start + afterAddress + "\n" + start + afterAddress
		withIdent := start + strings.Replace(afterAddress, "- -", "ann bob", 1)
		assert.Equal(t, skipped, lastKey(t, before, withIdent, behindProxy), start)
		assert.Equal(t, "192.0.2.1", lastKey(t, before, withIdent, Options{}), start)
		assert.Equal(t, "192.0.2.1", lastKey(t, before, "192.0.2.1"+afterAddress, behindProxy), "a line without a list")
	}
}
