package caddylimit_test

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// jsonConfig returns a whole configuration, whose one route has the handler and then answers 200.
func (c *instance) jsonConfig(addr, handler string) string {
	return fmt.Sprintf(`{"admin": {"listen": %q}, "apps": {"http": {"servers": {"s": {
		"listen": [%q], "automatic_https": {"disable": true},
		"routes": [{"handle": [%s, {"handler": "static_response"}]}]}}}}}`, c.admin, addr, handler)
}

func startJSON(t *testing.T, handler string) *instance {
	c := newInstance(t)
	c.Server = program.Serve(t, func(addr, _ string) *exec.Cmd { return c.command("run", "caddy.json", c.jsonConfig(addr, handler)) })
	c.AwaitOutput(t, "serving initial configuration")
	return c
}

// These use every setting that caddy-ratelimit has for one node.
func TestCaddyRatelimitConfigurationsWork(t *testing.T) {
	for name, c := range map[string]*instance{
		"Caddyfile": start(t, `@limited not path /free
			weir @limited {
				zone reads {
					match {
						method GET
						path /read
					}
					key static
					events 2
					window 1d
				}
				zone networks {
					key {header.X-Key}
					events 1
					window 1h
					ipv4_prefix 24
				}
				storage file_system {
					root /nowhere
				}
				jitter 0.5
				sweep_interval 1m
				log_key
				disable_metrics
			}
			respond hello`, "order weir before basic_auth"),
		"JSON": startJSON(t, `{"handler": "weir", "rate_limits": {
				"reads": {"match": [{"method": ["GET"], "path": ["/read"]}], "key": "static", "max_events": 2, "window": "1d"},
				"networks": {"key": "{http.request.header.X-Key}", "max_events": 1, "window": 3600000000000, "ipv4_prefix": 24},
				"closed": {"match": [{"path": ["/closed"]}], "window": "1s"}},
			"distributed": null, "storage": {"module": "file_system", "root": "/nowhere"},
			"jitter": 0.5, "sweep_interval": "1m", "log_key": true, "disable_metrics": true}`),
	} {
		for _, step := range []struct {
			path, key string
			want      int
		}{
			{"/read", "192.0.2.1", 200}, {"/read", "192.0.2.2", 429}, {"/read", "2001:db8::1", 200}, {"/read", "2001:db8:1::", 429}, {"/", "2001:db8:1::", 200},
		} {
			assert.Equal(t, step.want, c.get(step.path, "X-Key", step.key).status, "%s: %+v", name, step)
		}
		longest := 0
		for range 30 {
			wait, err := strconv.Atoi(c.get("/", "X-Key", "192.0.2.3").header.Get("Retry-After"))
			require.NoError(t, err)
			assert.True(t, wait > 3000 && wait <= 5400, "%s: Retry-After is %d", name, wait)
			longest = max(longest, wait)
		}
		assert.Greater(t, longest, 3700, name)
		assert.Contains(t, c.Output(), `"key":"192.0.2.0/24"`, name)
		assert.NotContains(t, c.askAdmin(http.MethodGet, "/metrics").body, "weir_", name)
		assert.Equal(t, map[string]int{"Caddyfile": 200, "JSON": 429}[name], c.get("/closed", "X-Key", "new").status, name)
	}
}

