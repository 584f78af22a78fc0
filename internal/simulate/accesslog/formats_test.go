package accesslog

import (
	"encoding/json"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/httplimit"
)

const (
	commonLine  = `203.0.113.17 - - [04/Mar/2026:10:00:00 +0000] "GET /a/b?q=1 HTTP/1.1" 200 512`
	curlLine    = commonLine + ` "-" "curl/8 (x)"`
	haproxyHead = `203.0.113.17:4120 [04/Mar/2026:10:00:00.000] web~ app/s1 0/0/1/4/5 200 512 - - ---- 1/1/0/0/0 0/0 `
	haproxyLine = haproxyHead + `"GET /a/b?q=1 HTTP/1.1"`
	envoyTail   = ` 0 512 3 2 "9.9.9.9,203.0.113.17" "curl/8 (x)" "id" "shop.example" "192.0.2.30:80"`
	elbHead     = `2026-03-04T10:00:00.000000Z shop 203.0.113.17:4120 192.0.2.30:80 0.00005 0.002 0.00004 `
	albLine     = `h2 2026-03-04T10:00:09.000000Z app/shop/01 203.0.113.17:4120 - -1 -1 -1 503 - 90 512 "GET https://shop.example:443/a/b?q=1 HTTP/2.0" "curl/8 (x)" ` +
		`ECDHE TLSv1.2 arn:aws:x "Root=1-2" "shop.example" "arn:aws:y" 0 2026-03-04T10:00:00.000000Z "forward" "-" "-" "-" "-" "-" "-" TID_1`
)

// formatSamples are one request in each format, named "format" or "format, variant".
var formatSamples = map[string]struct {
	line     string
	noAgent  bool
	noTarget bool
}{
	"common":                      {line: commonLine, noAgent: true},
	"common, tabs":                {line: strings.Replace(commonLine, " ", "\t", 3), noAgent: true},
	"common+":                     {line: commonLine + " 0.003", noAgent: true},
	"combined":                    {line: curlLine},
	"combined, no user":           {line: strings.Replace(curlLine, " - -", "", 1)},
	"combined, two spaces":        {line: strings.Replace(curlLine, " 200", "  200", 1)},
	"combined, host":              {line: "192.0.2.1:80 " + curlLine},
	"combined, unknown prefix":    {line: "one 192.0.2.1 two " + curlLine},
	"combined, empty user":        {line: strings.Replace(curlLine, "- -", "- ", 1)},
	"combined+, quoted status":    {line: strings.Replace(curlLine, "200", `"200"`, 1)},
	"combined, indented":          {line: "\t" + curlLine},
	"combined+":                   {line: curlLine + ` "0.003" rt=1`},
	"combined-xff":                {line: curlLine + ` "-"`},
	"combined-xff, labelled":      {line: curlLine + ` X-Forwarded-For="1.1.1.1, 2.2.2.2" 7`},
	"bracketed":                   {line: `203.0.113.17 [04/Mar/2026:10:00:00 +0000] 200 x`, noAgent: true, noTarget: true},
	"ingress-nginx":               {line: curlLine + ` 80 0.004 [shop-web-80] [] 192.0.2.20:80 512 0.004 200 0f`},
	"ingress-nginx, retried":      {line: curlLine + ` 80 0.004 [shop-web-80] [] 192.0.2.20:80, 192.0.2.21:80 0, 512 0.001, 0.004 502, 200 0f`},
	"traefik":                     {line: curlLine + ` 17 "web@docker" "http://192.0.2.20:80" 3ms`},
	"haproxy":                     {line: haproxyLine, noAgent: true},
	"haproxy, captures":           {line: haproxyHead + `{shop.example|curl/8 (x)} {} "GET https://shop.example/a/b HTTP/2.0"`, noAgent: true},
	"haproxy, httpslog":           {line: haproxyLine + ` 0/0/0/0/0 shop.example/TLSv1.3/TLS_AES_256_GCM_SHA384`, noAgent: true},
	"haproxy, IPv6":               {line: "::ffff:" + haproxyLine, noAgent: true},
	"haproxy-tcp":                 {line: `203.0.113.17:4120 [04/Mar/2026:10:00:00.000] web app/s1 0/0/5 512 -- 1/1/0/0/0 0/0`, noAgent: true, noTarget: true},
	"envoy":                       {line: `[2026-03-04T10:00:00.000Z] "GET /a/b?q=1 HTTP/1.1" 200 -` + envoyTail},
	"istio":                       {line: `[2026-03-04T10:00:00.000Z] "GET /a/b?q=1 HTTP/1.1" 200 - via_upstream - "-"` + envoyTail + ` outbound|80||shop - 192.0.2.20:8080 203.0.113.17:4120 - default`},
	"alb":                         {line: albLine},
	"elb":                         {line: elbHead + `200 200 0 512 "GET https://shop.example:443/a/b?q=1 HTTP/1.1" "curl/8 (x)" ECDHE TLSv1.2`},
	"caddy-console":               {line: "2026/03/04 10:00:00.000\tINFO\thttp.log.access\thandled request\t" + `{"request": {"client_ip": "203.0.113.17", "uri": "/a/b", "headers": {"User-Agent": ["curl/8 (x)"]}}}`},
	"W3C, as CloudFront has it":   {line: "#Version: 1.0\n#Fields: date time c-ip cs(Host) cs-uri-stem\n2026-03-04\t10:00:00\t203.0.113.17\tcdn.example\t/a/b", noAgent: true},
	"W3C, as IIS has it":          {line: "#Date: 2026-03-04 09:00:00\n#Fields: date time s-ip cs-uri-stem c-ip\n2026-03-04 10:00:00 192.0.2.1 /a/b 203.0.113.17", noAgent: true},
	"JSON":                        {line: `{"start_time":"2026-03-04T10:00:00Z","downstream_remote_address":"203.0.113.17:4120","path":"/a/b","user_agent":"curl/8 (x)"}`},
	"CSV":                         {line: "time,ip,path,user agent\n1772618400,203.0.113.17,/a/b,curl/8 (x)"},
	"CSV, like a line of Compose": {line: "ip | time | path\n203.0.113.17 | 1772618400 | /a/b", noAgent: true},
}

