package policy

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

// ReadFile returns the Config in a JSON file of at most 64 MiB. For YAML, give a *Config to your
// library's Unmarshal. Neither checks what the values mean, which is for [Open] and [Config.Validate].
func ReadFile(path string) (c Config, err error) {
	file, err := os.Open(path)
	if err != nil {
		return c, in("policy", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	switch {
	case err != nil:
		return c, in("policy", err)
	case len(data) > maxFileSize:
		return c, in("policy", errTooLarge)
	case len(bytes.TrimSpace(data)) == 0:
		return c, errors.New(`policy: the file is empty; write {"limits": [...]}`)
	case !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0:
		return c, errors.New("policy: the file is not UTF-8 text; save it in that encoding")
	}
	var syntax *json.SyntaxError
	if err = json.Unmarshal(data, &c); errors.As(err, &syntax) {
		line := 1 + bytes.Count(data[:max(syntax.Offset-1, 0)], []byte("\n"))
		return c, fmt.Errorf("policy: line %d: %w; write JSON, which has no comments and no comma after a last item", line, err)
	}
	return c, err
}

// UnmarshalJSON replaces c. On error, c is unchanged.
func (c *Config) UnmarshalJSON(data []byte) error {
	n, err := readJSON(data)
	if err != nil {
		return in("policy", err)
	}
	return c.decode(&n)
}

// UnmarshalYAML replaces c, for go.yaml.in/yaml and libraries like it. On error, c is unchanged.
func (c *Config) UnmarshalYAML(unmarshal func(any) error) error {
	var n node
	if err := n.UnmarshalYAML(unmarshal); err != nil {
		return err
	}
	return c.decode(&n)
}

func (c *Config) decode(n *node) error {
	var next Config
	err := decodeObject(n, fields{
		{"store", next.Store.decode},
		{"limits", func(n *node) error { return decodeLimits(n, &next.Limits) }},
		{"trusted_proxies", list(&next.TrustedProxies, text)},
		{"client_ip_header", text(&next.ClientIPHeader)},
		{"ipv6_prefix", number(&next.IPv6Prefix)},
		{"attribute_headers", mapping(&next.AttributeHeaders, text)},
	})
	if err == nil {
		*c = next
	}
	return in("policy", err)
}

func (s *Store) decode(n *node) error {
	if n.shape == shapeScalar { // which is not quoted, since it may be a URL with a password
		return errors.New("it is text; write an object, with dir or redis")
	}
	return decodeObject(n, fields{
		{"dir", text(&s.Dir)},
		{"save_interval", duration(&s.SaveInterval)},
		{"redis", text(&s.Redis)},
		{"prefix", text(&s.Prefix)},
		{"fallback", scalar("local, allow or deny", func(name string) bool {
			for s.Fallback = fleet.FallbackLocal; s.Fallback <= fleet.FallbackDeny && s.Fallback.String() != name; {
				s.Fallback++
			}
			return s.Fallback <= fleet.FallbackDeny
		})},
		{"nodes", number(&s.Nodes)},
		{"timeout", duration(&s.Timeout)},
		{"allow_eviction", boolean(&s.AllowEviction)},
	})
}

func decodeLimits(n *node, limits *[]Limit) error {
	switch {
	case n.shape != shapeList:
		return fmt.Errorf("it is %v; write a list of limits, each with its name", n)
	case len(n.items) > maxLimits:
		return fmt.Errorf("there are %d limits; a policy has at most %d", len(n.items), maxLimits)
	}
	*limits = make([]Limit, len(n.items))
	for i := range n.items {
		item := &n.items[i]
		if err := (*limits)[i].decode(item); err != nil {
			return &located{limitLabel(item.field("name").text, i), err, true}
		}
	}
	return nil
}

func (l *Limit) decode(n *node) error {
	texts := func(to *[]string) decoder { return list(to, text) }
	return decodeObject(n, fields{
		{"name", text(&l.Name)},
		{"match", mapping(&l.Match, texts)},
		{"key", texts(&l.Key)},
		{"share", texts(&l.Share)},
		{"cost", text(&l.Cost)},
		{"default_cost", func(n *node) error { l.DefaultCost = new(int64); return number(l.DefaultCost)(n) }},
		{"rules", rules(&l.Rules)},
		{"plans", mapping(&l.Plans, rules)},
		{"overrides", list(&l.Overrides, func(o *Override) decoder { return o.decode })},
		{"weights", mapping(&l.Weights, fraction)},
		{"ban", duration(&l.Ban)},
		{"wait", duration(&l.Wait)},
		{"shadow", boolean(&l.Shadow)},
		{"hidden", boolean(&l.Hidden)},
		{"show_keys", boolean(&l.ShowKeys)},
		{"max_keys", number(&l.MaxKeys)},
	})
}

func (o *Override) decode(n *node) error {
	return decodeObject(n, fields{
		{"key", list(&o.Key, text)},
		{"rules", rules(&o.Rules)},
		{"until", scalar("a time such as 2027-02-01T00:00:00Z, or a date, which begins at midnight UTC", func(s string) bool {
			at, timeErr := time.Parse(time.RFC3339, strings.Replace(s, " ", "T", 1))
			date, dateErr := time.Parse(time.DateOnly, s)
			o.Until = cmp.Or(at, date)
			return timeErr == nil || dateErr == nil
		})},
	})
}

func rules(to *[]weir.Rule) decoder {
	return list(to, func(r *weir.Rule) decoder {
		return func(n *node) error {
			if n.shape != shapeScalar {
				return fmt.Errorf(`it is %v; write a rule as text, such as "10/s burst 20"`, n)
			}
			return r.UnmarshalText([]byte(n.text))
		}
	})
}