func TestBadCaddyfileNamesItsLineAndTheRemedy(t *testing.T) {
	good := zone("good", "rule 1/s")
	faulty := func(settings ...string) string {
		return directive("zone a { #\n" + strings.Join(settings, "\n") + "\n}")
	}
	const byShare = "share {header.X-Key}"
	// In each, the line at fault ends in a comment.
	for site, remedy := range map[string]string{
		"weir #":                                                             "there is no zone; add one",
		"weir /a b #":                                                        `"b" is out of place`,
		directive(good, "distributed #"):                                     `replace it with "redis URL"`,
		directive(good, "zones a #"):                                         `"zones" is not a setting here; use one of disable_metrics, headers,`,
		directive("zone #"):                                                  "write zone NAME",
		directive(good, "zone good { #\n}"):                                  `zone "good" is given twice`,
		directive("zone a { #\nkey k\n}"):                                    "there is no rule; add one",
		directive(good, "headers github #"):                                  "write ietf, ietf-12, legacy or none",
		directive(good, "log_key true #"):                                    `takes no value; remove "true"`,
		directive(good, "jitter 20% #"):                                      "such as 0.2",
		directive(good, "redis #"):                                           "write one such as redis://",
		directive(good, "redis :hunter2@a:1 #"):                              "write redis://HOST:PORT",
		directive(good, "redis redis://a { #\nfallback open\n}"):             "use local, allow or deny",
		directive(good, "redis redis://:hunter2@a:port #"):                   "write redis://HOST:PORT",
		directive(good, "redis redis://a:1/first #"):                         "write redis://HOST:PORT",
		directive("zone a { #\nrule 1/s\nkey {client_ip\n}"):                 "close it with }",
		directive("zone a { #\nrule 1/s\ncost {header.Cost\n}"):              "close it with }",
		directive("zone a { #\nrule 1/s\nkey {env.HOME}\nban 1m\n}"):         "would shut out every client",
		directive(zone("a", "rule 10/fortnight #")):                          `rule "10/fortnight"`,
		directive(zone("a", "rule #")):                                       "write [name=]LIMIT/PERIOD",
		directive(zone("a", "key a b #")):                                    "in quotes if it has spaces",
		directive(zone("a", "key a", "key b #")):                             "key is given twice; keep one",
		directive(zone("a", "ban 10 #")):                                     "write a time, such as 30s",
		directive(zone("a", "events ten #")):                                 "write a whole number",
		directive("zone a { #\nevents 5\n}"):                                 "give both",
		directive("zone a { #\nwindow 5s\n}"):                                "add events N",
		directive("zone a { #\nrule 1/s\nkey a\\{b\\}\nban 1m\n}"):           "would shut out every client",
		directive("zone a { #\nrule 1/s\nban 1m\n}"):                         "would shut out every client",
		directive("zone a { #\nrule 5/s\ncost 6\n}"):                         "lower the cost",
		directive("zone a { #\nrule 5/s\ncost 1.5\n}"):                       "use a whole number",
		directive("zone a { #\nrule 5/s\nipv6_prefix 129\n}"):                "use 1 to 128",
		directive("zone a { #\nrule 5/s\nmax_keys -1\n}"):                    "max_keys is -1; use 1 to",
		directive("zone a { #\nrule 1/m concurrent\nrule 2/m concurrent\n}"): "keep one",
		directive(good) + directive("zone good { #\nrule 2/s\n}"):            "give both the same name, rules",
		directive(good) + directive("zone GOOD { #\nrule 1/s\n}"):            "or rename one",

		directive(zone("a", "plans pro #")):                                 "put plans in a block",
		directive(zone("a", plans("pro 9/s burst 20 #"))):                   "put a rule in quotes",
		directive(zone("a", plans("pro 9/s", "pro 8/s #"))):                 `plan "pro" is given twice`,
		directive(zone("a", "weight pro #")):                                "such as weight pro 4",
		directive(zone("a", "weight pro 2", "weight pro 3 #")):              `plan "pro" is given twice`,
		faulty("rule 5/s", plans("pro 9/s")):                                "nothing chooses among them",
		faulty("rule 5/s", "plan {vars.plan"):                               "close it with }",
		faulty("rule 5/s", byPlan, plans("pro 9/month")):                    `zone "a": plans.pro: "9/month`,
		faulty("rule 5/s", byPlan, plans("pro 9/s 9/min")):                  "but the zone has 1",
		faulty("rule 5/s", byPlan, "weight pro 2"):                          "write share in place of key",
		faulty("rule 5/s", byShare, byPlan, "weight pro 0"):                 "use a positive number",
		faulty("rule 5/s", byShare, byKey):                                  "both key and share",
		faulty("rule 5/s", byShare, "ban 1m"):                               "would shut out every client",
		faulty("rule 5/s", "share tenant"):                                  "write a placeholder",
		faulty("rule 5/month", byShare):                                     "only a bucket or a concurrency rule",
		directive("redis {env.URL}", "zone a { #\nrule 5/1500100ns log\n}"): "redislimit: rule 1",

		directive(zone("a", "rule 5/s")) + faulty("rule 5/s", byShare):                                  "both a share or neither",
		directive(zone("a", "rule 5/s")) + faulty("rule 5/s", byPlan, plans("pro 9/s")):                 "the same name, rules, plans",
		directive(zone("a", "rule 5/s", byShare)) + faulty("rule 5/s", byShare, byPlan, "weight pro 2"): "plans, weights",
		directive(zone(`"a (concurrent)"`, "rule 5/s")) + faulty("rule 5/s", "rule 5/s concurrent"):     "or rename one",
	} {
		c := newInstance(t)
		config := c.caddyfile("127.0.0.1:1", site)
		out, err := c.command("validate", "Caddyfile", config).CombinedOutput()
		require.Error(t, err, site)
		message := strings.ReplaceAll(string(out), `\"`, `"`)
		assert.Contains(t, message, remedy)
		assert.Regexp(t, fmt.Sprintf(`Caddyfile:%d\b`, 1+strings.Count(config[:strings.Index(config, "#")], "\n")), message, site)
		assert.NotContains(t, message, "hunter2")
	}
}