func prefixed(prefix string) func(string) string { return func(s string) string { return prefix + s } }

func inObject(before, end, after string) func(string) string {
	return func(s string) string {
		quoted, _ := json.Marshal(s + end)
		return before + string(quoted) + after
	}
}

// wrappings are named "wrappers" or "wrappers; variant".
var wrappings = map[string]func(string) string{
	"syslog":                 prefixed("Mar  4 10:00:01 192.0.2.250 haproxy[12]: "),
	"syslog; on the wire":    prefixed("<134>Mar 14 10:00:01 haproxy[12]: "),
	"syslog; ISO":            prefixed("2026-03-04T10:00:01.123456+01:00 192.0.2.250 nginx: "),
	"syslog; RFC 5424":       prefixed(`<134>1 2026-03-04T10:00:01Z 192.0.2.250 haproxy 12 - [a b="\]"] `),
	"syslog; short-full":     prefixed("Wed 2026-03-04 10:00:01 UTC web caddy[7]: "),
	"syslog; German":         prefixed("Mär 04 10:00:01 web caddy[7]: "),
	"syslog; priority alone": prefixed("<6>"),
	"syslog; timed":          prefixed("<6>2026-03-04T10:00:01.1+00:00 "),
	"Compose; a digit first": prefixed("3scale-1  | "),
	"journald":               inObject(`{"__REALTIME_TIMESTAMP":"1","MESSAGE":`, "", "}"),
	"Docker":                 inObject(`{"log":`, "\n", `,"stream":"stdout","time":"2026-03-04T10:00:01Z"}`),
	"CRI":                    prefixed("2026-03-04T10:00:01.123456789Z stdout F "),
	"Compose":                prefixed("web-1  | "),
	"Compose; coloured":      prefixed("\x1b[36mweb_1  | \x1b[0m"),
	"Compose timestamps":     prefixed("web-1  | 2026-03-04T10:00:01.1Z "),
	"kubectl":                prefixed("[pod/web-0/nginx] "),
}

func TestFormats(t *testing.T) {
	for name, c := range formatSamples {
		format, _, _ := strings.Cut(name, ",")
		key, want := "ip", "203.0.113.17"
		for _, part := range []struct {
			lacked     bool
			name, text string
		}{{c.noTarget, "path", "/a/b"}, {c.noAgent, "user-agent", "curl/8 (x)"}} {
			if !part.lacked {
				key, want = key+","+part.name, want+"|"+part.text
				continue
			}
			_, _, err := readAll(strings.NewReader(c.line), Options{Key: part.name})
			assert.ErrorContains(t, err, "Its fields are ", name)
		}
		for _, given := range []string{"", format} {
			events, s, err := readAll(strings.NewReader(c.line), Options{Key: key, Format: given})
			assert.NoError(t, err, name)
			assert.Equal(t, []string{"0 " + want + " 1"}, events, name)
			assert.Equal(t, format, s.Format, name)
		}
	}
}

func TestEveryFormatInEveryWrapper(t *testing.T) {
	for wrapping, wrap := range wrappings {
		for name, c := range formatSamples {
			// No collector puts a bare priority before a line of Amazon's, whose time would come off with it.
			if strings.Contains(name, "Compose") || name == "elb" && wrapping == "syslog; priority alone" {
				continue
			}
			var text string
			for _, line := range strings.Split("starting up\n"+c.line, "\n") {
				text += wrap(line) + "\n"
			}
			events, s, err := readAll(strings.NewReader(text), Options{})
			assert.NoError(t, err, "%s in %s", name, wrapping)
			assert.Equal(t, []string{"0 203.0.113.17 1"}, events, "%s in %s", name, wrapping)
			wrappers, _, _ := strings.Cut(wrapping, ";")
			assert.Equal(t, wrappers, strings.Join(s.Wrappers, " "), name)
		}
	}
}

func TestChoosingAFormat(t *testing.T) {
	const handshake = "198.51.100.1:4120 [04/Mar/2026:10:00:00.000] web/1: SSL handshake failure\n"
	for _, c := range []struct {
		text, format       string
		events, unreadable int64
	}{
		{strings.Repeat("Mar  4 10:00:01 web cron[1]: tick\n", 250) + wrappings["syslog"](haproxyLine), "haproxy", 1, 250},
		{strings.Repeat("-x\n", maxSampled) + curlLine, "", 0, maxSampled + 1},
		{handshake + handshake + haproxyLine, "haproxy", 1, 2},
		{curlLine + "\n" + commonLine + "\nexample.com " + curlLine + "\n" + curlLine + " 7", "combined", 4, 0},
		{strings.Repeat(`{"level":"info","msg":"starting"}`+"\n", 3) + curlLine, "combined", 1, 3},
		{curlLine + "\n" + nginxLine + "\n" + nginxLine, "JSON", 2, 1},
		{"-- Boot 0f --\n" + wrappings["syslog"](curlLine), "combined", 1, 0},
	} {
		_, s, err := readAll(strings.NewReader(c.text), Options{})
		assert.NoError(t, err, c.text)
		assert.Equal(t, c.format, s.Format, c.text)
		assert.Equal(t, []int64{c.events, c.unreadable}, []int64{s.Requests, s.Unreadable}, c.text)
	}
}