func TestBadJSONNamesItsZoneAndTheRemedy(t *testing.T) {
	for settings, remedy := range map[string]string{
		`"distributed": {}`: "redis URL",
		`"rate_limits": {"a": {"rules": ["1/s"]}}, "redis": {}`:                                                                 "redis has no URL",
		`"rate_limits": {"a": null}`:                                                                                            "there is no rule",
		`"rate_limits": {"a": {"rules": ["often"]}}`:                                                                            "often",
		`"rate_limits": {"a\n": {"rules": ["1/s"]}}`:                                                                            "printable text",
		`"rate_limits": {"a": {"rules": ["1/s"]}}, "jitter": -1`:                                                                "such as 0.2",
		`"rate_limits": {"a": {"rules": ["1/s"], "match": [{"x":1}]}}`:                                                          "unknown module",
		`"rate_limits": {"a": {"rules": ["1/s"]}}, "redis": {"url": "{env.WEIR_TEST_UNSET}"}`:                                   "comes out empty; set",
		`"rate_limits": {"a": {"rules": ["1/s"]}}, "redis": {"url": "redis://127.0.0.1:1", "prefix": "a{env.WEIR_TEST_UNSET}"}`: "is empty; set",
	} {
		c := newInstance(t)
		out, err := c.command("validate", "caddy.json", c.jsonConfig("127.0.0.1:1", `{"handler": "weir", `+settings+`}`)).CombinedOutput()
		require.Error(t, err, settings)
		assert.Contains(t, string(out), remedy)
	}
}

func TestSnippetsInTheManualLoad(t *testing.T) {
	page, err := os.ReadFile("../../docs/caddy.md")
	require.NoError(t, err)
	snippets := regexp.MustCompile("(?ms)^```(caddyfile|json)\n(.*?)^```$").FindAllStringSubmatch(string(page), -1)
	require.NotEmpty(t, snippets)
	for _, s := range snippets {
		c := newInstance(t)
		switch {
		case strings.Contains(s[2], `"handler"`):
			assert.NotEmpty(t, startJSON(t, s[2]).get("/").header.Get("RateLimit"))
		case s[1] == "caddyfile":
			if !strings.HasPrefix(s[2], ":") {
				s[2] = c.caddyfile("127.0.0.1:1", s[2])
			}
			// Adapting makes every check that validating does, and connects to nothing.
			out, err := c.command("adapt", "Caddyfile", s[2]).CombinedOutput()
			assert.NoError(t, err, "%s\n%s", s[2], out)
		}
	}
}