func TestOptionsForFormats(t *testing.T) {
	const iso, one = "2026-03-04T10:00:00+00:00", "0 203.0.113.17|/a 1"
	trusting := func(nets ...string) Options { return Options{IP: httplimit.IPConfig{TrustedProxies: nets}} }
	for _, c := range []struct {
		text string
		o    Options
		want string
	}{
		{iso + " 203.0.113.17 /a", Options{Key: "ip,path", LogFormat: `$time_iso8601 $remote_addr $uri`}, one},
		{"04/Mar/2026:11:00:00 +0100 GET /a HTTP/1.1 203.0.113.17", Options{Key: "ip,path", LogFormat: `$time_local $request ${remote_addr}`}, one},
		{"1772618400.000\ta b\t203.0.113.17\t/a", Options{Key: "ip,path", LogFormat: `$msec\t$http_user_agent\t$remote_addr\t$request_uri`}, one},
		{`9.9.9.9, 203.0.113.17 - ann "/a" ` + iso, Options{Key: "ip,path", LogFormat: "log_format main escape=json '$http_x_forwarded_for - $remote_user '\n  '\"$uri\" $time_iso8601';"}, one},
		{`"/a" 203.0.113.17 "` + iso + `"`, Options{Key: "ip,path", LogFormat: `"$uri" $remote_addr "$time_iso8601"`}, one},
		{iso + " ::1 k=7 5", Options{Key: "header:X-Key", CostField: "body_bytes_sent", LogFormat: `$time_iso8601 $remote_addr k=$http_x_key $body_bytes_sent`}, "0 X-Key=7 5"},
		{curlLine, Options{Key: "field:method,field:remote_addr,field:http_referer,header:user-agent"}, "0 GET|203.0.113.17||user-agent=curl/8 (x) 1"},
		{curlLine, Options{TimeField: "when", Several: true}, "0 203.0.113.17 1"},
		{curlLine + ` "-"`, Options{Format: "common", CostField: "bytes"}, "0 203.0.113.17 512"},
		{`{"ts":1772618400,"remote_addr":"::1","http_x_forwarded_for":"1.1.1.1"}`, Options{IPField: "x-forwarded-for"}, "0 1.1.1.1 1"},
		{iso + " 203.0.113.17 /a?b", Options{Key: "ip,path", LogFormat: `$time_iso8601 $remote_addr $uri$is_args$args`}, one},
		{albLine, Options{TimeField: "time"}, "9000 203.0.113.17 1"},
		{strings.Replace(haproxyLine, "203.0.113.17", "2001:db8::1:2", 1), Options{IP: httplimit.IPConfig{IPv6Prefix: 128}}, "0 2001:db8::1:2 1"},
		{haproxyLine, Options{TimeZone: "-01:00"}, "3600000 203.0.113.17 1"},
		{"#Fields: date time c-ip\n2026-03-04 10:00:00 ::1\n#Fields: c-ip date time\n1.1.1.1 2026-03-04 10:00:01", Options{TimeZone: "+02:00"}, "0 ::/64 1;1000 1.1.1.1 1"},
		{curlLine + ` "6.6.6.6, 1.1.1.1, 10.0.0.1"`, trusting("203.0.113.0/24", "10.0.0.1"), "0 1.1.1.1 1"},
		{curlLine + ` "6.6.6.6"`, trusting("10.0.0.1"), "0 203.0.113.17 1"},
		{curlLine + " \"-\"\n" + curlLine + " \"-\"\n" + curlLine + ` "junk"`, trusting("203.0.113.17"), "0 203.0.113.17 1;0 203.0.113.17 1;0 203.0.113.17 1"},
		{`{"ts":1772618400,"request":{"remote_ip":"10.0.0.1","headers":{"X-Forwarded-For":["6.6.6.6","1.1.1.1"]}}}`, trusting("10.0.0.1"), "0 1.1.1.1 1"},
		{`{"ts":1772618400,"authorization":"bearer  a"}`, Options{Key: "header:Authorization"}, "0 Authorization=Bearer a 1"},
	} {
		events, _, err := readAll(strings.NewReader(c.text), c.o)
		assert.NoError(t, err, c.text)
		assert.Equal(t, c.want, strings.Join(events, ";"), c.text)
	}
}

func TestAMissingFieldListsTheOthers(t *testing.T) {
	xff := Options{IPField: "x-forwarded-for"}
	for _, c := range []struct {
		text string
		o    Options
		want string
	}{
		{formatSamples["traefik"].line, xff, "user_agent, request_count, router"},
		{formatSamples["combined+"].line, xff, "Its fields are ip, user, time, request, status, bytes, referer, user_agent"},
		{curlLine, Options{Key: "field:host"}, `no field named "host"`},
		{curlLine, Options{TimeField: "when"}, `no field named "when"`},
		{"Mar  4 10:00:00 web nginx:" + combinedLine, Options{}, "no known format"},
		{caddyLine, xff, "request.client_ip"},
		{caddyLine, Options{TimeField: "when"}, "request.client_ip"},
		{csvHeader + "\n" + csvLine, xff, csvHeader},
		{formatSamples["W3C, as IIS has it"].line, xff, "s-ip, cs-uri-stem, c-ip"},
		{curlLine, Options{Format: "envoy"}, "not in the format envoy"},
		{curlLine, Options{LogFormat: "$remote_addr - - [$time_local]"}, "not in the format custom"},
	} {
		assert.ErrorContains(t, failure(t, c.text, c.o), c.want)
	}
}

func TestMatchingIsBounded(t *testing.T) {
	m := matcher{whole: true}
	require.False(t, m.match(compile(`$http_a $http_b $http_c $http_d $status`), strings.Repeat("a ", maxLine/2), 0))
	assert.Zero(t, m.tries, "the line would take more tries than it has")
}

func TestAClientCannotChooseItsTimeOrKey(t *testing.T) {
	const forged, want = "[01/Jan/2020:00:00:00 +0000]", "0 203.0.113.17 1"
	line := func(client, user, agent string) string {
		return strings.NewReplacer("203.0.113.17 - -", client+" - "+user, "curl/8 (x)", agent).Replace(curlLine)
	}
	for name, c := range map[string]struct{ line, want string }{
		"a user that ends in a comma": {line("203.0.113.17", "ann,", "x "+forged+" "), want},
		"a time in the user":          {line("203.0.113.17", "ann "+forged, "x"), want},
		"a named host's forged agent": {line("pc.example", "-", "x 6.6.6.6 - - "+forged+" "), "0 pc.example 1"},
	} {
		events, _, err := readAll(strings.NewReader(curlLine+"\n"+c.line), Options{})
		assert.NoError(t, err, name)
		assert.Equal(t, []string{want, c.want}, events, name)
	}
}

func TestAHeaderIsNotTraefiksClient(t *testing.T) {
	line := strings.Replace(traefikLine, `"request_`, `"request_Client-Ip":"6.6.6.6","request_Uri":"/z","request_`, 1)
	events, _, err := readAll(strings.NewReader(line), Options{Key: "ip,path"})
	assert.NoError(t, err)
	assert.Equal(t, []string{"0 203.0.113.17|/a/b 1"}, events)
}

func TestManyLinesOfAHeaderAreNotCopiedOverAndOver(t *testing.T) {
	line := `{"ts":1772618400,"ip":"10.0.0.1","x_forwarded_for":[` + strings.Repeat(`"::",`, 12000) + `"1.1.1.1","10.0.0.1"]}`
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	events, _, err := readAll(strings.NewReader(line), Options{IP: httplimit.IPConfig{TrustedProxies: []string{"10.0.0.1"}}})
	runtime.ReadMemStats(&after)
	assert.NoError(t, err)
	assert.Equal(t, []string{"0 1.1.1.1 1"}, events)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(100<<20))
}

func TestLinesOfAClassicLoadBalancersTCPListener(t *testing.T) {
	for _, line := range []string{
		elbHead + `- - 82 305 "- - - " "-" - -`,
		`2026-03-04T10:00:00.000000Z shop 203.0.113.17:4120 - -1 -1 -1 - - 0 0 "- - - " "-" - -`,
	} {
		assert.Equal(t, "203.0.113.17", lastKey(t, "", line, Options{}))
	}
}
